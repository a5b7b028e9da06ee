"""Where a run's micro-batches come from."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import pairwise, zip_longest
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from megak3.checkpoint.format import some
from megak3.data import DataConfig, FiniteSource, Loader, Mix, Source
from megak3.data.agreement import common_tokenizer, last_ids, warn
from megak3.data.config import PACKING
from megak3.data.evidence import warn_of_parted_questions
from megak3.data.mixing import (
    Places,
    open_corpora,
    ordered_rows,
    packing_summary,
    training_corpora,
    validation_corpora,
)
from megak3.data.order import draw
from megak3.data.source import ShuffledRows
from megak3.engine.curriculum import Period, Stage, period_at, periods
from megak3.engine.data_guard import Records, mix_changes, share, survey
from megak3.engine.source_losses import POOLED, SourceLosses, source_names
from megak3.errors import CheckpointError, ConfigError
from megak3.layers import Batch
from megak3.layers.config import require_positive
from megak3.model import Model
from megak3.parallel import Group

_VERSION = 2  # of TextFeed's state. In version 1, each new length or mix begins new epochs from a new seed


@dataclass(frozen=True)
class EvalConfig:
    every: int = 100
    """Steps between validations; the last step has one too. 0 turns validation off."""
    batches: int = 8
    """Global batches in each validation, spread over each validation corpus."""

    def __post_init__(self) -> None:
        require_positive(self, "eval.", may_be_zero=("every",))


class FeedSettings(Protocol):
    """What `TextFeed` reads of a `Recipe`."""

    @property
    def data(self) -> DataConfig: ...
    @property
    def curriculum(self) -> tuple[Stage, ...]: ...
    @property
    def eval(self) -> EvalConfig: ...
    @property
    def seed(self) -> int: ...
    @property
    def last_step(self) -> int: ...


class Feed(Protocol):
    """All ranks of a data-parallel replica must get the same micro-batches, and all replicas as many.

    A feed may also have `metrics`, `valid_sets`, `stop`, `chat` and `check_resume`, as `TextFeed` does.
    `attach(directory)` shows it the run directory, and a step after which it is `idle` changes no weight.
    `borrow(spare)` gives it the trainer's `SpareMemory`, to close when it is closed itself.
    """

    tokenizer_dir: Path | None
    identity: dict[str, Any]
    """JSON settings, by field name, that may not change when a run resumes."""

    def train(self, step: int) -> list[Batch]:
        """This replica's micro-batches for `step`, counted from 1, on the host."""

    def valid(self) -> Iterator[list[Batch]]:
        """The same for each validation batch."""

    def state(self) -> Any:
        """JSON to keep in checkpoints, for whatever the step number does not determine."""

    def restore(self, state: Any) -> None: ...

    def close(self) -> None: ...


class TextFeed:
    """Token files, with any images, in an order that only the seed, the curriculum and the step determine.

    All ranks make it together, and call `restore` and the first `train` together.
    """

    def __init__(self, recipe: FeedSettings, model: Model, *, pairs: bool = False) -> None:
        self._mesh, self._data, self._seed = model.mesh, recipe.data, recipe.seed
        self._step, self._last_step, self._valid_batches = 0, recipe.last_step, recipe.eval.batches
        planned = periods(recipe.data, recipe.curriculum)
        self._periods = [period for period in planned if period.after < recipe.last_step]
        if any(p.data.long_from for p in planned) and not any(p.data.upsampling for p in planned):
            warn("data.long_from has no effect without a data.long_weight above 1")
        self._prefixes = {p.order: [x for _, x, _ in training_corpora(p.data)] for p in self._periods}
        self._trained = list(dict.fromkeys(x for prefixes in self._prefixes.values() for x in prefixes))
        held_out = [(x, _rows_of(p.data)) for p in self._periods for x in validation_corpora(p.data).values()]
        self._vocab_size = vocab_size = model.config.vocab_size
        prefixes = [*self._trained, *(x for x, _ in held_out)]
        self._corpora = corpora = open_corpora(prefixes, vocab_size, model.config.vision, pairs=pairs)
        self.tokenizer_dir = common_tokenizer(  # the first is kept, and a chat corpus's has its template
            [corpus.tokenizer_dir for corpus in sorted(corpora.values(), key=lambda x: not x.is_chat)],
            any_tokenizer=recipe.data.any_tokenizer,
            share=partial(share, model.mesh),
        )
        self._valid = {
            (x, (n, whole)): ordered_rows(corpora[x], n, vocab_size, whole)
            for x, (n, whole) in dict.fromkeys(held_out)
        }
        self._version, self._longest = _VERSION, max(period.data.seq_len for period in planned)
        self._mixes = self._open_mixes()
        warn_of_parted_questions(
            [*(rows for mix in self._mixes for rows in mix.sources), *self._valid.values()],
            "use --data.whole-documents, and a --data.seq-len",
        )
        self._loaders: dict[Period, Loader] = {}
        self._names: list[str] = []
        self._losses: SourceLosses | None = None
        self._records: Records | None = None
        self.identity = {
            "data.seq_len": recipe.data.seq_len,
            "data.global_batch": recipe.data.global_batch,
            "data.train": self._mixes[0].fingerprint,
        }

    @property
    def stop(self) -> list[int]:
        """The ids that end its documents and its conversations' turns, so that exports can stop there."""
        corpora = [self._corpora[prefix] for prefix in self._trained]
        return last_ids((x.tokenizer_dir, x.is_chat) for x in corpora if x.tokenizer_dir)

    @property
    def chat(self) -> bool:
        """Whether it trains on any conversations."""
        return any(self._corpora[prefix].is_chat for prefix in self._trained)

    def train(self, step: int) -> list[Batch]:
        if self._records is None:
            self._survey({}, {})
        self._step, period = step, period_at(self._periods, step)
        mix, first = self._mixes[period.order], period.first_sample(step)
        if period not in self._loaders:  # only now: an earlier period's batch may not suit this layout
            self.close()
            self._loaders = {period: replica_loader(mix, period.data, self._mesh.dp)}
            if self._mesh.rank == 0 and (line := self.packing_lines().get(period.order)):
                logging.getLogger("megak3").info("%s", line)
            self._names = source_names(period.data, mix.order.parts)
            if pooled := self._names.count(POOLED):
                warn(
                    f"the {pooled:,} lightest corpora are logged together as source_loss/{POOLED}; "
                    "to group them yourself, write NAME=PREFIX in data.train"
                )
        loader, self._losses = self._loaders[period], None
        batches = loader.micro_batches(first)
        if len(self._names) == 1:
            return batches
        self._losses = SourceLosses(self._names, self._mesh)
        sources = [[mix.order[sample][0] for sample in samples] for samples in loader.samples(first)]
        return list(map(self._losses.watch, batches, sources))

    def packing_lines(self) -> dict[int, str]:
        """By order, for the mixes that keep documents whole."""
        return {
            x.order: f"From step {x.after + 1}, {packing_summary(self._mixes[x.order], x.data)}"
            for x in reversed(self._periods)
            if x.data.packing
        }

    def metrics(self) -> dict[str, Tensor]:
        """Of the step that has just gone through the model. They are the same on every rank."""
        return self._losses.means() if self._losses else {}

    def valid(self) -> Iterator[list[Batch]]:
        return self._validation().get("", iter(()))

    def valid_sets(self) -> dict[str, Iterator[list[Batch]]]:
        """As `valid`, for each named set."""
        return {name: batches for name, batches in self._validation().items() if name}

    def state(self) -> dict[str, Any]:
        data = period_at(self._periods, self._step).data
        held_out = ({"": data.valid} if data.valid else {}) | data.named_valid
        return {
            "version": self._version,
            "step": self._step,
            "stages": self._stages_begun(self._step),
            "longest": self._longest,
            "corpora": list(self._prefixes.values()),
            "files": self._records or {},
            "valid": {  # for `megak3 eval`
                "seq_len": data.seq_len,
                "sets": {name: os.path.abspath(prefix) for name, prefix in held_out.items()},
            }
            | ({"whole_documents": True} if data.packing else {}),
        }

    def check_resume(self, identity: Mapping[str, Any], state: Mapping[str, Any] | None) -> None:
        """Name the corpora that differ from a checkpoint's, before any weight is read."""
        if "data.train" not in identity:  # another feed's
            return
        state = state or {}
        if state.get("version", 1) > _VERSION:
            raise CheckpointError("the checkpoint's place in the data is from a later megak3; upgrade megak3")
        changes = [self._mix_changes(identity["data.train"], 0, state)]
        changes = [f"data.train {change}" for change in changes if change]
        if (length := identity["data.seq_len"]) != self._data.seq_len:
            changes.append(f"data.seq_len was {length} and is now {self._data.seq_len}")
        for name, default in PACKING.items():
            was, now = (x.get(name, default) for x in (identity["data.train"], self._data.packing))
            if was != now:
                changes.append(f"data.{name} was {was} and is now {now}")
        if changes:
            raise ConfigError(
                f"cannot resume: {'; '.join(changes)}. Change that back. A Stage can change it from a later "
                "step on, and --init-from with another --out starts a new run from these weights"
            )

    def restore(self, state: dict[str, Any] | None) -> None:
        """Stages that have not begun may still be changed, added or removed."""
        if not state or state["step"] >= self._last_step:
            return
        self._refuse_other_stages(state)
        version, longest = state.get("version", 1), state.get("longest", 0)
        # With one mix, and no length beyond its own, every version gives the same order.
        plain = len(self._mixes) == 1 and max(longest, self._longest) <= self._data.seq_len
        stale = not plain and (version, longest) != (self._version, self._longest)
        self._step, self._version, self._longest = state["step"], version, longest
        if stale:
            self.close()
            self._loaders, self._mixes = {}, self._open_mixes()
        if "files" not in state:
            warn("the checkpoint has no digests of its token files; only their sizes and ends are compared")
        files, begun = state.get("files", {}), period_at(self._periods, state["step"]).order + 1
        used = {
            prefix: files[old]
            for order, olds in enumerate(state.get("corpora", [])[:begun])
            for old, prefix in zip(olds, self._prefixes[order], strict=True)
            if old in files
        }
        self._survey(used, files)

    def close(self) -> None:
        for loader in self._loaders.values():
            loader.close()

    def _open_mixes(self) -> list[Mix]:
        """By order. The seed, the stages and `_longest` decide where each corpus goes on."""
        opened = partial(Places, self._corpora, vocab_size=self._vocab_size)
        places = opened(seed=self._seed, longest=self._longest)
        mixes = [places.mix(self._data)]
        for before, period in pairwise(self._periods):
            if period.order == before.order:
                continue
            if self._version == 1:
                places = opened(seed=draw(self._seed, period.order))
            else:
                places.advance(before.first_sample(period.after + 1))
            mixes.append(places.mix(period.data, new_epoch=period.new_epoch))
            if short := [x for x in mixes[-1].sources if isinstance(x, ShuffledRows) and x.stitched_from]:
                warn(
                    f"after step {period.after}, rows of {some(x.corpus.prefix for x in short)} are stitched "
                    f"from pieces of {short[0].stitched_from} tokens until the epoch ends, since the run "
                    "began with no stage so long. For whole rows, give that Stage new_epoch=True"
                )
        return mixes

    def _survey(self, used: Records, unused: Records) -> None:
        corpora = {prefix: self._corpora[prefix] for prefix in self._trained}
        self._records = survey(self._mesh, corpora, used, unused, self._data.allow_changed)

    def _validation(self) -> dict[str, Iterator[list[Batch]]]:
        data, dp = period_at(self._periods, self._step).data, self._mesh.dp
        return {
            name: validation_batches(self._valid[prefix, _rows_of(data)], data, dp, self._valid_batches)
            for name, prefix in validation_corpora(data).items()
        }

    def _stages_begun(self, step: int) -> list[dict[str, Any]]:
        return [
            {"after": period.after, "global_batch": period.data.global_batch}
            | ({"new_epoch": True} if period.new_epoch else {})
            | self._mixes[period.order].fingerprint
            for period in self._periods
            if 0 < period.after < step
        ]

    def _refuse_other_stages(self, state: Mapping[str, Any]) -> None:
        for index, (saved, now) in enumerate(zip_longest(state["stages"], self._stages_begun(state["step"]))):
            if saved == now:
                continue
            change = f"was {_outline(saved)} and is now {_outline(now)}"
            if _outline(saved) == _outline(now):
                change = self._mix_changes(saved, self._periods[index + 1].order, state)
            raise ConfigError(
                f"cannot resume after step {state['step']}: curriculum[{index}] {change}. "
                "Change that back; only later stages may change"
            )

    def _mix_changes(self, saved: Mapping[str, Any], order: int, state: Mapping[str, Any]) -> str:
        names: list[str] = next(iter(state.get("corpora", [])[order:]), [])
        known = names if len(names) == len(saved["sources"]) else None
        return "; ".join(mix_changes(saved, self._mixes[order].fingerprint, known, self._prefixes[order]))


def _rows_of(data: DataConfig) -> tuple[int, bool]:
    """What decides a validation corpus's rows. It is never upsampled."""
    return data.seq_len, bool(data.packing)


def _outline(stage: Mapping[str, Any] | None) -> str:
    if not stage:
        return "unused"
    fields = {name: x for name, x in stage.items() if name not in ("sources", "weights")}
    return str(fields | {"seq_len": stage["sources"][0]["seq_len"]})


def replica_loader(source: Source, data: DataConfig, dp: Group) -> Loader:
    return Loader(
        source,
        global_batch=data.global_batch,
        micro_batch=data.micro_batch,
        dp_index=dp.index,
        dp_size=dp.size,
    )


def validation_batches(
    source: FiniteSource, data: DataConfig, dp: Group, limit: int | None
) -> Iterator[list[Batch]]:
    """The whole of `source`, or `limit` global batches spread evenly over it."""
    starts = range(0, source.rows, data.global_batch)
    count = min(limit or len(starts), len(starts))
    with closing(replica_loader(source, data, dp)) as loader:
        for index in range(count):
            yield loader.micro_batches(starts[index * len(starts) // count])
