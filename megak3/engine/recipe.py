"""Everything that defines a run. Its settings are also command-line flags."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, get_args

import torch

from megak3.data import DataConfig
from megak3.engine.curriculum import Stage, period_at, periods
from megak3.engine.feed import EvalConfig, Feed, TextFeed
from megak3.engine.metrics import LogConfig
from megak3.engine.objective import NextToken, Objective
from megak3.engine.recovery import RecoveryConfig
from megak3.engine.store import MemoryConfig
from megak3.errors import ConfigError
from megak3.kernels.fp8 import Fp8Scaling
from megak3.layers.config import require_positive
from megak3.model import Architecture, K3Config, Model, k3_block
from megak3.model.freezing import freeze_by_name
from megak3.model.indexers import IndexerMode, set_indexer_mode
from megak3.model.k3 import BlockBuilder
from megak3.model.lora import LoraConfig, add_adapters
from megak3.model.parameters import check_owners
from megak3.optim import OptimizerConfig
from megak3.parallel import Layout, Mesh

DType = Literal["bfloat16", "float32", "float64"]
CODE_FIELDS = ("curriculum", "block", "feed", "objective", "adapt", "tokenizer_dir", "base_dir")  # no flags


@dataclass(frozen=True)
class CheckpointConfig:
    every: int = 500
    """Steps between checkpoints; 0 leaves it to `minutes`. The last step is always saved."""
    keep: int = 3
    minutes: float = 30.0
    """Also save before more than this much work is unsaved; inf turns that off."""

    def __post_init__(self) -> None:
        require_positive(self, "checkpoint.", may_be_zero=("every",))
        if not self.minutes > 0:
            raise ConfigError(f"checkpoint.minutes={self.minutes} must be positive; inf turns it off")


@dataclass(frozen=True)
class Recipe:
    model: K3Config
    data: DataConfig = field(default_factory=DataConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    layout: Layout = field(default_factory=Layout)
    memory: MemoryConfig = field(default_factory=MemoryConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    log: LogConfig = field(default_factory=LogConfig)
    recovery: RecoveryConfig = field(default_factory=RecoveryConfig, kw_only=True)
    steps: int = 1000
    stop_at: int | None = None
    """Save and stop after this step, leaving the schedule as it is."""
    seed: int = 0
    dtype: DType = "bfloat16"
    """Of weights and activations. Masters and gradients are at least float32."""
    fp8: bool = False
    """Run the large dense and expert matmuls in scaled FP8."""
    fp8_scaling: Fp8Scaling = field(default="tensor", kw_only=True)
    """With fp8: a scale for each token and each weight, or for blocks of 1 × 128 and 128 × 128."""
    qat: bool = False
    """Train the routed experts with MXFP4 weights and MXFP8 inputs, for `export --mxfp4`."""
    cuda_graphs: bool = field(default=False, kw_only=True)
    """Replay micro-batches from CUDA graphs, for models so small that Python sets the pace. Only with dp."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    init_from: Path | None = None
    """A checkpoint, run or Hugging Face directory to take the weights and the model's config from."""
    mtp_weight: float = 0.1
    """The weight of the MTP layer's loss, if the model has that layer."""
    indexer: IndexerMode | None = field(default=None, kw_only=True)
    """What a sparse model's indexers do. warm-up trains them alone, and keeps attention dense.
    None is train, or frozen under LoRA, and also suits a dense model."""
    indexer_weight: float = field(default=1.0, kw_only=True)
    """The weight of the indexers' loss."""
    max_skipped: int = 5
    """Stop when this many steps in a row have had a gradient that is not finite."""
    freeze: tuple[str, ...] = field(default=(), kw_only=True)
    """Patterns for the released names of tensors that stay as they are, such as '*.experts.*'."""
    lora: LoraConfig = field(default_factory=LoraConfig, kw_only=True)

    # From here on, the fields are CODE_FIELDS.
    curriculum: tuple[Stage, ...] = ()
    block: BlockBuilder = k3_block
    feed: Callable[["Recipe", Model], Feed] = TextFeed
    objective: Objective = field(default_factory=NextToken)
    adapt: Callable[[Model], None] | None = None
    """Gets the model while it is on the meta device, to freeze parts of it or to refuse its layout."""
    tokenizer_dir: Path | None = field(default=None, kw_only=True)
    """The tokenizer that came with the weights. `train` fills it in, from the source or the run."""
    base_dir: Path | None = field(default=None, kw_only=True)
    """Where a LoRA run reads its base. `train` fills this in too."""

    def __post_init__(self) -> None:
        require_positive(self, "", may_be_zero=("seed",))
        if self.fp8 and self.dtype != "bfloat16":
            raise ConfigError(f"fp8 needs dtype=bfloat16, not {self.dtype}")
        if self.optimizer.lr > torch.finfo(torch.float32).max and self.dtype != "float64":
            raise ConfigError(f"optimizer.lr={self.optimizer.lr} is too large for float32")
        if self.fp8_scaling not in get_args(Fp8Scaling):
            raise ConfigError(f"fp8_scaling={self.fp8_scaling!r} must be tensor or block")
        if self.fp8_scaling == "block" and not self.fp8:
            raise ConfigError("fp8_scaling=block does nothing without fp8; add --fp8")
        if self.fp8 and self.qat:
            raise ConfigError("fp8 would round the experts' MXFP4 weights again; choose fp8 or qat")
        if self.fp8 and self.lora.rank:
            raise ConfigError("fp8 would round the adapters' small updates away; choose fp8 or lora")
        if isinstance(self.freeze, str):
            raise ConfigError(f"freeze must be a tuple of patterns: write ({self.freeze!r},)")
        periods(self.data, self.curriculum)
        if not 0 <= self.mtp_weight < float("inf"):
            raise ConfigError(f"mtp_weight={self.mtp_weight} must be finite and not negative")
        if self.indexer not in (None, *get_args(IndexerMode)):
            raise ConfigError(f"indexer={self.indexer!r} must be train, frozen or warm-up")
        if not 0 < self.indexer_weight < float("inf"):
            raise ConfigError(
                f"indexer_weight={self.indexer_weight} must be positive and finite; or use --indexer frozen"
            )
        if self.indexer == "warm-up" and self.lora.rank:
            raise ConfigError(
                "indexer=warm-up trains only the indexers, which LoRA freezes; choose one of them"
            )
        if self.indexer == "train" and self.lora.rank:
            raise ConfigError("indexer=train trains the indexers, which LoRA freezes; add --indexer frozen")
        if isinstance(self.objective, NextToken):
            objective = copy.copy(self.objective)  # not `replace`: a subclass may have its own constructor
            vars(objective)["mtp_weight"] = self.mtp_weight if self.model.mtp else None
            object.__setattr__(self, "objective", objective)

    @property
    def last_step(self) -> int:
        return min(self.steps, self.stop_at or self.steps)

    @property
    def longest_row(self) -> int:
        return max(period.data.seq_len for period in periods(self.data, self.curriculum))

    def validates(self, step: int) -> bool:
        return bool(self.eval.every) and (step % self.eval.every == 0 or step == self.steps)

    def in_batches(self) -> "Recipe":
        """For the feed: every step number becomes that of the step's batch, which skips put further on."""
        if not self.recovery.skip:
            return self
        batch = self.recovery.batch
        stages = tuple(replace(stage, after=batch(stage.after)) for stage in self.curriculum)
        stop_at = self.stop_at and batch(self.stop_at)
        return replace(self, steps=batch(self.steps), stop_at=stop_at, curriculum=stages)

    def at(self, step: int) -> "Recipe":
        """The recipe with no curriculum, and with the data settings that govern `step`."""
        return replace(self, data=period_at(periods(self.data, self.curriculum), step).data, curriculum=())

    @property
    def architecture(self) -> Architecture:
        return Architecture(self.model, self.block, self.adapt)

    def build_model(self, mesh: Mesh) -> Model:
        dtype, seq_len = getattr(torch, self.dtype), self.at(self.last_step).data.seq_len
        model = self.architecture.build(mesh, dtype, seq_len=seq_len, qat=self.qat and not self.lora.rank)
        if not self.architecture.is_stock:
            check_owners(model.named_units(), pipelined=mesh.pp.size > 1)
        set_indexer_mode(model, self.indexer or "train", self.indexer_weight)
        if self.freeze:
            freeze_by_name(model, self.freeze)
        if self.lora.rank:
            add_adapters(model, self.lora)
        return model
