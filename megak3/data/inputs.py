"""Which files a command's paths stand for: folders, links and curated folders."""

import json
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatch
from functools import cache
from pathlib import Path
from typing import NamedTuple

from megak3.data.agreement import warn
from megak3.data.evidence import EVIDENCE
from megak3.errors import DataError

_GENERATED = (".bin", ".idx", ".images", ".mask", ".checksums", ".tokenizer", "__pycache__")
_MARKER, _CURATING = "curated.json", ".curate"
REPHRASING, UNFINISHED = ".rephrase", "unfinished"
_SIDES, _ACCOUNTS = ("train", "valid"), (_MARKER, "report.txt", "removed.jsonl.gz")

OnBad = Callable[[DataError], None] | None


class Input(NamedTuple):
    path: Path
    field: str | None = None
    """For a curated file, the key of its text, whatever the flags say."""
    valid: bool = False
    """`curate` held it out."""


def find_files(paths: Sequence[Path], pattern: str) -> list[Path]:
    """The files given, and those in the folders given whose names match, each once and in a fixed order."""
    return [found.path for found in find_inputs(paths, pattern)]


def find_inputs(paths: Sequence[Path], pattern: str, on_bad: OnBad = None) -> list[Input]:
    """`on_bad` is told of what in a folder is no readable file, such as a broken link. None: it is raised."""
    inputs: list[Input] = []
    walk = _Walk(pattern, on_bad)
    for path in paths:
        if path.is_dir():
            repeats = len(walk.repeats)
            inputs += (found := sorted(walk.folder(path), key=lambda x: x.path))
            if not inputs or (not found and repeats == len(walk.repeats)):
                raise DataError(f"the folder {path} holds no file that matches --glob {pattern!r}")
        elif not path.is_file():
            raise DataError(_why_no_file(path))
        elif path.name in _ACCOUNTS and _curated(path.parent) is not None:
            raise DataError(
                f"{path} is not data, but `curate`'s account of it; give the folder {path.parent}"
            )
        else:
            inputs += walk.file(path, os.path.realpath(path))
    if walk.repeats:
        warn(
            f"{len(walk.repeats):,} path(s) lead to what is read already, and are left out, "
            f"such as {walk.repeats[0]}"
        )
    for folder in dict.fromkeys(x.path.parent for x in inputs):
        if (folder / REPHRASING / UNFINISHED).exists():
            warn(f"{folder} holds only some of its rephrasings; repeat `megak3 rephrase` to get the rest")
    if not walk.met_curated and all(x.valid for x in inputs):  # asked for by name, and alone
        return [x._replace(valid=False) for x in inputs]
    return inputs


def split_warnings(inputs: Sequence[Input]) -> list[str]:
    """For --valid-fraction, which cannot tell that two wordings are of one document."""
    return [
        f"{folder} holds rephrasings, so --valid-fraction may hold out a document that is trained on in "
        "other words; split before you rephrase"
        for folder in dict.fromkeys(x.path.parent for x in inputs)
        if (folder / REPHRASING).is_dir()
    ]


def stamp(path: str | Path) -> list[int]:
    """Differs after any write, even one that sets the modification time back. Empty for no file."""
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return []
    return [found.st_size, found.st_mtime_ns, found.st_ctime_ns]


class _Walk:
    """Leaves out what is hidden or generated, such as the output of an earlier `prepare`."""

    def __init__(self, pattern: str, on_bad: OnBad) -> None:
        self._pattern, self._on_bad = pattern, on_bad
        self._seen: set[str] = set()
        self._listed = cache(lambda folder: {x.path: x for x in _curated(folder) or ()})
        self.repeats: list[Path] = []
        self.met_curated = False

    def file(self, path: Path, real: str) -> list[Input]:
        """Nothing, if it came before. What `curate` held out stays so, by whatever path it is reached."""
        if not self._is_new(path, real):
            return []
        for place in (Path(real), path.absolute()):
            if place.parent.name in _SIDES and (listed := self._listed(place.parents[1]).get(place)):
                return [_copied(listed._replace(path=path))]
        return [Input(path)]

    def _is_new(self, path: Path, real: str) -> bool:
        if real in self._seen:
            self.repeats.append(path)
            return False
        self._seen.add(real)
        return True

    def folder(self, root: Path) -> Iterator[Input]:
        """Links come last, so that a file keeps its own name and place."""
        links: deque[Path] = deque()
        yield from self._below(root, os.path.realpath(root), links)
        while links:
            link = links.popleft()
            real = os.path.realpath(link)
            if not link.is_dir():
                yield from self._file(link, real, link.is_file())
            elif any(Path(os.path.realpath(x)).is_relative_to(real) for x in (root, link.parent)):
                warn(f"the link {link} loops back to {real}, and is not followed")
            else:
                yield from self._below(link, real, links)

    def _below(self, folder: Path, real: str, links: deque[Path]) -> Iterator[Input]:
        if not self._is_new(folder, real):
            return
        try:
            with os.scandir(folder) as listing:
                entries = {entry.name: entry for entry in listing}
        except OSError as error:
            raise DataError(f"cannot list {folder}: {error.strerror}") from None
        if (_CURATING in entries or _MARKER in entries) and (listed := _curated(folder)):
            self.met_curated = True
            yield from (_copied(x) for x in listed if self._is_new(x.path, os.path.realpath(x.path)))
            return
        for name, entry in sorted(entries.items()):
            if name[0] == "." or name.endswith(_GENERATED):
                continue
            if name.endswith(EVIDENCE) and f"{name.removesuffix(EVIDENCE)}.idx" in entries:
                continue
            if entry.is_symlink():
                links.append(folder / name)
            elif entry.is_dir():
                yield from self._below(folder / name, os.path.join(real, name), links)
            else:
                yield from self._file(folder / name, os.path.join(real, name), entry.is_file())

    def _file(self, path: Path, real: str, regular: bool) -> Iterator[Input]:
        if not fnmatch(path.name, self._pattern):
            if not regular and not path.exists():  # it may have stood for a folder
                warn(_why_no_file(path))
        elif regular:
            yield from self.file(path, real)
        elif self._on_bad:
            self._on_bad(DataError(_why_no_file(path)))
        else:
            raise DataError(f"{_why_no_file(path)}; remove it, or leave it out with --glob")


def _why_no_file(path: Path) -> str:
    if path.exists():
        return f"{path} is not a regular file"
    if not path.is_symlink():
        return f"{path} does not exist"
    loops = os.path.islink(os.path.realpath(path))
    return f"{path} is a link to {path.readlink()}, which {'is a loop' if loops else 'does not exist'}"


def _copied(listed: Input) -> Input:
    """gzip notices any cut but one that leaves nothing."""
    if not (listed.path.is_file() and listed.path.stat().st_size):
        raise DataError(f"{_MARKER} lists {listed.path}, which is missing or empty; copy the folder again")
    return listed


def _curated(folder: Path) -> list[Input] | None:
    """None if there is no marker, or it is a user's own file of that name."""
    marker, again = folder / _MARKER, "repeat the `megak3 curate` command"
    curating = (folder / _CURATING).exists()
    if not marker.exists():
        if not curating:
            return None
        raise DataError(f"{folder} is unfinished: it has no {_MARKER}; {again}")
    try:
        with marker.open("rb") as file:
            said = json.loads(file.read(1 << 28))
        if (version := said["version"]) == 1:
            sides = ((False, said["train"]), (True, said.get("valid") or []))
            listed = [Input(folder / x, said["field"], valid) for valid, names in sides for x in names]
    except (OSError, ValueError, KeyError, TypeError) as error:
        if curating or (folder / "train").is_dir():
            raise DataError(f"{marker} is damaged ({error}); {again}") from None
        return None
    if version != 1:
        raise DataError(f"{marker} has version {version!r}, and this megak3 reads 1; upgrade megak3")
    if not listed:
        raise DataError(f"`curate` kept no document in {folder}; its report says why")
    return listed
