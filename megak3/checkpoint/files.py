"""Tensors as plain bytes, durable files, and directories that appear whole or not at all."""

import errno
import logging
import math
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from typing import BinaryIO, TypeVar

import numpy as np
import torch
from torch import Tensor

from megak3 import progress
from megak3.errors import CheckpointError
from megak3.parallel.sharding import Shape
from megak3.paths import require_local, sync_directory

T = TypeVar("T")

PAUSES = (0.1, 0.5, 2.0, 5.0)  # seconds before each new try of a read that failed
CHUNK = 1 << 24  # the most values read, checksummed or converted at a time
PARTIAL = ".partial-"
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "I64": torch.int64,
    "I32": torch.int32,
    "U8": torch.uint8,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
# Not "*token*": a file of that name may hold a password.
_TOKENIZER_FILES = ("*tokeniz*", "*tiktoken*", "*_tokens*.json", "vocab.*", "merges.txt", "chat_template.*")


def row_chunks(shape: Shape) -> Iterator[tuple[int, int]]:
    """Cut dimension 0 into (first, count) ranges of at most CHUNK values, or of one row."""
    step = max(1, CHUNK // max(1, math.prod(shape[1:])))
    return ((first, min(step, shape[0] - first)) for first in range(0, shape[0], step))


def bytes_of(tensor: Tensor) -> memoryview:
    return tensor.detach().reshape(-1).view(torch.uint8).numpy().data


def patiently(path: Path, read: Callable[[], T]) -> T:
    """`read()`, tried again after the errors that shared file systems give in passing.

    That `path` is missing is no such error, and is raised as it is.
    """
    pauses = iter(PAUSES)
    while True:
        try:
            return read()
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            raise
        except OSError as error:
            problem = f"cannot read {path}: {error.strerror}"
            if (pause := next(pauses, None)) is None:
                raise CheckpointError(
                    f"{problem}, {len(PAUSES) + 1} times in a row. Nothing was changed: "
                    "repeat the command when the file can be read"
                ) from error
            logging.getLogger(__name__).warning("%s; trying again", problem)
            progress.advance()
            time.sleep(pause)


def read_range(path: Path, start: int, count: int) -> np.ndarray:
    """Up to `count` bytes. Read, not mapped: a failing disk then raises an error and not SIGBUS."""
    data = np.empty(count, np.uint8)

    def read() -> int:
        with open(path, "rb") as file:
            file.seek(start)
            return file.readinto(data.data)

    found = patiently(path, read)
    progress.advance()
    return data[:found]


def read_tensor(path: Path, start: int, dtype: torch.dtype, shape: Shape) -> Tensor:
    count = math.prod(shape) * dtype.itemsize
    data = read_range(path, start, count)
    if len(data) < count:
        raise OSError(errno.EIO, "The file is cut short", str(path))
    return torch.from_numpy(data).view(dtype).view(shape)


@contextmanager
def durable_file(path: Path) -> Iterator[BinaryIO]:
    with open(path, "xb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def write_durably(path: Path, data: bytes) -> None:
    with durable_file(path) as file:
        file.write(data)


def replace_durably(path: Path, data: bytes) -> None:
    """A reader sees the old file or the new one, whole."""
    partial = partial_path(path)
    try:
        write_durably(partial, data)
        partial.rename(path)
    finally:
        partial.unlink(missing_ok=True)
    sync_directory(path.parent)


def partial_path(path: Path) -> Path:
    """A hidden sibling of `path`, new each time, so the last ranks of a dead job cannot write into ours."""
    return path.with_name(f"{PARTIAL}{path.name}-{uuid.uuid4().hex[:8]}")


def publish(partial: Path, path: Path) -> None:
    sync_directory(partial)
    partial.rename(path)
    sync_directory(path.parent)


def write_error(path: Path, error: OSError) -> CheckpointError:
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return CheckpointError(f"cannot write {path}: the disk is full ({error.strerror}); free some space")
    return CheckpointError(f"cannot write {path}: {error}")


def require_vacant(path: Path) -> None:
    """An empty directory will do, unless it is one that cannot be replaced."""
    require_local(path, "the output")
    if path.exists() and (path.is_file() or path.is_mount() or path.samefile(".") or any(path.iterdir())):
        raise CheckpointError(f"{path} already exists and is never overwritten; name a new directory")


@contextmanager
def new_directory(path: Path, nbytes: int) -> Iterator[Path]:
    """A directory to fill with about `nbytes`. It becomes `path` if the block ends well, else it goes."""
    path = path.resolve()
    require_vacant(path)
    partial = partial_path(path)
    try:
        partial.mkdir(parents=True)
        if (free := shutil.disk_usage(partial).free) < nbytes:
            raise OSError(errno.ENOSPC, f"{nbytes / 1e9:,.1f} GB needed, {free / 1e9:,.1f} GB free")
        yield partial
        publish(partial, path)
    except OSError as error:
        raise write_error(path, error) from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def tokenizer_files(folder: Path | None) -> list[Path]:
    """Every file of a tokenizer's own folder, or the tokenizer's share of a Hugging Face directory."""
    if folder is None:
        return []
    shared = (folder / "config.json").exists()
    files = (path for path in sorted(folder.iterdir()) if path.is_file() and not path.name.startswith("."))
    return [path for path in files if is_tokenizer_file(path.name) or not shared]


def is_tokenizer_file(name: str) -> bool:
    return any(fnmatch(name, pattern) for pattern in (*_TOKENIZER_FILES, "encoding_*.py"))
