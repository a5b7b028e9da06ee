"""Text to token ids and back: by bytes, by a tokenizer.json, or by Kimi's tiktoken.model."""

import base64
import json
import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from megak3.data.template_files import TOOL_USE, chat_templates, flattened, named_templates
from megak3.errors import DataError

logger = logging.getLogger("megak3")

_JSON, _TIKTOKEN, _CONFIG = "tokenizer.json", "tiktoken.model", "tokenizer_config.json"
_FILES: tuple[str, ...] = (
    _TIKTOKEN,
    _JSON,
    _CONFIG,
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    TOOL_USE,
)
_FILES += ("added_tokens.json", "vocab.json", "merges.txt", "tokenization_kimi.py", "encoding_k3.py")
_USUAL_EOS = ("[EOS]", "<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<EOS>", "[SEP]")
HIDDEN = "\ufdd0"  # a code point that Unicode keeps out of text
_CHOICES = f"give `bytes`, a Hub name, a {_JSON}, a {_TIKTOKEN}, or a folder that holds one"

_BYTE_SPECIALS = (
    *("[BOS]", "[EOS]", "[PAD]", "<|end_of_msg|>", "<|open|>", "<|close|>", "<|sep|>"),
    *("<|media_begin|>", "<|media_content|>", "<|media_end|>", "<|media_pad|>"),
)
# Kimi's special ids, counted from the end of the ordinary vocabulary.
_KIMI_SPECIALS = {
    **dict(enumerate(["[BOS]", "[EOS]", "<|end_of_msg|>", "<|open|>", "<|close|>", "<|sep|>"])),
    **{6: "[start_header_id]", 7: "[end_header_id]", 9: "[EOT]", 65: "<osagent_mode>"},
    **{18: "<|media_begin|>", 19: "<|media_content|>", 20: "<|media_end|>", 21: "<|media_pad|>"},
    **{254: "[UNK]", 255: "[PAD]"},
}
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD, _CLITIC = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
KIMI_PATTERN = (
    r"[\p{Han}]+"
    f"|{_LEAD}{_UPPER}*{_LOWER}+{_CLITIC}|{_LEAD}{_UPPER}+{_LOWER}*{_CLITIC}"
    r"|\p{N}{1,3}|[ ]?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_KIMI_MAX_TEXT, _KIMI_MAX_RUN = 400_000, 25_000  # characters


class Tokenizer(ABC):
    """Special ids come from `special` alone: their spellings in a text are encoded as ordinary text."""

    vocab_size: int
    eos_id: int
    """The token that ends a document."""
    words: frozenset[str] = frozenset()
    """The added tokens that are not marked special, such as `<think>` in some vocabularies."""

    def __init__(self, files: Mapping[str, bytes], specials: Mapping[str, int], eos: str | None) -> None:
        self._files, self._specials = dict(files), specials
        named = eos or next((name for name in _USUAL_EOS if name in specials), None)
        if named is None:
            raise DataError("it has no end-of-document token; choose one with `prepare --eos TOKEN`")
        self.eos_id = self.special(named)
        if named != _configured_eos(files):
            config = json.loads(files.get(_CONFIG, b"{}"))
            plain = {"tokenizer_class": "PreTrainedTokenizerFast"} if _JSON in files else {}
            self._files[_CONFIG] = json.dumps(plain | config | {"eos_token": named}, indent=2).encode()

    @abstractmethod
    def encode(self, text: str) -> list[int]: ...

    @abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """Special tokens are spelled out. Ids beyond the vocabulary, which a model may have, give nothing."""

    def token_bytes(self, token: int) -> bytes:
        """What this token adds to a text, which may be part of a character."""
        return self.decode([token]).encode()

    def encode_array(self, text: str) -> np.ndarray:
        return np.array(self.encode(text), np.int32)

    def encode_mixed(self, pieces: Sequence[str | int]) -> list[int]:
        """Texts and special ids in one row, with the ids that transformers gives to all of it spelled out."""
        ids: list[Any] = []
        for is_text, run in groupby(pieces, lambda piece: isinstance(piece, str)):
            same = list(run)
            ids += self.encode("".join(map(str, same))) if is_text else same
        return ids

    @property
    def specials(self) -> Mapping[str, int]:
        return self._specials

    @property
    def chat_templates(self) -> dict[str, str]:
        return chat_templates(self._files)

    @cached_property
    def named_tokens(self) -> dict[str, str]:
        """Spellings by their roles, such as `bos_token`."""
        older, config = (json.loads(self._files.get(x, b"{}")) for x in ("special_tokens_map.json", _CONFIG))
        named = {key: x for key, x in (*older.items(), *config.items()) if x and key.endswith("_token")}
        named = {key: x.get("content") if isinstance(x, dict) else x for key, x in named.items()}
        return {key: x for key, x in named.items() if isinstance(x, str)}

    def special(self, name: str) -> int:
        if name not in self._specials:
            raise DataError(f"the tokenizer has no special token {name}; it has {list(self._specials)[:12]}")
        return self._specials[name]

    @property
    def special_ids(self) -> set[int]:
        return set(self._specials.values())

    def save(self, directory: str | Path) -> None:
        """Write Hugging Face's tokenizer files, which `load_tokenizer` reads back."""
        Path(directory).mkdir(parents=True, exist_ok=True)
        for name, content in self._files.items():
            Path(directory, name).write_bytes(content)


def _configured_eos(files: Mapping[str, bytes]) -> str | None:
    token = json.loads(files.get(_CONFIG, b"{}")).get("eos_token")
    return token["content"] if isinstance(token, dict) else token


def _special_ids(names: Mapping[int, str], first: int, count: int) -> dict[str, int]:
    return {names.get(n, f"<|reserved_token_{first + n}|>"): first + n for n in range(count)}


class ByteTokenizer(Tokenizer):
    """UTF-8 bytes, then K3's special tokens."""

    vocab_size = 288

    def __init__(self, eos: str | None = None, *, files: Mapping[str, bytes] | None = None) -> None:
        """`files` are those that it was stored with, such as a chat template."""
        specials = _special_ids(dict(enumerate(_BYTE_SPECIALS)), 256, self.vocab_size - 256)
        self._spellings = [bytes([byte]) for byte in range(256)] + [name.encode() for name in specials]
        config = {"bos_token": "[BOS]", "pad_token": "[PAD]", "clean_up_tokenization_spaces": False}
        own = {_JSON: _byte_level_json(specials), _CONFIG: json.dumps(config).encode()}
        super().__init__({**own, **(files or {})}, specials, eos)

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def encode_array(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode(), np.uint8)

    def decode(self, ids: Iterable[int]) -> str:
        return b"".join(self._spellings[n] for n in ids if n < self.vocab_size).decode(errors="replace")

    def token_bytes(self, token: int) -> bytes:
        return self._spellings[token] if token < self.vocab_size else b""


def byte_alphabet() -> list[str]:
    """How a byte-level BPE spells each byte: unprintable ones as characters from 256 on."""
    hidden = [*range(33), *range(127, 161), 173]
    return [chr(256 + hidden.index(byte) if byte in hidden else byte) for byte in range(256)]


_BYTE_OF = {letter: byte for byte, letter in enumerate(byte_alphabet())}


def _byte_level_json(specials: Mapping[str, int]) -> bytes:
    """A byte-level BPE with no merges."""
    stage = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {"special": True}
    spec = {
        "version": "1.0",
        "added_tokens": [{"id": number, "content": name, **flags} for name, number in specials.items()],
        "normalizer": None,
        "pre_tokenizer": stage,
        "post_processor": None,
        "decoder": stage,
        "model": {"type": "BPE", "vocab": _BYTE_OF, "merges": []},
    }
    return json.dumps(spec, indent=2).encode()


class JsonTokenizer(Tokenizer):
    """Any tokenizer.json, with its padding, truncation and templates turned off."""

    def __init__(self, files: Mapping[str, bytes], eos: str | None) -> None:
        spec = _text_only(files[_JSON])
        self._backend, self._encode = _backend(spec)
        self.words = frozenset(x["content"] for x in spec.get("added_tokens", []) if not x["special"])
        vocab = self._backend.get_vocab()
        self.vocab_size = max(vocab.values()) + 1
        added = [token["content"] for token in spec.get("added_tokens", [])]
        added += [eos] if eos in vocab else []  # a tokenizer with no special token can lend an ordinary one
        config = json.loads(files.get(_CONFIG, b"{}"))
        splits = (spec.get("pre_tokenizer") or {}).get("type")
        if config.get("tokenizer_class") in ("GPT2Tokenizer", "GPT2TokenizerFast") and splits != "ByteLevel":
            # In transformers 5 that class puts GPT-2's splitting in place of the file's, as with SmolLM2.
            config["tokenizer_class"] = "PreTrainedTokenizerFast"
            files = {**files, _CONFIG: json.dumps(config, indent=2).encode()}
        super().__init__(files, {name.removeprefix(HIDDEN): vocab[name] for name in added}, eos)

    def encode(self, text: str) -> list[int]:
        return self._encode(text).ids

    def decode(self, ids: Iterable[int]) -> str:
        known = [int(n) for n in ids if n < self.vocab_size]
        return self._backend.decode(known, skip_special_tokens=False).replace(HIDDEN, "")

    def token_bytes(self, token: int) -> bytes:
        text = self.decode([token] * 2)[len(alone := self.decode([token])) :]  # a first token loses its space
        if "\ufffd" not in alone:
            return text.encode()
        piece = self._pieces[token]
        if byte := re.fullmatch(r"<0x(\w\w)>", piece):
            return bytes.fromhex(byte[1])
        return bytes(map(_BYTE_OF.__getitem__, piece)) if set(piece) <= _BYTE_OF.keys() else text.encode()

    @cached_property
    def _pieces(self) -> dict[int, str]:
        return {number: piece for piece, number in self._backend.get_vocab().items()}

    def encode_mixed(self, pieces: Sequence[str | int]) -> list[int]:
        # In one call: a special token may swallow spaces, or decide whether the next word gets one.
        encode, spellings, real = self._with_doubles
        text = "".join(x if isinstance(x, str) else spellings[x] for x in pieces)
        return [real.get(n, n) for n in encode(text).ids]

    @cached_property
    def _with_doubles(self) -> tuple[Any, dict[int, str], dict[int, int]]:
        """An encoder that gives each special token an ordinary double, spelled as no text is."""
        spec, spellings = _text_only(self._files[_JSON]), {n: name for name, n in self._specials.items()}
        doubled = [token for token in spec.get("added_tokens", []) if token["special"]]
        for number, token in enumerate(doubled, self.vocab_size):
            name = token["content"].removeprefix(HIDDEN)
            spellings[self._specials[name]] = double = name + HIDDEN
            spec["added_tokens"].append(token | {"id": number, "content": double, "special": False})
        backend, encode = _backend(spec)
        vocab = backend.get_vocab()
        return encode, spellings, {vocab[name]: n for n, name in spellings.items() if name.endswith(HIDDEN)}


def _text_only(file: bytes) -> dict[str, Any]:
    spec = json.loads(file) | {"padding": None, "truncation": None}
    _hide_specials(spec)
    return spec


def _backend(spec: dict[str, Any]) -> tuple[Any, Any]:
    """The library's tokenizer, and its `encode` that takes special tokens' spellings as text."""
    import tokenizers

    backend: Any = tokenizers.Tokenizer.from_str(json.dumps(spec))
    if hasattr(backend, "compile"):  # tokenizers 1.0; transformers 5 still asks for 0.x
        backend = backend.compile()
        return backend, partial(backend.encode, add_special_tokens=False, encode_special_tokens=True)
    backend.encode_special_tokens = True
    return backend, partial(backend.encode, add_special_tokens=False)


def _hide_specials(spec: dict[str, Any]) -> None:
    """Models that look up whole pieces would find special tokens' spellings in their own vocabulary."""
    model = spec["model"]
    if "merges" in model:
        return
    specials = [token for token in spec.get("added_tokens", []) if token["special"]]
    names = {token["content"] for token in specials} - {model.get("unk_token")}

    def hide(piece: str) -> str:
        return HIDDEN + piece if piece in names else piece

    for token in specials:
        token["content"] = hide(token["content"])
    if isinstance(model["vocab"], dict):
        model["vocab"] = {hide(piece): number for piece, number in model["vocab"].items()}
    else:
        model["vocab"] = [[hide(piece), score] for piece, score in model["vocab"]]


class KimiTokenizer(Tokenizer):
    """A tiktoken.model, with Kimi's split rules and 256 special ids: K3's, unless its config has others."""

    def __init__(self, files: Mapping[str, bytes], eos: str | None) -> None:
        import tiktoken

        lines = [line.split() for line in files[_TIKTOKEN].splitlines() if line.strip()]
        ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}
        if sorted(ranks.values()) != list(range(len(ranks))) or any(
            bytes([b]) not in ranks for b in range(256)
        ):
            raise DataError("its ranks must count from 0 without gaps, and cover all 256 bytes")
        specials = _special_ids(_KIMI_SPECIALS, len(ranks), 256)
        added = json.loads(files.get(_CONFIG, b"{}")).get("added_tokens_decoder") or {}
        names = {int(number) - len(ranks): token["content"] for number, token in added.items()}
        if not set(names.values()) <= set(specials):
            if not 0 <= min(names) <= max(names) < 256:
                raise DataError(
                    f"its added_tokens_decoder must have ids from {len(ranks)} to {len(ranks) + 255}"
                )
            specials = _special_ids(names, len(ranks), 256)
            self.words = frozenset(x["content"] for x in added.values() if x.get("special") is False)
        self._backend = tiktoken.Encoding(
            "kimi", pat_str=KIMI_PATTERN, mergeable_ranks=ranks, special_tokens=specials
        )
        self.vocab_size = len(ranks) + len(specials)
        super().__init__(files, specials, eos)

    def encode(self, text: str) -> list[int]:
        ids = []
        for piece in _kimi_pieces(text):
            ids += self._backend.encode_ordinary(piece)
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        return self._backend.decode([int(n) for n in ids if n < self.vocab_size])

    def token_bytes(self, token: int) -> bytes:
        return self._backend.decode_single_token_bytes(token) if token < self.vocab_size else b""


def _kimi_pieces(text: str) -> Iterator[str]:
    """Kimi cuts long texts, and long runs of whitespace or of anything else, before it merges bytes."""
    long_run = rf"(?<!\s)\s{{{_KIMI_MAX_RUN + 1},}}|(?<!\S)\S{{{_KIMI_MAX_RUN + 1},}}"
    half = (_KIMI_MAX_RUN + 1) // 2
    for start in range(0, len(text), _KIMI_MAX_TEXT):
        part = text[start : start + _KIMI_MAX_TEXT]
        # That search is slow. A long run fills one of these windows, and nearly no text has such a window.
        windows = (part[at : at + half] for at in range(0, len(part) - half + 1, half))
        runs = re.finditer(long_run, part) if any(re.fullmatch(r"\s++|\S++", w) for w in windows) else ()
        cuts = [cut for run in runs for cut in range(run.start() + _KIMI_MAX_RUN, run.end(), _KIMI_MAX_RUN)]
        yield from (part[a:b] for a, b in pairwise([0, *cuts, len(part)]))


def load_tokenizer(spec: str | Path, *, eos: str | None = None) -> Tokenizer:
    """Open `bytes`, a Hub name, a tokenizer.json, a tiktoken.model, or a folder that holds such a file.

    `eos` names the special token that ends a document, in place of the tokenizer's own choice.
    """
    if spec == "bytes":
        return ByteTokenizer(eos)
    paths = _stored_files(Path(spec)) if Path(spec).exists() else _hub_files(str(spec))
    if _TIKTOKEN not in paths and _JSON not in paths:
        raise DataError(f"tokenizer {spec} has neither a {_JSON} nor a {_TIKTOKEN}; {_CHOICES}")
    try:
        files = flattened({name: _read(path) for name, path in paths.items()})
        eos = eos or _configured_eos(files)
        if _TIKTOKEN in files:
            return KimiTokenizer(files, eos)
        if files[_JSON] == ByteTokenizer()._files[_JSON]:
            return ByteTokenizer(eos, files=files)
        return JsonTokenizer(files, eos)
    except DataError as error:
        raise DataError(f"tokenizer {spec}: {error}") from error
    except Exception as error:  # tokenizers 0.x raises plain Exception
        raise DataError(f"tokenizer {spec} cannot be read ({error}); {_CHOICES}") from error


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes() if path.suffix == ".py" else path.read_text(encoding="utf-8-sig").encode()
    except UnicodeDecodeError:
        raise DataError(f"{path.name} cannot be read as text; it must be saved as UTF-8") from None


def _wanted(found: Mapping[str, Path]) -> Iterator[str]:
    """The names to look for, as the caller adds to `found`: the usual ones, then the code that they name.

    That code travels with the tokenizer for other programs. It is never run here.
    """
    names = list(_FILES)
    for name in names:
        yield name
        if name in found and (name == _CONFIG or name.endswith(".py")):
            pattern = rb'"(\w+)\.\w*Tokenizer\w*"' if name == _CONFIG else rb"(?:from|import) \.(\w+)"
            modules = (f"{module.decode()}.py" for module in re.findall(pattern, found[name].read_bytes()))
            names += [module for module in dict.fromkeys(modules) if module not in names]


def _stored_files(path: Path) -> dict[str, Path]:
    """A checkpoint and an exported adapter keep them in `tokenizer/`, and a run in its checkpoints."""
    newest = sorted(path.glob("checkpoints/step-*[0-9]/tokenizer"))[-1:]
    places = (_local_files(x) for x in (path, path / "tokenizer", *newest) if x.exists())
    found = next((found for found in places if _JSON in found or _TIKTOKEN in found), {})
    for lone in path / "chat_template.jinja", *named_templates(path).values():
        if found and lone.exists() and lone not in found.values():
            logger.warning("%s is not read without a vocabulary; save the whole tokenizer there", lone)
    return found


def _local_files(path: Path) -> dict[str, Path]:
    if path.is_dir():
        found: dict[str, Path] = {}
        for name in _wanted(found):
            if (path / name).is_file():
                found[name] = path / name
        return found | named_templates(path)
    kind = _JSON if path.suffix == ".json" else _TIKTOKEN
    beside = _local_files(path.parent) if path.name == kind else {}
    return {name: file for name, file in beside.items() if name not in (_JSON, _TIKTOKEN)} | {kind: path}


def _hub_files(name: str) -> dict[str, Path]:
    if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name) or name.endswith((".json", ".model", ".tokenizer")):
        raise DataError(f"tokenizer {name} does not exist; {_CHOICES}")
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    paths: dict[str, Path] = {}
    for file in _wanted(paths):
        try:
            paths[file] = Path(hf_hub_download(name, file))
        except Exception as error:  # the Hub client's HTTP errors share no base class across its versions
            unreached = isinstance(error, LocalEntryNotFoundError) and file == _JSON and not paths
            if unreached or not isinstance(error, EntryNotFoundError):
                reason = str(error).strip().partition("\n")[0]
                raise DataError(
                    f"tokenizer {name} is no local path, and the Hub did not give it ({reason}); {_CHOICES}"
                ) from error
    return paths


def holds_only_a_tokenizer(folder: Path) -> bool:
    return folder.is_dir() and set(folder.iterdir()) == set(_local_files(folder).values())
