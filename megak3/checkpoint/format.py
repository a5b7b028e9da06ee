"""What a checkpoint directory holds. All of it is JSON or raw values, and every byte has a checksum.

checkpoint.json       version, step, model config, the trainer's meta, checksums of the other small files
KIND.json             per tensor: whole shape, dtype, and where its boxes lie
KIND-RANK.bin         one rank's boxes, row-major and little-endian, one after another
tokenizer/
"""

import json
import math
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, is_dataclass
from pathlib import Path
from typing import Any, NamedTuple, get_args, get_type_hints

from torch import Tensor

from megak3.checkpoint.files import (
    DTYPES,
    bytes_of,
    read_tensor,
    sync_directory,
    tokenizer_files,
    write_durably,
)
from megak3.errors import CheckpointError
from megak3.model.config import K3Config
from megak3.parallel.sharding import Piece

VERSION = 1
MANIFEST = "checkpoint.json"

State = Mapping[str, Sequence[Piece]]
"""One rank's pieces, by kind: "weight", "momentum" and so on."""


class DamageError(CheckpointError):
    """The files are not the ones that were written, so an older checkpoint may serve."""


class Box(NamedTuple):
    offset: Sequence[int]
    size: Sequence[int]
    rank: int
    start: int
    checksum: int


class Entry(NamedTuple):
    shape: Sequence[int]
    dtype: str
    boxes: list[Box]


def data_name(kind: str, rank: int) -> str:
    return f"{kind}-{rank:05d}.bin"


def describe(step: int, config: K3Config, meta: dict[str, Any]) -> dict[str, Any]:
    """The manifest's first fields, copied so that the caller may go on changing `meta`."""
    return json.loads(json.dumps({"version": VERSION, "step": step, "config": asdict(config), "meta": meta}))


def write_manifest(
    folder: Path, fields: dict[str, Any], indexes: Mapping[str, dict[str, Entry]], tokenizer_dir: Path | None
) -> None:
    """Complete a directory whose data files are durable."""
    for kind, index in indexes.items():
        for name, (shape, _, boxes) in index.items():
            held = sum(math.prod(box.size) for box in boxes)
            if held != math.prod(shape) or len({box.offset for box in boxes}) < len(boxes):
                raise CheckpointError(f"the ranks' pieces of {kind} {name} do not cover it exactly once")
    files = {f"{kind}.json": _to_json(index) for kind, index in indexes.items()}
    files |= {f"tokenizer/{path.name}": path.read_bytes() for path in tokenizer_files(tokenizer_dir)}
    for name, data in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        write_durably(folder / name, data)
    if (folder / "tokenizer").exists():
        sync_directory(folder / "tokenizer")
    manifest = fields | {"kinds": list(indexes), "files": {name: zlib.crc32(x) for name, x in files.items()}}
    manifest["checksum"] = zlib.crc32(_to_json(manifest))
    write_durably(folder / MANIFEST, json.dumps(manifest, indent=1).encode())


class Checkpoint:
    """A checkpoint opened for reading. Each file or box is checked as it is read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            manifest = json.loads((path / MANIFEST).read_bytes())
            if manifest["version"] > VERSION:
                raise CheckpointError(
                    f"{path} has format version {manifest['version']} and this megak3 reads up to "
                    f"{VERSION}; upgrade megak3"
                )
            checksum = manifest.pop("checksum")
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise self._damage(MANIFEST, f"cannot be read ({error})") from error
        self._check(MANIFEST, _to_json(manifest), checksum)
        self.step: int = manifest["step"]
        self.meta: dict[str, Any] = manifest["meta"]
        self.kinds: list[str] = manifest["kinds"]
        self.config: K3Config = _build(K3Config, manifest["config"], path)
        self._checksums: dict[str, int] = manifest["files"]
        self._indexes: dict[str, dict[str, Entry]] = {}
        tokenizer = [self._read_file(name) for name in self._checksums if name.startswith("tokenizer/")]
        self.tokenizer_dir = path / "tokenizer" if tokenizer else None

    def index(self, kind: str) -> dict[str, Entry]:
        """The tensors of one kind, by name; none if the checkpoint lacks that kind."""
        if kind not in self._indexes:
            index = json.loads(self._read_file(f"{kind}.json")) if kind in self.kinds else {}
            for name, (shape, dtype, boxes) in index.items():
                index[name] = Entry(tuple(shape), dtype, [Box(*box) for box in boxes])
            self._indexes[kind] = index
        return self._indexes[kind]

    def read_box(self, kind: str, entry: Entry, box: Box) -> Tensor:
        name = data_name(kind, box.rank)
        try:
            data = read_tensor(self.path / name, box.start, DTYPES[entry.dtype], tuple(box.size))
        except OSError as error:
            raise self._damage(name, f"cannot be read ({error.strerror})") from error
        self._check(name, bytes_of(data), box.checksum)
        return data

    def verify(self) -> None:
        for kind in self.kinds:
            for entry in self.index(kind).values():
                for box in entry.boxes:
                    self.read_box(kind, entry, box)

    def _read_file(self, name: str) -> bytes:
        try:
            data = (self.path / name).read_bytes()
        except OSError as error:
            raise self._damage(name, f"cannot be read ({error.strerror})") from error
        self._check(name, data, self._checksums[name])
        return data

    def _check(self, name: str, data: bytes | memoryview, checksum: int) -> None:
        if zlib.crc32(data) != checksum:
            raise self._damage(name, "does not match its checksum")

    def _damage(self, name: str, problem: str) -> DamageError:
        return DamageError(f"checkpoint {self.path} is damaged: {name} {problem}")


def some(names: Iterable[str]) -> str:
    """The first few of `names`, for a message."""
    names = list(names)
    return ", ".join(names[:5]) + (f" and {len(names) - 5:,} more" if len(names) > 5 else "")


def _to_json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _build(hint: Any, value: Any, path: Path) -> Any:
    """Undo `asdict`. A field that is not stored takes its default, so configs may gain fields."""
    if isinstance(value, list):
        return tuple(value)
    if not isinstance(value, dict):
        return value
    cls: Any = next(option for option in (hint, *get_args(hint)) if is_dataclass(option))
    hints = get_type_hints(cls)
    if unknown := [name for name in value if name not in hints]:
        raise CheckpointError(f"{path} has model settings unknown to this megak3 ({some(unknown)}); upgrade")
    return cls(**{name: _build(hints[name], item, path) for name, item in value.items()})
