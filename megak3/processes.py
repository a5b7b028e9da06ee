"""What the commands that start worker processes have in common."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def follow_parent(end: Callable[[], object] = lambda: os._exit(1)) -> None:
    """In a worker: leave Ctrl-C to the parent, and call `end` if the parent dies."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            end()

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
