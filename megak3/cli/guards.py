"""What every command does about paths that are not local, a closed output and exhausted resources."""

import dataclasses
import functools
import inspect
import os
import select
import sys
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from megak3.errors import ConfigError
from megak3.paths import require_local

# Flags that may name a file, though they are text.
_TEXT_PATHS = ("data", "train", "valid", "valid_sets", "tokenizer", "recipe", "gpu")


def refuse_an_empty_out(argv: Sequence[str]) -> None:
    """An unset variable gives one, and once it is a `Path` it is the working directory."""
    if "--out=" in argv or ("--out", "") in pairwise(argv):
        raise ConfigError("--out is empty; name a path, or write . for the working directory")


def check_paths(value: Any, name: str = "") -> None:
    """Look through a flag's value, or through a dataclass of flags."""
    flag = f"--{name.replace('_', '-')}"
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):
            check_paths(getattr(value, field.name, None), f"{name}.{field.name}".lstrip("."))
    elif isinstance(value, list | tuple):
        for item in value:
            check_paths(item, name)
    elif isinstance(value, Path):
        require_local(value, flag)
    elif isinstance(value, str) and name.rpartition(".")[2] in _TEXT_PATHS:
        require_local(value.split("=", 1)[-1], flag)


def with_paths_checked(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def checked(*args: Any, **kwargs: Any) -> None:
        signature = inspect.signature(command)
        for name, value in signature.bind(*args, **kwargs).arguments.items():
            if signature.parameters[name].kind != inspect.Parameter.KEYWORD_ONLY and isinstance(value, Path):
                require_local(value, name.upper())
            check_paths(value, name)
        command(*args, **kwargs)

    return checked


def silence_closed_outputs() -> bool:
    """Whether the reader of stdout or stderr has gone, as `head` does. Later writes then go nowhere."""
    poll = select.poll()
    for descriptor in (1, 2):
        poll.register(descriptor, select.POLLERR | select.POLLHUP)
    closed = [descriptor for descriptor, _ in poll.poll(0)]
    for descriptor in closed:
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    return bool(closed)


def explanation(error: Exception) -> str | None:
    """A message for an error that is no bug of ours, and whose traceback would not help."""
    text, torch = str(error), sys.modules.get("torch")
    if torch and isinstance(error, torch.OutOfMemoryError):
        return (
            f"out of GPU memory. Lower --data.micro-batch or --data.seq-len, add --memory.recompute all, or "
            f"spread the model over more GPUs; `megak3 plan` finds what fits.\n{text}"
        )
    if isinstance(error, MemoryError) or "DefaultCPUAllocator" in text:
        return f"out of host memory. Choose a smaller model, batch or sequence length.\n{text}".strip()
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return None
