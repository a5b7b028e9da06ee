"""A curriculum changes the sequence length, the mix or the batch during a run, under one schedule."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from megak3.data import DataConfig
from megak3.errors import ConfigError


@dataclass(frozen=True)
class Stage:
    """Once `after` steps are done, these fields of `data` change. The others stay as they were."""

    after: int
    seq_len: int | None = None
    train: tuple[str, ...] | None = None
    global_batch: int | None = None
    micro_batch: int | None = None
    new_epoch: bool = False
    """Each corpus of this stage starts a new epoch, and does not go on from its place."""
    whole_documents: bool | None = None
    long_weight: float | None = None
    long_from: int | None = None


class Period(NamedTuple):
    """The steps that one stage governs: from `after` + 1 until the next period."""

    after: int
    data: DataConfig
    order: int
    """Numbers the mixes. A period that changes only the batch goes on in the same one."""
    samples: int
    """How many samples of that mix earlier periods have used."""
    new_epoch: bool = False

    def first_sample(self, step: int) -> int:
        return self.samples + (step - 1 - self.after) * self.data.global_batch


def periods(data: DataConfig, stages: Sequence[Stage]) -> list[Period]:
    """`data` governs from step 1."""
    found = [Period(0, data, 0, 0)]
    for index, stage in enumerate(stages):
        last = found[-1]
        if stage.after <= last.after:
            raise ConfigError(f"curriculum[{index}].after={stage.after} must be more than {last.after}")
        changes = {name: x for name, x in vars(stage).items() if hasattr(data, name) and x is not None}
        try:
            data = replace(data, **changes)
        except ConfigError as error:
            raise ConfigError(f"curriculum[{index}]: {error}") from None
        if stage.whole_documents is False and data.upsampling:
            raise ConfigError(
                f"curriculum[{index}]: long_weight={data.long_weight} keeps documents whole, so "
                "whole_documents=False needs long_weight=1"
            )
        before, now = ((x.seq_len, x.train, x.packing) for x in (last.data, data))
        if before == now and not stage.new_epoch:
            found.append(Period(stage.after, data, last.order, last.first_sample(stage.after + 1)))
        else:
            found.append(Period(stage.after, data, last.order + 1, 0, stage.new_epoch))
    return found


def period_at(periods: Sequence[Period], step: int) -> Period:
    return next((period for period in reversed(periods) if period.after < step), periods[0])
