"""Whether corpora and models mean the same by their token ids."""

import json
import logging
import os
import stat
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from megak3.data.files import retried, status
from megak3.data.template_files import TOOL_USE, chat_templates
from megak3.data.tokenizer import Tokenizer, load_tokenizer
from megak3.errors import DataError

Share = Callable[[Sequence[Callable[[], int]]], list[int]]
"""Gives the results of some jobs, each a number in [0, 2**63). In a run, each is done by one rank."""

_FILES = ("tiktoken.model", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja", TOOL_USE)
_PROBE = "The Quick fox's 12345 jumps,\n\n    over(x_1) == 3.5;\tnaïve Ünïcode, 你好世界 привет 🙂 \n"


def alone(jobs: Sequence[Callable[[], int]]) -> list[int]:
    return [job() for job in jobs]


def warn(message: str) -> None:
    """Once in a job."""
    if os.environ.get("RANK", "0") == "0":
        logging.getLogger("megak3").warning("%s", message)


def saved_tokenizer(prefix: str) -> Path | None:
    found = status(folder := Path(f"{prefix}.tokenizer"))
    return folder if found and stat.S_ISDIR(found.st_mode) else None


def common_tokenizer(
    folders: Sequence[Path | None], *, any_tokenizer: bool = False, share: Share = alone
) -> Path | None:
    """The first of these saved tokenizers, which must all give text the same ids."""
    known = list(dict.fromkeys(folder for folder in folders if folder))
    if len(known) > 1:
        kinds: dict[int, Path] = {}
        for folder, kind in zip(known, share([partial(_checksum, x) for x in known]), strict=True):
            kinds.setdefault(kind, folder)
        advice = f"prepare all of a run's corpora with one, such as --tokenizer {known[0]}"
        for other in list(kinds.values())[1:]:
            _compare(known[0], other, advice, "--data.any-tokenizer", any_tokenizer)
    return known[0] if known else None


def require_tokenizer(model: Path | None, corpus: Path | None, flag: str, any_tokenizer: bool) -> None:
    """Refuse a corpus whose ids mean something else to the model. `flag` is how the user overrules that."""
    if model and corpus and _checksum(model) != _checksum(corpus):
        advice = f"prepare the text with the model's: `megak3 prepare FILES --tokenizer {model}`"
        _compare(model, corpus, advice, flag, any_tokenizer)


def same_tokenizer(first: Path, second: Path) -> bool:
    """True too if one cannot be read, which `require_tokenizer` has said."""
    try:
        same_files = _contents(first)[:2] == _contents(second)[:2]
        return same_files or not difference_of(load_tokenizer(first), load_tokenizer(second))
    except DataError:
        return True


def last_ids(corpora: Iterable[tuple[Path, bool]]) -> list[int]:
    """What ends a document or a turn, given each corpus's tokenizer and whether it holds conversations."""
    from megak3.data.chat_format import chat_format, writes_xtml

    found, formats = [], dict[bool, Path]()
    for (_, is_chat), folder in {(_checksum(x), is_chat): x for x, is_chat in corpora}.items():
        with suppress(DataError):  # another program's tokenizer
            tokenizer = load_tokenizer(folder)
            found.append(chat_format(tokenizer).stop if is_chat else tokenizer.eos_id)
            formats |= {writes_xtml(tokenizer): folder} if is_chat else {}
    if len(formats) > 1:
        warn(f"{formats[True]} writes conversations in XTML, but {formats[False]} by its own chat template")
    return found


def _compare(first: Path, second: Path, advice: str, flag: str, allowed: bool) -> None:
    ours, theirs = _contents(first), _contents(second)
    difference, our_config, their_config = None, ours[2], theirs[2]
    if ours[:2] != theirs[:2]:
        try:
            difference = difference_of(load_tokenizer(first), load_tokenizer(second))
        except DataError as error:
            warn(f"cannot tell whether {first} and {second} are the same tokenizer: {error}")
    if difference:
        refuse_unless(allowed, f"{first} and {second}", difference, advice, flag)
    elif len(ends := {_eos(our_config), _eos(their_config)}) > 1 and None not in ends:
        warn(
            f"documents end with {_eos(our_config)} for {first}, but with {_eos(their_config)} for {second}; "
            "`megak3 prepare --eos TOKEN` chooses the end-of-text token"
        )
    if not difference and len({_templates(ours), _templates(theirs)} - {None}) > 1:
        warn(
            f"{first} and {second} have different chat templates; an export carries its chat corpus's, "
            "or after plain text its source's"
        )


def refuse_unless(allowed: bool, both: str, difference: str, advice: str, flag: str) -> None:
    """Two tokenizers that differ. With `flag`, it is only a warning."""
    problem = f"{both} are different tokenizers: {difference}"
    if not allowed:
        raise DataError(f"{problem}; {advice}. To use them together all the same, pass {flag}")
    warn(problem)


def difference_of(first: Tokenizer, second: Tokenizer) -> str | None:
    """Judged by what they do, so that the files' form is free. Either may name more special tokens."""
    small, large = sorted((first, second), key=lambda tokenizer: tokenizer.vocab_size)
    if set(range(small.vocab_size, large.vocab_size)) - large.special_ids:
        return f"they have {first.vocab_size:,} and {second.vocab_size:,} ids"
    words, specials = [], first.special_ids | second.special_ids
    for number in range(small.vocab_size):
        texts = first.decode([number]), second.decode([number])
        unnamed = number in specials and any(not x or x.startswith("<|reserved_token_") for x in texts)
        if texts[0] != texts[1] and not unnamed:
            return f"id {number:,} is {texts[0]!r} in one and {texts[1]!r} in the other"
        if number not in specials and texts[0].strip().isalpha():
            words.append(texts[0])
    for text in (_PROBE, *words[:: len(words) // 512 + 1]):
        if _ids(first, text) != _ids(second, text):
            return f"they encode {text[:40]!r} differently"
    return None


def _ids(tokenizer: Tokenizer, text: str) -> list[int] | None:
    try:
        return tokenizer.encode(text)
    except Exception:  # a closed vocabulary refuses unknown words, and tokenizers raises plain Exception
        return None


def _contents(folder: Path) -> list[bytes]:
    paths = [folder / name for name in _FILES]
    return [retried(path, path.read_bytes) if status(path) else b"" for path in paths]


def _checksum(folder: Path) -> int:
    return zlib.crc32(b"\0".join(_contents(folder)))


def _templates(contents: Sequence[bytes]) -> tuple[str, str | None] | None:
    """The two that conversations can take."""
    try:
        found = chat_templates(dict(zip(_FILES, contents, strict=True)))
        return (found["default"], found.get("tool_use")) if "default" in found else None
    except DataError:
        return None


def _eos(config: bytes) -> str | None:
    try:
        token = json.loads(config)["eos_token"]
        return str(token["content"] if isinstance(token, dict) else token) if token else None
    except (ValueError, LookupError, TypeError):
        return None
