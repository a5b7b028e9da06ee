"""Keeps a corpus's packings in the hidden folder .NAME.packing beside it, so that each is made once.

A file is a header, int64 words, zeros up to a whole block, and a CRC-32 for each block, xored with the start
of the key. It is read piece by piece, as token files are. It can always be made again, with the same bytes.
"""

import errno
import fcntl
import logging
import os
import struct
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from hashlib import blake2b
from pathlib import Path

import numpy as np

from megak3 import progress
from megak3.data.agreement import warn
from megak3.data.corpus import Corpus
from megak3.data.files import BLOCK, DataFile, FileArray, block_checksums, status
from megak3.errors import DataError

logger = logging.getLogger("megak3")

_HEADER = struct.Struct("<8sQ16sQ")  # magic, version, key, words
_MAGIC, _VERSION = b"MK3PACK\0", 1
_CHUNK = 256 * BLOCK
_POLL = 0.25  # seconds
_ABANDONED = 3600  # seconds without a write, after which a partial file is taken for a killed process's

_warn_once = cache(warn)


class StoredWords:
    """The arrays of `build()`, end to end as int64. They must depend only on the corpus's index and `key`."""

    def __init__(self, corpus: Corpus, key: str, build: Callable[[], Sequence[np.ndarray]]) -> None:
        index, prefix = corpus.files[".idx"], Path(corpus.prefix)
        # Without checksums, every rank would have to read the whole index. No tool can set the ctime back.
        version = index.digest or (index.status.st_mtime_ns, index.status.st_ctime_ns)
        self._content = _hash(f"{corpus.fingerprint} {len(index)} {version}").hex()
        self._prefix, self._build, self._key = prefix, build, _hash(f"{self._content} {key}")
        home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "megak3"
        folders = (
            prefix.with_name(f".{prefix.name}.packing"),
            home / f"packing-{_hash(repr(os.path.abspath(prefix))).hex()}",
        )
        self._paths = [x / f"{self._content}-{self._key.hex()}.v{_VERSION}" for x in folders]
        self._bad: set[tuple[int, int]] = set()  # files, by inode and time
        self._words = self._open()

    def __getitem__(self, part: slice) -> np.ndarray:
        try:
            return self._words[part]
        except DataError:
            assert isinstance(self._words, FileArray)
            logger.warning("%s", self._reject(self._words.file))  # perhaps only this rank reads that block
        self._words = self._open()
        return self._words[part]

    def _open(self) -> FileArray | np.ndarray:
        build, reasons = cache(self._announced_build), []
        for path in self._paths:
            try:
                if (found := self._find()) is None:
                    with _turn(path.with_suffix(".lock")):
                        if (found := self._find()) is None:
                            self._write(path, build())
                            found = self._read(path)
            except OSError as error:
                reasons.append(f"{path.parent} ({error.strerror})")
                continue
            if found is not None:
                if (folder := found.file.path.parent) != (own := self._paths[0].parent):
                    _warn_once(f"{own} could not be written, so that packing is kept in {folder}")
                return found
        warn(
            f"cannot write {' or '.join(reasons)}, so every rank packs {self._prefix} at every start; "
            "set XDG_CACHE_HOME to a writable folder"
        )
        return np.concatenate(build())

    def _announced_build(self) -> Sequence[np.ndarray]:
        logger.warning("Packing %s into rows, once", self._prefix)
        return self._build()

    def _find(self) -> FileArray | None:
        return next((found for found in map(self._read, self._paths) if found is not None), None)

    def _read(self, path: Path) -> FileArray | None:
        if not os.access(path, os.R_OK) or not status(path):
            return None
        file = DataFile(path)
        if _stamp(file) in self._bad:
            return None
        with suppress(DataError, struct.error):
            *identity, words = _HEADER.unpack(file[: _HEADER.size])
            blocks = -(-(_HEADER.size + 8 * words) // BLOCK)
            if identity == [_MAGIC, _VERSION, self._key] and len(file) == blocks * (BLOCK + 4):
                sums, salt = FileArray(_Checksums(path), "<u4", blocks, blocks * BLOCK), self._salt
                file.checksums = lambda first, last: (sums[first:last] ^ salt).tolist()
                return FileArray(file, "<i8", words, _HEADER.size)
        warn(self._reject(file))
        return None

    def _reject(self, file: DataFile) -> str:
        self._bad.add(_stamp(file))
        return f"{file.path} is damaged, cut short or gone; it is made again, with the same rows"

    @property
    def _salt(self) -> np.uint32:
        return np.frombuffer(self._key, "<u4")[0]

    def _write(self, path: Path, arrays: Sequence[np.ndarray]) -> None:
        for old in path.parent.glob(f"{'[0-9a-f]' * 32}-{'[0-9a-f]' * 32}.*"):
            with suppress(OSError):
                left = old.suffix == ".partial" and time.time() - old.stat().st_mtime > _ABANDONED
                if left or not old.name.startswith(self._content):  # of files that have been replaced
                    old.unlink()
        partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")  # some file systems lock per node only
        try:
            with partial.open("w+b") as out:
                out.write(_HEADER.pack(_MAGIC, _VERSION, self._key, sum(map(len, arrays))))
                for array in arrays:
                    for at in range(0, len(array), _CHUNK):
                        out.write(array[at : at + _CHUNK].astype("<i8").data)
                        progress.advance()
                out.write(bytes(-out.tell() % BLOCK))
                out.seek(0)
                sums = []
                while chunk := out.read(_CHUNK):
                    sums += block_checksums(chunk)
                    progress.advance()
                out.write((np.array(sums, np.uint32) ^ self._salt).astype("<u4").data)
                out.flush()
                os.fsync(out.fileno())
            partial.replace(path)
            self._bad.clear()  # the new file may have got an old one's inode
        finally:
            partial.unlink(missing_ok=True)


class _Checksums(DataFile):
    vouched_for = True  # a wrong entry fails to match


def _hash(text: str) -> bytes:
    return blake2b(text.encode(), digest_size=16).digest()


def _stamp(file: DataFile) -> tuple[int, int]:
    return file.status.st_ino, file.status.st_mtime_ns


@contextmanager
def _turn(path: Path) -> Iterator[None]:
    """One process at a time. The holder's progress counts as that of those who wait, even in another job."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as lock:
        number, seen, done = lock.fileno(), None, threading.Event()
        while not _locked(number, path):
            if seen != (seen := os.fstat(number).st_mtime_ns):
                progress.advance()
            time.sleep(_POLL)
        if seen is not None and os.fstat(number).st_size:  # or all would pack in turn, and fail in turn
            raise OSError(errno.EIO, "another process failed to")
        lock.truncate(0)

        def beat() -> None:
            count = progress.count()
            while not done.wait(_POLL):
                if count != (count := progress.count()):
                    with suppress(OSError):
                        os.utime(number)

        (thread := threading.Thread(target=beat, daemon=True)).start()
        try:
            yield
        except OSError:
            lock.truncate(1)  # takes no space
            raise
        finally:
            done.set()
            thread.join()


def _locked(number: int, path: Path) -> bool:
    try:
        fcntl.lockf(number, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except OSError as error:
        _warn_once(f"{path.parent} takes no locks ({error.strerror}), so all ranks may pack at once")
    return True
