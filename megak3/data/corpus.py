"""Token files in Megatron's indexed format: PREFIX.bin holds the tokens, PREFIX.idx says where they divide.

The index is a header, then each sequence's length (int32) and byte offset (int64), then the marks (int64):
the sequences at which documents start. Conversations also have a PREFIX.mask: a header, and then a byte for
each token, 1 if the model learns to write it. Under another header, each document is a preference pair: two
sequences, the chosen and the rejected one.
"""

import os
import shutil
import stat
import struct
import tempfile
import zlib
from bisect import bisect_left, bisect_right
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from megak3.data.agreement import saved_tokenizer
from megak3.data.checksums import attach_checksums, write_checksums
from megak3.data.files import DataFile, FileArray, status
from megak3.data.images import ImageFile
from megak3.errors import DataError

_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, sequences, marks
_MAGIC, _VERSION = b"MMIDIDX\0\0", 1
_MASK_HEADER = b"MK3MASK\0" + struct.pack("<Q", 1)  # magic, version
_PAIRS_HEADER = b"MK3PAIR\0" + struct.pack("<Q", 1)
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_BLOCK = 1 << 20  # elements handled at a time, which bounds memory
_AGAIN = "copy the file again, or rerun `megak3 prepare`"


def _open_mask(file: DataFile, tokens: int) -> FileArray:
    if (
        file[: len(_MASK_HEADER)] not in (_MASK_HEADER, _PAIRS_HEADER)
        or len(file) != len(_MASK_HEADER) + tokens
    ):
        raise DataError(
            f"{file.path} is truncated, from a later megak3, or belongs to other token files; {_AGAIN}"
        )
    return FileArray(file, np.uint8, tokens, len(_MASK_HEADER))


class Corpus:
    """One set of token files. Opening reads no more of a large corpus than of a small one."""

    def __init__(self, prefix: str | Path) -> None:
        self.prefix = str(prefix)
        if self.prefix.endswith((".bin", ".idx")) and not status(Path(f"{prefix}.idx")):
            self.prefix = self.prefix[:-4]
        index_path, data_path = Path(f"{self.prefix}.idx"), Path(f"{self.prefix}.bin")
        index, data = DataFile(index_path), DataFile(data_path)
        self.files = {".bin": data, ".idx": index}
        for suffix in (".mask", ".images"):
            if (found := status(path := Path(self.prefix + suffix))) and stat.S_ISREG(found.st_mode):
                self.files[suffix] = DataFile(path)

        header = index[: _HEADER.size]
        if len(header) < _HEADER.size or not header.startswith(_MAGIC):
            raise DataError(f"{index_path} is truncated, or is not a Megatron token index; {_AGAIN}")
        _, version, code, sequences, marks = _HEADER.unpack(header)
        if version != _VERSION or code not in _DTYPES:
            raise DataError(
                f"{index_path} has version {version} and dtype code {code}; "
                f"only version {_VERSION} with integer tokens (codes {list(_DTYPES)}) can be read"
            )
        if len(index) < (size := _HEADER.size + 12 * sequences + 8 * marks):
            raise DataError(f"{index_path} is truncated: it has {len(index):,} of {size:,} bytes; {_AGAIN}")
        self._lengths = FileArray(index, "<i4", sequences, _HEADER.size)
        self._offsets = FileArray(index, "<i8", sequences, _HEADER.size + 4 * sequences)
        self._marks = FileArray(index, "<i8", marks, _HEADER.size + 12 * sequences)

        dtype = np.dtype(_DTYPES[code])
        size = int(self._offsets[-1]) + int(self._lengths[-1]) * dtype.itemsize if sequences else 0
        if len(data) != size:
            cause = "is truncated" if len(data) < size else "does not belong to its index"
            raise DataError(f"{data_path} {cause}: it has {len(data):,} bytes, not {size:,}; {_AGAIN}")
        if not size:
            raise DataError(f"{data_path} holds no tokens; {_AGAIN}")
        if self._offsets[0] or not marks or self._marks[0] or self._marks[-1] > sequences:
            raise self._damaged()
        self._tokens = FileArray(data, dtype, size // dtype.itemsize)
        self.documents = marks - 1
        self.tokenizer_dir = saved_tokenizer(self.prefix)
        self.images = ImageFile(self.files[".images"], len(self)) if ".images" in self.files else None
        self._mask = _open_mask(self.files[".mask"], len(self)) if ".mask" in self.files else None
        self.has_pairs = self.is_chat and self.files[".mask"][: len(_PAIRS_HEADER)] == _PAIRS_HEADER
        attach_checksums(self.prefix, self.files)  # last, since the checks above name the cause better
        if index[: _HEADER.size] != header:
            raise self._damaged()

    def __len__(self) -> int:
        return len(self._tokens)

    @cached_property
    def tokens(self) -> np.ndarray:
        """All of them, memory-mapped. A run uses `read`, which checks and retries."""
        return self._tokens.mapped()

    @cached_property
    def mask(self) -> np.ndarray | None:
        """Memory-mapped too. A run uses `trained`."""
        return None if self._mask is None else self._mask.mapped()

    @property
    def is_chat(self) -> bool:
        return self._mask is not None

    @property
    def fingerprint(self) -> dict[str, int]:
        """Tells corpora apart by their sizes and both their ends, wherever the files lie."""
        return dict(self._fingerprint)

    @cached_property
    def _fingerprint(self) -> dict[str, int]:
        ends = self._tokens[:4096].tobytes() + self._tokens[-4096:].tobytes()
        ends += b"" if self._mask is None else self._mask[:4096].tobytes()
        crc = zlib.crc32(ends, self.images.crc if self.images else 0)
        return {"tokens": len(self), "documents": self.documents, "crc": crc}

    def trained(self, start: int, stop: int) -> np.ndarray:
        """For conversations: which of tokens [start, stop) the model learns to write."""
        assert self._mask is not None
        return self._mask[start:stop]

    def pair_lengths(self, pair: int) -> list[int]:
        """Of its chosen and its rejected sequence."""
        return self._lengths[2 * pair : 2 * pair + 2].tolist()

    def read(self, start: int, stop: int, vocab_size: int) -> np.ndarray:
        """Tokens [start, stop), which must all lie in the vocabulary."""
        tokens = self._tokens[start:stop]
        if int(tokens.min()) < 0 or int(tokens.max()) >= vocab_size:
            at = int(np.argmax((tokens < 0) | (tokens.astype(np.int64) >= vocab_size)))
            raise DataError(
                f"{self.prefix}.bin: token {start + at:,} has id {tokens[at]}, outside the vocabulary of "
                f"model.vocab_size={vocab_size}; prepare the text with the model's tokenizer, or enlarge it"
            )
        return tokens

    def document_ends(self, start: int, stop: int) -> np.ndarray:
        """The positions in (start, stop] that a document ends before, ascending."""
        width = self._tokens.dtype.itemsize
        first, last = bisect_right(self._offsets, start * width), bisect_right(self._offsets, stop * width)
        marks = self._marks[bisect_left(self._marks, first) : bisect_left(self._marks, last)]
        # The index is checked piece by piece, as it is used.
        offsets = self._offsets[first - 1 : last + 1]
        sizes = self._lengths[first - 1 : first - 2 + len(offsets)].astype(np.int64) * width
        if (np.diff(offsets) != sizes).any() or (sizes < 0).any() or (np.diff(marks) < 0).any():
            raise self._damaged()
        ends = offsets[marks - (first - 1)] // width
        return np.unique(np.append(ends, stop) if stop == len(self) else ends)  # documents may be empty

    def unigram_entropy(self) -> float:
        """In nats per token: the loss of a model that knows only how often each token occurs."""
        counts = np.zeros(int(self.tokens.max()) + 1, np.int64)
        for start in range(0, len(self), _BLOCK):
            counts += np.bincount(self.tokens[start : start + _BLOCK], minlength=len(counts))
        shares = counts[counts > 0] / len(self)
        return float(-(shares * np.log(shares)).sum())

    def _damaged(self) -> DataError:
        return DataError(f"{self.prefix}.idx is damaged: its lengths, offsets and marks disagree; {_AGAIN}")


def token_dtype(vocab_size: int) -> np.dtype:
    return np.dtype(_DTYPES[_dtype_code(vocab_size)])


def index_header(vocab_size: int, sequences: int, documents: int) -> bytes:
    return _HEADER.pack(_MAGIC, _VERSION, _dtype_code(vocab_size), sequences, documents + 1)


def mask_header(pairs: bool) -> bytes:
    return _PAIRS_HEADER if pairs else _MASK_HEADER


def _dtype_code(vocab_size: int) -> int:
    return 8 if vocab_size <= 1 << 16 else 4


class CorpusWriter:
    """Writes token files in constant memory. The index appears when the `with` block ends without error."""

    def __init__(self, prefix: Path, vocab_size: int) -> None:
        self._prefix, self._vocab_size, self._dtype = prefix, vocab_size, token_dtype(vocab_size)
        self.tokens = self.sequences = self.documents = 0

    def __enter__(self) -> Self:
        with ExitStack() as files:
            self._data = files.enter_context(open(f"{self._prefix}.bin", "wb"))
            self._lengths = files.enter_context(tempfile.TemporaryFile(dir=self._prefix.parent))
            self._marks = files.enter_context(tempfile.TemporaryFile(dir=self._prefix.parent))
            self._files = files.pop_all()
        self._marks.write(struct.pack("<q", 0))
        return self

    def add(self, tokens: np.ndarray, lengths: np.ndarray, closes: np.ndarray) -> None:
        """Append sequences that lie end to end in `tokens`. `closes` marks those that end a document."""
        marks = self.sequences + 1 + np.flatnonzero(closes)
        self._data.write(tokens.astype(self._dtype).tobytes())
        self._lengths.write(lengths.astype("<i4").tobytes())
        self._marks.write(marks.astype("<i8").tobytes())
        self.tokens += len(tokens)
        self.sequences += len(lengths)
        self.documents += len(marks)

    def add_mask(self, trained: np.ndarray, *, pairs: bool = False) -> None:
        """For conversations: which of the tokens just added are the assistant's."""
        with open(f"{self._prefix}.mask", "ab" if self.tokens > len(trained) else "wb") as file:
            file.write((b"" if file.tell() else mask_header(pairs)) + trained.astype(np.uint8).tobytes())
            file.flush()
            os.fsync(file.fileno())

    def __exit__(self, error_type: Any, *_: Any) -> None:
        with self._files:
            if error_type is None:
                self._write_index()
                write_checksums(self._prefix)

    def _write_index(self) -> None:
        with open(f"{self._prefix}.idx", "wb") as index:
            index.write(index_header(self._vocab_size, self.sequences, self.documents))
            self._lengths.seek(0)
            shutil.copyfileobj(self._lengths, index)
            self._lengths.seek(0)
            offset = 0
            while block := self._lengths.read(_BLOCK):
                sizes = np.frombuffer(block, "<i4").astype(np.int64) * self._dtype.itemsize
                index.write((offset + sizes.cumsum() - sizes).astype("<i8").tobytes())
                offset += int(sizes.sum())
            self._marks.seek(0)
            shutil.copyfileobj(self._marks, index)
            for file in (self._data, index):
                file.flush()
                os.fsync(file.fileno())
