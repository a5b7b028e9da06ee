"""Where a run's micro-batches come from."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from megak3.data import DataConfig, FiniteSource, Loader, Source, open_train, open_valid
from megak3.layers import Batch
from megak3.model import Model
from megak3.parallel import Group

if TYPE_CHECKING:
    from megak3.engine.recipe import Recipe


class Feed(Protocol):
    """All ranks of a data-parallel replica must get the same micro-batches, and all replicas as many."""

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
    """Token files, in an order that only the seed and the step determine."""

    def __init__(self, recipe: "Recipe", model: Model) -> None:
        data, vocab_size = recipe.data, model.config.vocab_size
        source = open_train(data, seed=recipe.seed, vocab_size=vocab_size)
        self._valid = open_valid(data, vocab_size=vocab_size)
        self._data, self._dp, self._valid_batches = data, model.mesh.dp, recipe.eval.batches
        self._loader = replica_loader(source, data, self._dp)
        self.tokenizer_dir = source.tokenizer_dir
        self.identity = {
            "data.seq_len": data.seq_len,
            "data.global_batch": data.global_batch,
            "data.train": source.fingerprint,
        }

    def train(self, step: int) -> list[Batch]:
        return self._loader.micro_batches((step - 1) * self._data.global_batch)

    def valid(self) -> Iterator[list[Batch]]:
        if self._valid:
            yield from validation_batches(self._valid, self._data, self._dp, self._valid_batches)

    def state(self) -> None:
        return None

    def restore(self, state: None) -> None:
        pass

    def close(self) -> None:
        self._loader.close()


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
