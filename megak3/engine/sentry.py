"""A small process beside each rank. It names and ends that rank if none of its threads can run any more.

That is so after SIGSTOP, or while compiled code holds Python's lock. This file runs as a script, on the
standard library alone, and reads the rank's state from memory that the two share.
"""

import ctypes
import faulthandler
import mmap
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

WIDTH = 256
STEP, PLACE, PULSE, RANK, HOST, ENDING = (slice(n * WIDTH, (n + 1) * WIDTH) for n in range(6))
FOLDER = slice(6 * WIDTH, 32 * WIDTH)
_STACKS = signal.SIGVTALRM  # hardly used. The rank prints its stacks, and then dies of it


def padded(value: object, slot: slice = PLACE) -> bytes:
    return os.fsencode(str(value))[: slot.stop - slot.start].ljust(slot.stop - slot.start, b"\0")


class Sentry:
    """The rank's end. It writes to `board`, and must change PULSE at every tick."""

    def __init__(self, timeout: float, start_up: float, tick: float, grace: float) -> None:
        on_linux = hasattr(os, "memfd_create")  # a file's pages would need room on a disk
        with open(os.memfd_create("megak3"), "r+b") if on_linux else tempfile.TemporaryFile() as file:
            file.truncate(FOLDER.stop)
            self.board = mmap.mmap(file.fileno(), FOLDER.stop)
            numbers = map(str, (file.fileno(), os.getpid(), timeout, start_up, tick, grace))
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", __file__, *numbers],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[file.fileno()],
                env={name: os.environ[name] for name in ("LD_LIBRARY_PATH", "TZ") if name in os.environ},
                # Launchers signal a rank's whole group. In a shell, Ctrl-Z must stop the sentry too.
                start_new_session="RANK" in os.environ,
            )
        faulthandler.register(_STACKS, self._process.stdin or 2, chain=True)

    def post(self, slot: slice, value: object) -> None:
        self.board[slot] = padded(value, slot)

    def close(self) -> None:
        faulthandler.unregister(_STACKS)
        with self._process:
            self._process.kill()


def say(verdict: str) -> None:
    line = f"megak3 train: {time.strftime('%F %T')}: {verdict}\n"
    with suppress(OSError):
        os.write(2, line.encode(errors="replace"))  # past the buffers, whose locks a stuck thread may hold


def keep_stacks(folder: Path, rank: object, verdict: str, stacks: bytes) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"stacks_{rank}.txt").write_bytes(f"{verdict}\n\n".encode(errors="replace") + stacks)


def _watch(board: mmap.mmap, pid: int, timeout: float, start_up: float, tick: float, grace: float) -> None:
    def read(slot: slice) -> str:
        return os.fsdecode(board[slot].rstrip(b"\0"))

    def lives(seconds: float) -> bool:
        ended = select.select([0], [], [], seconds)[0] and not os.read(0, 1 << 20)
        return not ended and os.getppid() == pid

    def patience() -> float:
        if read(ENDING):
            return grace
        return start_up if read(STEP) == "0" and not _stopped(pid) else timeout  # libraries load slowly

    pulse, silent = "", 0.0
    while silent < patience():  # counted in ticks, as the watchdog's time is
        if not lives(tick):
            return
        now = read(PULSE)
        pulse, silent = now, silent + tick if now == pulse else 0.0

    verdict = ""
    if not read(ENDING):  # otherwise the culprit has been named, and this rank hung on its way out
        state = "was stopped by a signal or a debugger" if _stopped(pid) else "is frozen"
        say(
            verdict := f"rank {read(RANK)} on {read(HOST)} {state} at step {read(STEP)}, "
            f"{read(PLACE)}. It has shown no sign of life for {silent:.0f} s"
        )
        if not lives(grace):  # the other ranks write down what they wait for while it is still there
            return
    with suppress(ProcessLookupError):  # the first signal may be the end of it
        _ask_for_stacks(pid)
    stacks = b""
    while select.select([0], [], [], 2)[0] and (text := os.read(0, 1 << 20)):
        stacks += text
    if os.getppid() == pid:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    if verdict:
        keep_stacks(Path(read(FOLDER)), read(RANK), verdict, stacks)


def _ask_for_stacks(pid: int) -> None:
    """Of the main thread: were another to take the signal, a stopped one would run on before it is read."""
    if tgkill := getattr(ctypes.CDLL(None), "tgkill", None):  # in glibc from 2.30
        tgkill(pid, pid, _STACKS)
    else:
        os.kill(pid, _STACKS)
    os.kill(pid, signal.SIGCONT)


def _stopped(pid: int) -> bool:
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] in "Tt"
    return False


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM):  # it leaves when its rank does
        signal.signal(number, signal.SIG_IGN)
    with suppress(OSError):
        _watch(mmap.mmap(int(sys.argv[1]), 0), int(sys.argv[2]), *map(float, sys.argv[3:]))
