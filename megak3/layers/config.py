"""Sizes of the layers. The defaults are the released Kimi K3's."""

from dataclasses import dataclass, fields
from typing import Any

from megak3.errors import ConfigError

LARGEST_SIZE = 1 << 24  # far above any model's, and small enough that shapes cannot overflow


def require_positive(config: Any, prefix: str, *, may_be_zero: tuple[str, ...] = ()) -> None:
    """Check every integer field of a config."""
    for field in fields(config):
        value, least = getattr(config, field.name), int(field.name not in may_be_zero)
        if type(value) is float and field.type in (int, int | None):
            require(config, prefix, field.name, value.is_integer(), "a whole number")
        elif type(value) is not int:
            continue
        require(config, prefix, field.name, value >= least, f"at least {least}")
        if prefix.startswith("model.") and field.name != "max_positions":
            require(config, prefix, field.name, value <= LARGEST_SIZE, f"at most {LARGEST_SIZE:,}")


def require(config: Any, prefix: str, name: str, holds: bool, condition: str) -> None:
    """Write `holds` as what must be true, so that NaN fails it."""
    if not holds:
        raise ConfigError(f"{prefix}{name}={getattr(config, name)} must be {condition}")


@dataclass(frozen=True)
class KDAConfig:
    num_heads: int = 96
    head_dim: int = 128
    conv_taps: int = 4
    gate_lower_bound: float | None = -5.0
    """The least log-decay per token. None gives the unbounded softplus gate, which has no fused kernel."""
    full_rank_gate: bool = True

    def __post_init__(self) -> None:
        require_positive(self, "model.kda.")
        bounded = self.gate_lower_bound is None or -1e4 <= self.gate_lower_bound < 0
        require(self, "model.kda.", "gate_lower_bound", bounded, "negative, and at least -10,000")


@dataclass(frozen=True)
class MLAConfig:
    num_heads: int = 96
    q_rank: int | None = 1536
    """None projects queries directly."""
    kv_rank: int = 512
    key_dim: int = 128
    shared_key_dim: int = 64
    """Key channels common to all heads (`qk_rope_head_dim`, though nothing is rotated)."""
    value_dim: int = 128
    output_gate: bool = True
    wide_output: bool = False
    """Keep the attention output in float32 for backward."""

    def __post_init__(self) -> None:
        require_positive(self, "model.mla.", may_be_zero=("shared_key_dim",))


@dataclass(frozen=True)
class IndexerConfig:
    """It makes MLA sparse. K3.1 Pro's has a `top_k` of 2,048."""

    top_k: int = 0
    """Keys that a query attends to. 0 leaves attention dense, with no indexer."""
    num_heads: int = 32
    head_dim: int = 128
    layers: tuple[int, ...] | None = None
    """Which MLA layers, counted from 0, are sparse. None: all but the MTP layer."""
    mtp: bool = False
    """The MTP layer is sparse too, if there is one."""
    skip_top_k_offset: int | None = None
    """Only written to exports, as `index_skip_topk_offset`."""

    def __post_init__(self) -> None:
        require_positive(self, "model.indexer.", may_be_zero=("top_k", "skip_top_k_offset"))
        for field in () if self.top_k else fields(self):
            if getattr(self, field.name) != field.default:
                raise ConfigError(f"model.indexer.{field.name} does nothing without model.indexer.top_k")
        if self.layers is not None:  # so that equal models compare equal
            object.__setattr__(self, "layers", tuple(sorted(set(self.layers))))

    def __bool__(self) -> bool:
        return self.top_k > 0


@dataclass(frozen=True)
class MoEConfig:
    num_experts: int = 896
    top_k: int = 16
    expert_width: int = 3072
    num_shared: int = 2
    latent_size: int | None = 3584
    """The width at which routed experts work. None is the hidden size, with no projections."""
    latent_norm: bool = True
    renormalize: bool = True
    scale: float = 1.0

    def __post_init__(self) -> None:
        require_positive(self, "model.moe.", may_be_zero=("num_shared",))
        require(self, "model.moe.", "num_experts", self.num_experts <= 1 << 16, "at most 65,536")
        require(self, "model.moe.", "scale", 0 <= self.scale <= 1e4, "from 0 to 10,000")
        if self.top_k > self.num_experts:
            raise ConfigError(
                f"model.moe.top_k={self.top_k} exceeds model.moe.num_experts={self.num_experts}"
            )


@dataclass(frozen=True)
class VisionConfig:
    num_layers: int = 27
    hidden_size: int = 1024
    mlp_width: int = 4096
    num_heads: int = 12
    head_dim: int = 128
    patch_size: int = 14
    position_grid: tuple[int, int] = (64, 64)
    """Rows and columns of the learned positions, which are resized to each image."""
    max_frames: int = 4
    factorized: bool = False
    """In a clip, attend within each frame and then across frames, in place of the release's joint pass."""
    projector_eps: float = 1e-5
    placeholder_id: int = 163605
    """The token `<|media_pad|>`, whose embedding a visual token replaces. It is 266 among bytes."""

    def __post_init__(self) -> None:
        require_positive(self, "model.vision.", may_be_zero=("placeholder_id",))
        require(self, "model.vision.", "num_layers", self.num_layers <= 1024, "at most 1,024")
        require(self, "model.vision.", "projector_eps", 0 <= self.projector_eps <= 1, "from 0 to 1")
        if min(self.position_grid) < 1:
            raise ConfigError(f"model.vision.position_grid={self.position_grid} must be positive")
        for name, multiple in (("head_dim", 4), ("hidden_size", 2)):
            if getattr(self, name) % multiple:
                raise ConfigError(
                    f"model.vision.{name}={getattr(self, name)} must be a multiple of {multiple}"
                )
