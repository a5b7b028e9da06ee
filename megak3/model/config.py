"""The model's config, and the named sizes."""

from dataclasses import dataclass, field, replace

from megak3.errors import ConfigError
from megak3.kernels.activation import Activation
from megak3.layers.config import (
    IndexerConfig,
    KDAConfig,
    MLAConfig,
    MoEConfig,
    VisionConfig,
    require,
    require_positive,
)

_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


@dataclass(frozen=True)
class K3Config:
    """The defaults are the released Kimi K3's, token ids aside."""

    vocab_size: int = 163840
    hidden_size: int = 7168
    num_layers: int = 93
    mla_layers: tuple[int, ...] | None = None
    """Which layers, counted from 0, use MLA and not KDA. None: every fourth, and the last."""
    num_dense_layers: int = 1
    moe_every: int = 1
    dense_width: int = 33792
    attn_res_block: int | None = 12
    """Layers per Attention Residuals block. None gives ordinary residuals."""
    kda: KDAConfig = field(default_factory=KDAConfig)
    mla: MLAConfig = field(default_factory=MLAConfig)
    moe: MoEConfig = field(default_factory=MoEConfig)
    activation: Activation = field(default_factory=Activation)
    mtp: bool = False
    """Add a multi-token-prediction layer, as layer `num_layers`."""
    draft: bool = False
    """Give that layer the projection through which a draft model reads earlier AttnRes blocks."""
    vision: VisionConfig | None = None
    """The vision tower and its projector. `VisionConfig()` is the released one."""
    norm_eps: float = 1e-5
    init_std: float = 0.02
    max_positions: int = 1048576
    """Only written to exports: the model itself has no positions."""
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    pad_token_id: int | None = None
    """Its embedding gets no gradient."""
    mtp_normed: bool = False
    """The MTP layer reads normed states, as those of the first release do. Stored weights set this."""
    indexer: IndexerConfig = field(default_factory=IndexerConfig)

    def __post_init__(self) -> None:
        require_positive(self, "model.", may_be_zero=("num_dense_layers", *_TOKEN_IDS))
        require(self, "model.", "num_layers", self.num_layers <= 1024, "at most 1,024")
        require(self, "model.", "norm_eps", 0 <= self.norm_eps <= 1, "from 0 to 1")
        require(self, "model.", "init_std", 0 <= self.init_std <= 100, "from 0 to 100")
        for name, cap in vars(self.activation).items():
            usable = cap is None or 1e-4 <= cap <= 1e30
            require(
                self.activation, "model.activation.", name, usable, "from 1e-4 to 1e30, or None for no cap"
            )
        if any(not 0 <= index < self.num_layers for index in self.mla_layers or ()):
            raise ConfigError(f"model.mla_layers={self.mla_layers} must lie in 0 to {self.num_layers - 1}")
        if self.indexer:
            self._check_indexer()
        if self.draft and not self.mtp:
            raise ConfigError("model.draft needs model.mtp: the draft model is the MTP layer")
        if self.mtp and self.attn_res_block is None:
            raise ConfigError(
                "model.mtp needs model.attn_res_block: the MTP layer reads the embedding as AttnRes block 0. "
                "Stored weights without it, such as Kimi Linear's, cannot get one"
            )
        if self.vision and self.vision.placeholder_id >= self.vocab_size:
            raise ConfigError(
                f"model.vision.placeholder_id={self.vision.placeholder_id} must be below "
                f"model.vocab_size={self.vocab_size}; use the tokenizer's id of <|media_pad|>"
            )

    def is_mla(self, index: int) -> bool:
        if self.mla_layers is None:
            return index % 4 == 3 or index >= self.num_layers - 1
        return index in (*self.mla_layers, self.num_layers)

    def is_sparse(self, index: int) -> bool:
        if index == self.num_layers:
            return self.indexer.mtp
        chosen = self.indexer.layers is None or index in self.indexer.layers
        return bool(self.indexer) and chosen and self.is_mla(index)

    def _check_indexer(self) -> None:
        if not self.mla.q_rank:
            raise ConfigError(
                "model.indexer needs model.mla.q_rank: its queries come from that latent. Stored weights "
                "without it, such as Kimi Linear's, cannot get one"
            )
        mla = [index for index in range(self.num_layers) if self.is_mla(index)]
        layers = mla if self.indexer.layers is None else self.indexer.layers
        if not layers or not set(layers) <= set(mla):
            raise ConfigError(
                f"model.indexer.layers={self.indexer.layers} must name some of the MLA layers, {mla}. "
                "With --init-from, they must suit the source and the recipe; use one of the same shape"
            )

    def is_moe(self, index: int) -> bool:
        return index >= self.num_dense_layers and index % self.moe_every == 0

    def first_layers(self, count: int) -> "K3Config":
        def among(layers: tuple[int, ...] | None) -> tuple[int, ...] | None:
            return layers and tuple(index for index in layers if index < count)

        indexer = replace(self.indexer, layers=among(self.indexer.layers))
        return replace(self, num_layers=count, mla_layers=among(self.mla_layers), indexer=indexer)

    def with_extras_of(self, other: "K3Config") -> "K3Config":
        """This model, with the MTP layer, vision tower, indexer and `wide_output` that only `other` has."""
        names = "mtp", "draft", "vision", "indexer"
        extras = {name: getattr(self, name) or getattr(other, name) for name in names}
        return replace(self.as_wide_as(other), **extras)

    def as_wide_as(self, other: "K3Config") -> "K3Config":
        """`wide_output` changes no weight, so stored ones may take it on."""
        return replace(self, mla=replace(self.mla, wide_output=True)) if other.mla.wide_output else self


BYTE_VOCABULARY = 288  # 256 bytes and 32 special tokens
BYTE_PLACEHOLDER = 266  # <|media_pad|> among those

K3 = K3Config(bos_token_id=163584, eos_token_id=163586, pad_token_id=163839)

K3_1_PRO = replace(K3, indexer=IndexerConfig(top_k=2048))

# One block at K3's width, with the experts that one of 32 expert-parallel ranks holds.
K3_SLICE = K3Config(
    vocab_size=16384, num_layers=4, num_dense_layers=0, attn_res_block=2, moe=MoEConfig(num_experts=28)
)

K3_3B = K3Config(
    vocab_size=32768,
    hidden_size=2048,
    num_layers=13,
    dense_width=8192,
    attn_res_block=2,
    kda=KDAConfig(num_heads=16),
    mla=MLAConfig(num_heads=16, q_rank=512, kv_rank=256),
    moe=MoEConfig(num_experts=96, top_k=8, expert_width=768, latent_size=1024),
)

K3_SMALL = K3Config(
    vocab_size=BYTE_VOCABULARY,
    hidden_size=1024,
    num_layers=9,
    dense_width=4096,
    attn_res_block=3,
    kda=KDAConfig(num_heads=8),
    mla=MLAConfig(num_heads=8, q_rank=256, kv_rank=256),
    moe=MoEConfig(num_experts=32, top_k=4, expert_width=512, latent_size=512),
)

K3_TINY = K3Config(
    vocab_size=BYTE_VOCABULARY,
    hidden_size=96,
    num_layers=9,
    dense_width=192,
    attn_res_block=3,
    kda=KDAConfig(num_heads=4, head_dim=16),
    mla=MLAConfig(num_heads=4, q_rank=48, kv_rank=32, key_dim=16, shared_key_dim=8, value_dim=16),
    moe=MoEConfig(num_experts=16, top_k=2, expert_width=32, latent_size=64),
)
