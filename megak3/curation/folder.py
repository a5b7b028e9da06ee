"""The output folder: which files in it are ours, who is working there, and how results appear."""

import errno
import fcntl
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from megak3.curation.scan import images_changed
from megak3.data.shards import durable
from megak3.errors import ConfigError, DataError

VERSION = 1
MARKER, REPORT, REMOVED = "curated.json", "report.txt", "removed.jsonl.gz"
SPLITS = ("train", "valid")
_GATE, _BUSY = range(2)  # bytes of the lock file


class Folder:
    def __init__(self, out: Path) -> None:
        self.name, self.path = out, out.resolve()
        self.work = self.path / ".curate"
        self.run, self.scans = self.work / "run", self.work / "scans"

    def _read(self, path: Path) -> dict[str, Any]:
        try:
            found = json.loads(path.read_bytes())
        except (OSError, ValueError):
            return {}
        if isinstance(found, dict) and isinstance(found.get("version"), int) and found["version"] > VERSION:
            raise DataError(f"{path} is from a later megak3; upgrade, or choose another --out")
        return found if isinstance(found, dict) and found.get("version") == VERSION else {}

    def _write(self, path: Path, value: dict[str, Any]) -> None:
        with durable(self.work / "next.json") as file:
            file.write(json.dumps({"version": VERSION, **value}, indent=1).encode() + b"\n")
        os.replace(self.work / "next.json", path)

    def marker(self) -> dict[str, Any]:
        marker = self._read(self.path / MARKER)
        return marker if all(isinstance(marker.get(split), list) for split in SPLITS) else {}

    def ours(self) -> set[str]:
        """The marker still knows them when the work files are deleted, and the ledger after a kill."""
        names = self._read(self.work / "written.json").get("files", [])
        if marker := self.marker():
            names += [MARKER, REPORT, REMOVED, *marker["train"], *marker["valid"]]
        return set(names)

    def _present(self) -> list[str]:
        """The names that a result would take, or that `prepare DIR/train` would read with it."""
        names = [name for name in (MARKER, REPORT, REMOVED) if os.path.lexists(self.path / name)]
        for split in SPLITS:
            if (self.path / split).is_dir():
                names += [f"{split}/{x}" for x in sorted(os.listdir(self.path / split)) if x[0] != "."]
            elif os.path.lexists(self.path / split):
                names.append(split)
        return names

    def refuse_foreign_files(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise ConfigError(f"--out {self.name} is a file; name a folder")
        present = self._present()  # first, since another node enters a name in the ledger before it uses it
        if foreign := sorted(set(present) - self.ours()):
            raise ConfigError(
                f"{self.name / foreign[0]} is in the way, and curate did not write it; "
                "move it, or choose another --out"
            )

    @contextmanager
    def joined(self, job: str, scans: Sequence[Path]) -> Iterator[None]:
        """Goes on with `job`, beside any others that run it. Another job's progress is dropped first."""
        self.scans.mkdir(parents=True, exist_ok=True)
        with (self.work / "lock").open("a+") as lock:
            fcntl.lockf(lock, fcntl.LOCK_EX, 1, _GATE)
            try:
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, _BUSY)
            except OSError as error:
                if error.errno not in (errno.EAGAIN, errno.EACCES):
                    raise
                if self._read(self.run / "job.json").get("job") != job:
                    raise ConfigError(
                        f"another curate, with other inputs or settings, is writing {self.name}; "
                        "wait for it, or choose another --out"
                    ) from None
            else:
                self._begin(job, scans)
            fcntl.lockf(lock, fcntl.LOCK_SH, 1, _BUSY)
            fcntl.lockf(lock, fcntl.LOCK_UN, 1, _GATE)
            yield

    def _begin(self, job: str, scans: Sequence[Path]) -> None:
        stale = [scan for scan in scans if scan.exists() and images_changed(scan)]
        state = self._read(self.run / "job.json")
        spoilt = any(_size(self.path / name) != size for name, size in state.get("sizes", {}).items())
        # The later passes start over, but the scans that are sound stay.
        if stale or spoilt or not all(map(Path.exists, scans)) or state.get("job") != job:
            for folder in (self.run, *stale):
                self.discard(folder)
            self.run.mkdir()
            self._write(self.run / "job.json", {"job": job})

    def discard(self, folder: Path) -> None:
        """At one stroke, so that a kill leaves no part of it under its name."""
        shutil.rmtree(trash := self.work / "trash", ignore_errors=True)
        if folder.exists():
            shutil.rmtree(folder.rename(trash), ignore_errors=True)

    def publish(self, names: Sequence[str], marker: dict[str, Any] | None) -> None:
        """Moves them out of the run's folder. The marker leaves first and returns last. May be repeated."""
        self.refuse_foreign_files()
        before = self.ours()
        self._write(self.work / "written.json", {"files": sorted({*before, *names})})
        (self.path / MARKER).unlink(missing_ok=True)
        for name in before.intersection(self._present()).difference(names):
            (self.path / name).unlink()
        with suppress(OSError):
            (self.path / "valid").rmdir()
        for name in names:
            if (self.run / name).exists():
                (self.path / name).parent.mkdir(exist_ok=True)
                os.replace(self.run / name, self.path / name)
        if marker:
            self._write(self.path / MARKER, marker)
        self._write(self.work / "written.json", {"files": list(names)})
        sizes = {name: _size(self.path / name) for name in (*names, MARKER)}
        self._write(self.run / "job.json", self._read(self.run / "job.json") | {"sizes": sizes})


def _size(path: Path) -> int | None:
    return path.stat().st_size if path.exists() else None
