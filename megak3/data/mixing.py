"""Opens a run's corpora, and mixes them, stage after stage."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from megak3.data.agreement import common_tokenizer, warn
from megak3.data.builtin import builtin_corpus
from megak3.data.chat_rows import ChatRows
from megak3.data.config import NAME, DataConfig
from megak3.data.corpus import Corpus
from megak3.data.files import status
from megak3.data.order import draw
from megak3.data.packed_rows import PackedRows
from megak3.data.pictures import PATCH
from megak3.data.source import Mix, OrderedRows, ShuffledRows, Source
from megak3.errors import DataError

if TYPE_CHECKING:
    from megak3.layers.config import VisionConfig

_CHECKED_AT_OPEN = 1 << 22  # tokens of all corpora; a wrong tokenizer shows at once, the rest when read
_AT_ONCE = 1 << 14
_warned_of: WeakSet[Corpus] = WeakSet()  # a run mixes its corpora anew for each stage


def training_corpora(config: DataConfig) -> list[tuple[str | None, str, float | None]]:
    """Each one's given name, prefix and weight. An existing prefix may have an = of its own."""
    found = []
    for entry, weight in config.mix or [(str(builtin_corpus("train")), None)]:
        named = re.fullmatch(f"({NAME})=(.+)", entry)
        if named and not any(status(Path(path)) for path in (f"{entry}.idx", f"{entry[:-4]}.idx")):
            found.append((named[1], named[2], weight))
        else:
            found.append((None, entry, weight))
    return found


def validation_corpora(config: DataConfig) -> dict[str, str]:
    """Prefixes by name. `valid` has the empty one."""
    main = config.valid or (None if config.train else str(builtin_corpus("valid")))
    return ({"": main} if main else {}) | config.named_valid


def warn_of_validating_on_training(config: DataConfig, corpora: Mapping[str, Corpus]) -> None:
    """Goes by content, which sees through spellings, links and copies. `corpora` are the opened ones."""
    given = {"--data.valid ": config.valid} | {
        f"--data.valid-sets {x}=": y for x, y in config.named_valid.items()
    }
    for flag, prefix in given.items():
        if not prefix or prefix not in corpora or (held := corpora[prefix]) in _warned_of:
            continue
        if same := [x for _, x, _ in training_corpora(config) if corpora[x].fingerprint == held.fingerprint]:
            _warned_of.add(held)
            warn(
                f"{flag}{prefix} is the same corpus as {same[0]}, which is trained on, so its loss cannot "
                "show overfitting. Hold documents out with `megak3 prepare --valid-fraction 0.01 --out "
                "PREFIX`, and validate on PREFIX.valid"
            )


def open_corpora(
    prefixes: Iterable[str], vocab_size: int, vision: VisionConfig | None, *, pairs: bool = False
) -> dict[str, Corpus]:
    corpora = {prefix: Corpus(prefix) for prefix in dict.fromkeys(prefixes)}
    for corpus in corpora.values():
        if corpus.has_pairs and not pairs:
            raise DataError(
                f"{corpus.prefix} holds preference pairs, whose rejected replies must not be learned; "
                "only a DPO recipe takes them, such as recipes/stages.py:dpo"
            )
        if pairs and not corpus.has_pairs:
            raise DataError(
                f"DPO needs preference pairs, and {corpus.prefix} has none; see `prepare --pairs`"
            )
        _check(corpus, -(-_CHECKED_AT_OPEN // len(corpora)), vocab_size, vision)
    return corpora


def _check(corpus: Corpus, tokens: int, vocab_size: int, vision: VisionConfig | None) -> None:
    for start in range(0, min(tokens, len(corpus)), _AT_ONCE):
        head = corpus.read(start, min(start + _AT_ONCE, tokens), vocab_size)
        if corpus.images is None and vision and vision.placeholder_id in head:
            raise DataError(
                f"{corpus.prefix}.bin holds image placeholders, but {corpus.prefix}.images is missing"
            )
    if corpus.tokenizer_dir:  # then its last token is the end-of-text id, which may be the only bad one
        corpus.read(len(corpus) - 1, len(corpus), vocab_size)
    if corpus.images is None:
        return
    if vision is None:
        raise DataError(
            f"{corpus.prefix} holds images, but the model has no vision tower; set model.vision, in a run "
            "without LoRA, which cannot add one"
        )
    placeholder = int(corpus.read(at := corpus.images.first_placeholder, at + 1, vocab_size)[0])
    for field, needed in {"placeholder_id": placeholder, "patch_size": PATCH}.items():
        if (found := getattr(vision, field)) != needed:
            raise DataError(f"the images of {corpus.prefix} need model.vision.{field}={needed}, not {found}")


class Places:
    """Where each corpus has got to. It is known by its content, so files may move, and mixes be reordered."""

    def __init__(
        self, corpora: Mapping[str, Corpus], *, seed: int, vocab_size: int, longest: int = 0
    ) -> None:
        self._corpora, self._seed, self._vocab_size, self._longest = corpora, seed, vocab_size, longest
        self._rows: dict[Any, ShuffledRows | PackedRows] = {}
        self._seeds: dict[Any, int] = {}
        self._used: Counter[Any] = Counter()  # of those rows
        self._keys: Sequence[Any] = ()

    def mix(self, config: DataConfig, *, new_epoch: bool = False) -> Mix:
        warn_of_validating_on_training(config, self._corpora)
        entries = [(self._corpora[prefix], weight) for _, prefix, weight in training_corpora(config)]
        listed: Counter[Any] = Counter()
        self._keys = keys = []
        for corpus, _ in entries:
            listed[content := tuple(corpus.fingerprint.values())] += 1
            keys.append(key := (content, listed[content]))
            self._seeds.setdefault(key, draw(self._seed, len(self._seeds)))
            self._rows[key] = self._next(key, corpus, config, new_epoch)
        sources = [self._rows[key] for key in keys]
        sizes = [x.rows if config.packing and isinstance(x, PackedRows) else len(x.corpus) for x in sources]
        self._mix = Mix(sources, [weight or size for (_, weight), size in zip(entries, sizes, strict=True)])
        self._mix.fingerprint |= config.packing
        return self._mix

    def advance(self, samples: int) -> None:
        """The last mix has given this many samples, and gives no more."""
        self._used.update(dict(zip(self._keys, self._mix.order.counts(samples), strict=True)))

    def _next(
        self, key: Any, corpus: Corpus, config: DataConfig, new_epoch: bool
    ) -> ShuffledRows | PackedRows:
        before, used, packed = self._rows.get(key), self._used.pop(key, 0), corpus.is_chat or config.packing
        if before and isinstance(before, PackedRows) == bool(packed):
            return before.after(corpus, used, config.seq_len, new_epoch, **config.upsampling)
        epoch, unshown = before.place(used) if before else (0, None)
        common = {"seq_len": config.seq_len, "vocab_size": self._vocab_size, "seed": self._seeds[key]}
        if packed:
            rows = (ChatRows if corpus.is_chat else PackedRows)(corpus, **common, **config.upsampling)
            rows.go_on(epoch, None if new_epoch else unshown)
            return rows
        if unshown and not new_epoch:
            warn(f"{corpus.prefix} starts a new epoch at the stage that no longer keeps documents whole")
        return ShuffledRows(corpus, **common, longest=self._longest, epoch=epoch)


def packing_summary(mix: Mix, config: DataConfig) -> str:
    """What `config.packing` does to a mix of `Places`, in a line."""
    sources = [x for x in mix.sources if isinstance(x, PackedRows)]
    facts, texts = [x.facts for x in sources], [x.facts for x in sources if not x.corpus.is_chat]
    shares = [part / sum(mix.order.parts) / x.rows for part, x in zip(mix.order.parts, facts, strict=True)]
    filled = sum(share * x.packed_tokens for share, x in zip(shares, facts, strict=True))
    line = (
        f"{sum(x.too_long for x in texts):,} of {sum(x.documents for x in facts):,} documents are longer "
        f"than a row of {config.seq_len:,} and are cut, and {abs(1 - filled / config.seq_len):.1%} "
        "of the rows is padding"
    )
    if not config.upsampling:
        return line
    long = sum(share * x.packed_long_tokens for share, x in zip(shares, facts, strict=True))
    line += (
        f"; documents of at least {config.long_from:,} tokens hold "
        f"{sum(x.long_tokens for x in facts) / sum(len(x.corpus) for x in sources):.1%} of the corpora's "
        f"tokens, and {long / filled:.1%} of those trained on"
    )
    mixed = any(0 < x.packed_long_tokens < x.packed_tokens for x in facts)
    if not mixed and (long in (0, filled) or any(weight for _, weight in config.mix)):
        line += (
            ". data.long_weight has no effect, since no corpus gives both long and short documents; "
            "change data.long_from, or the weights in data.train"
        )
    return line


def ordered_rows(
    corpus: Corpus, seq_len: int, vocab_size: int, whole_documents: bool = False
) -> OrderedRows | PackedRows:
    kind = ChatRows if corpus.is_chat else PackedRows if whole_documents else OrderedRows
    return kind(corpus, seq_len=seq_len, vocab_size=vocab_size)


def open_train(
    config: DataConfig, *, seed: int, vocab_size: int, vision: VisionConfig | None = None
) -> Source:
    corpora = open_corpora((prefix for _, prefix, _ in training_corpora(config)), vocab_size, vision)
    corpora |= {x: Corpus(x) for x in (config.valid, *config.named_valid.values()) if x and x not in corpora}
    folders = [corpus.tokenizer_dir for corpus in corpora.values()]
    common_tokenizer(folders, any_tokenizer=config.any_tokenizer)
    return Places(corpora, seed=seed, vocab_size=vocab_size).mix(config)


def open_valid(
    config: DataConfig, *, vocab_size: int, vision: VisionConfig | None = None
) -> OrderedRows | PackedRows | None:
    if not (prefix := validation_corpora(config).get("")):
        return None
    corpus = open_corpora([prefix], vocab_size, vision)[prefix]
    return ordered_rows(corpus, config.seq_len, vocab_size, bool(config.packing))
