"""Real text with no download: the running Python's standard library, as byte tokens."""

import hashlib
import os
import sysconfig
import tempfile
from pathlib import Path
from typing import Literal

import numpy as np

from megak3.data.corpus import CorpusWriter
from megak3.data.tokenizer import ByteTokenizer
from megak3.errors import DataError

_VERSION = 1
_VALID_EVERY = 20  # files
# Tests are not always installed, and the codecs are generated tables.
_LEFT_OUT = {"test", "tests", "idle_test", "encodings"}


def builtin_corpus(split: Literal["train", "valid"]) -> Path:
    """The prefix of a split's token files, which the first call writes into the user's cache."""
    root = Path(sysconfig.get_path("stdlib"))
    files = _source_files(root)
    if len(files) < _VALID_EVERY:
        raise DataError(f"{root} holds too little Python source to train on; pass --data.train PREFIX")
    listing = repr([(str(file), file.stat().st_size) for file in files])
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "megak3"
    folder = cache / f"stdlib-v{_VERSION}-{hashlib.sha256(listing.encode()).hexdigest()[:12]}"
    if not folder.is_dir():
        try:
            _build(files, folder)
        except OSError as error:
            if not folder.is_dir():  # otherwise another process was first, with the same bytes
                raise DataError(
                    f"cannot write the built-in corpus to {cache}: {error.strerror}; "
                    "set XDG_CACHE_HOME to a writable folder"
                ) from error
    return folder / split


def _source_files(root: Path) -> list[Path]:
    files = []
    for folder, folders, names in os.walk(root):
        # Names that cannot be imported, such as site-packages, are not part of the library.
        folders[:] = [name for name in folders if name.isidentifier() and name not in _LEFT_OUT]
        files += [
            Path(folder, name) for name in names if name.endswith(".py") and "sysconfigdata" not in name
        ]
    return sorted(file for file in files if file.is_file() and file.stat().st_size)


def _build(files: list[Path], folder: Path) -> None:
    """Write elsewhere and rename, so that ranks and jobs need no lock and never see half a corpus."""
    tokenizer = ByteTokenizer()
    valid = files[_VALID_EVERY - 1 :: _VALID_EVERY]
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        staged = Path(scratch, "corpus")
        for split, chosen in {"train": sorted(set(files) - set(valid)), "valid": valid}.items():
            tokenizer.save(staged / f"{split}.tokenizer")
            with CorpusWriter(staged / split, tokenizer.vocab_size) as writer:
                for file in chosen:
                    tokens = np.append(np.frombuffer(file.read_bytes(), np.uint8), tokenizer.eos_id)
                    writer.add(tokens, np.array([len(tokens)]), np.array([True]))
        staged.rename(folder)
