"""The hidden folder in which `prepare` works, which any number of commands may share.

Two bytes of one file are locked. The gate is held to arrive, to publish and to leave. Presence is shared by
all who are inside, so the first one in may tidy up, and the last one out removes the folder.
"""

import errno
import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from megak3.errors import DataError

_GATE, _PRESENCE = 0, 1


class Workspace:
    def __init__(self, folder: Path) -> None:
        self.folder, self._lock = folder, -1

    @contextmanager
    def arriving(self) -> Iterator[bool]:
        """Holds the gate, and gives whether nobody else is inside. End with `leaving`."""
        path = self.folder / "lock"
        while True:
            with suppress(FileNotFoundError):  # the last one out is removing the folder
                self._close()
                self.folder.mkdir(exist_ok=True)
                self._lock = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
                self._take(_GATE, fcntl.LOCK_EX)
                if os.path.samestat(os.stat(path), os.fstat(self._lock)):
                    break
            os.stat(self.folder.parent)  # if that is what is missing, no retry will help
        with self.gate():
            alone = self._take(_PRESENCE, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._take(_PRESENCE, fcntl.LOCK_UN)
            yield alone

    def stay(self) -> None:
        """While arriving: count as inside from now on."""
        self._take(_PRESENCE, fcntl.LOCK_SH)

    @contextmanager
    def gate(self) -> Iterator[None]:
        self._take(_GATE, fcntl.LOCK_EX)
        try:
            yield
        finally:
            self._take(_GATE, fcntl.LOCK_UN)

    @contextmanager
    def leaving(self) -> Iterator[bool]:
        """Gives whether this is the last one out. The folder then goes, unless shards are left in it."""
        try:
            last = self._lock >= 0 and self._take(_GATE, fcntl.LOCK_EX)
            last = last and self._take(_PRESENCE, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield last
            if last := last and not any(self.folder.glob("shards/*")):
                self.discard(*(x for x in self.folder.iterdir() if x.name not in ("lock", "trash")))
                (self.folder / "lock").unlink()
        finally:
            self._close()
        if last:
            with suppress(OSError):  # a newcomer is in it already
                self.folder.rmdir()

    def discard(self, *paths: Path) -> None:
        """Each goes at once, so that a kill leaves no half of a folder that could be taken for the whole."""
        trash = self.folder / "trash"
        trash.mkdir(exist_ok=True)
        for path in paths:
            with suppress(FileNotFoundError):
                path.rename(trash / os.urandom(8).hex())
        shutil.rmtree(trash, ignore_errors=True)

    def _take(self, byte: int, how: int) -> bool:
        try:
            fcntl.lockf(self._lock, how, 1, byte)
        except (BlockingIOError, PermissionError):
            return False
        except OSError as error:
            if error.errno == errno.ESTALE:  # NFS's way to say that another node removed the file
                raise FileNotFoundError from error
            self._close()
            raise DataError(
                f"cannot lock in {self.folder}: {error.strerror}. Put --out on a file system with POSIX locks"
            ) from error
        return True

    def _close(self) -> None:
        if self._lock >= 0:
            os.close(self._lock)
            self._lock = -1
