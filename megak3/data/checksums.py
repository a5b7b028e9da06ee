"""PREFIX.checksums: a CRC-32 for every 16 KiB of a corpus's files, so that each read can be checked.

A header with each file's size and digest (0 and 0 if there is no such file), the header's own CRC, and then
the files' CRCs in turn, as uint32. Each is xored with its file's digest, which ties it to this header.
"""

import os
import struct
import zlib
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from hashlib import blake2b
from pathlib import Path

import numpy as np

from megak3.data.files import BLOCK, DataFile, FileArray, block_checksums, status
from megak3.errors import DataError
from megak3.progress import advance

SUFFIXES = (".bin", ".idx", ".mask", ".images")
CHUNK = 64 * BLOCK  # bytes read at a time
DIGESTS = 1 << 63  # digests add up modulo this

_HEADER = struct.Struct(f"<8sQ{2 * len(SUFFIXES)}Q")  # magic, version, and the sizes and digests
_MAGIC, _VERSION = b"MK3CHECK", 1
_START = _HEADER.size + 4


def chunks(file: DataFile) -> range:
    return range(-(-len(file) // CHUNK))


def digest_of(file: DataFile, chosen: Sequence[int]) -> int:
    """Reads those chunks. The digests of a file's parts add up to its own, so ranks can share the work."""
    return sum(_digest(_chunk_checksums(file, chunk), chunk) for chunk in chosen) % DIGESTS


def _chunk_checksums(file: DataFile, chunk: int) -> np.ndarray:
    advance()
    return np.array(block_checksums(file.unchecked(chunk * CHUNK, (chunk + 1) * CHUNK)), "<u4")


def _digest(checksums: np.ndarray, chunk: int) -> int:
    return int.from_bytes(blake2b(b"%d," % chunk + checksums.tobytes(), digest_size=8).digest(), "little")


def write_checksums(prefix: str | Path) -> None:
    """Vouch for a corpus's files as they are now. `prepare` does so; this is for those from elsewhere."""
    paths = [Path(f"{prefix}{suffix}") for suffix in SUFFIXES]
    files = [DataFile(path) if path.suffix in SUFFIXES[:2] or status(path) else None for path in paths]
    found = {x.path.suffix: (len(x), map(partial(_chunk_checksums, x), chunks(x))) for x in files if x}
    store_checksums(prefix, found)


def store_checksums(prefix: str | Path, files: Mapping[str, tuple[int, Iterable[np.ndarray]]]) -> None:
    """`files` has, by suffix, each one's size and the CRCs of each of its chunks."""
    fields, staged = [], Path(f"{prefix}.checksums.partial")
    with staged.open("w+b") as out:
        out.seek(_START)
        for size, parts in (files.get(suffix, (0, ())) for suffix in SUFFIXES):
            start, digest = out.tell(), 0
            for chunk, part in enumerate(parts):
                digest = (digest + _digest(part, chunk)) % DIGESTS
                out.write(part.tobytes())
            out.seek(start)
            while block := out.read(CHUNK):
                out.seek(-len(block), os.SEEK_CUR)
                out.write((np.frombuffer(block, "<u4") ^ np.uint32(digest % 2**32)).tobytes())
            fields += [size, digest]
        header = _HEADER.pack(_MAGIC, _VERSION, *fields)
        out.seek(0)
        out.write(header + struct.pack("<I", zlib.crc32(header)))
        out.flush()
        os.fsync(out.fileno())
    staged.replace(f"{prefix}.checksums")


class _ChecksumFile(DataFile):
    vouched_for = True  # a wrong entry fails to match


def attach_checksums(prefix: str, files: Mapping[str, DataFile]) -> None:
    """From now on, check what is read of `files`, which go by suffix, if the corpus has checksums."""
    if not status(path := Path(f"{prefix}.checksums")):
        return
    own = _ChecksumFile(path)
    header, advice = own[:_START], f"copy the corpus again; or if you changed it on purpose, delete {path}"
    if header[-4:] != struct.pack("<I", zlib.crc32(header[:-4])) or len(header) < _START:
        raise DataError(f"{path} is damaged, or is from a later megak3; {advice}")
    magic, version, *fields = _HEADER.unpack_from(header)
    if (magic, version) != (_MAGIC, _VERSION):
        raise DataError(f"{path} has version {version}, and this megak3 reads {_VERSION}; upgrade megak3")
    sizes, offset = fields[::2], _START
    if len(own) != _START + 4 * sum(-(-size // BLOCK) for size in sizes):
        raise DataError(f"{path} is truncated; {advice}")
    for suffix, size, digest in zip(SUFFIXES, sizes, fields[1::2], strict=True):
        if not size:
            continue
        if suffix not in files:
            raise DataError(f"{prefix}{suffix} is missing; {advice}")
        if len(file := files[suffix]) != size:
            raise DataError(f"{file.path} has {len(file):,} bytes, and was written with {size:,}; {advice}")
        entries = FileArray(own, "<u4", -(-size // BLOCK), offset)
        file.digest, file.checksums = digest, partial(_entries, entries, np.uint32(digest % 2**32))
        offset += 4 * len(entries)


def _entries(entries: FileArray, salt: np.uint32, first: int, last: int) -> list[int]:
    return (entries[first:last] ^ salt).tolist()
