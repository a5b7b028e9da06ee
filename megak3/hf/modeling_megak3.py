"""Kimi K3, K3.1 and models of their shape, in plain PyTorch for transformers. Apache-2.0.

`megak3 export` copies this file next to the weights; megak3 itself never imports it. Modules have the
released names, and every projection is an `nn.Linear`, so PEFT can adapt it. The MTP layer is not run.
Sparse attention is dense arithmetic under a mask, and its indexer is never trained or adapted.
"""

# mypy: ignore-errors
# ruff: noqa: RUF012

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast

CHUNK = 16  # tokens that KDA takes at a time
QUERIES = 64  # tokens that the indexer selects for at a time
LATENT_EPS = 1e-6  # the released code fixes it for MLA's two inner norms
# Keys of which this code runs one value only.
FIXED = {
    "attention_bias": False,
    "mla_use_nope": True,
    "moe_router_activation_func": "sigmoid",
    "num_expert_group": 1,
    "topk_group": 1,
    "topk_method": "noaux_tc",
}
FIXED_INDEXER = {
    "index_k_norm_type": "layernorm",
    "index_rope_dim": 0,
    "index_topk_freq": 1,
    "indexer_use_fp8": False,
}
INDEXER_KEYS = {"dsa_layers", "index_topk", "index_num_heads", "index_head_dim", "index_skip_topk_offset"}


class K3TextConfig(PretrainedConfig):
    model_type = "kimi_linear"
    keys_to_ignore_at_inference = ["cache", "past_key_values"]

    def __init__(self, **keys: Any) -> None:
        # Hidden from transformers, which would ask for compressed-tensors to read the experts.
        if keys.pop("quantization_config", None):
            keys["packed_experts"] = True
        super().__init__(**keys)


class K3Config(PretrainedConfig):
    model_type = "kimi_k3"
    sub_configs = {"text_config": K3TextConfig}

    def __init__(self, text_config: dict | None = None, **keys: Any) -> None:
        self.text_config = K3TextConfig(**text_config or {})
        super().__init__(**keys)


class K31Config(K3Config):
    model_type = "kimi_k31"

    def __init__(self, text_config: dict | None = None, **keys: Any) -> None:
        super().__init__(text_config, **keys)  # transformers 5 gives a subclass without one its own


class K3Cache:
    """KDA's states and convolution inputs, MLA's keys and values, and the indexers' keys, batch first."""

    is_compileable = False

    def __init__(self) -> None:
        self.tensors: dict[Any, Tensor] = {}
        self.seen = 0

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.seen

    def append(self, key: Any, new: Tensor) -> Tensor:
        self.tensors[key] = torch.cat([self.tensors[key], new], dim=1) if key in self.tensors else new
        return self.tensors[key]

    def reorder_cache(self, rows: Tensor) -> None:
        self.tensors = {key: x[rows.to(x.device)] for key, x in self.tensors.items()}


def cache_in(output: dict) -> K3Cache | None:
    """transformers has two names for it, by version. Our `forward`s take both."""
    return output.get("cache") or output.get("past_key_values")


def wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


def glu(config: K3TextConfig, gate: Tensor, up: Tensor) -> Tensor:
    """SiTU, or with no caps SwiGLU."""
    a, b, situ = wide(gate), wide(up), config.hidden_act == "situ"

    def capped(x: Tensor, cap: float | None) -> Tensor:
        return cap * torch.tanh(x / cap) if situ and cap else x

    out = capped(a, config.activation_situ_beta) * a.sigmoid() * capped(b, config.activation_situ_linear_beta)
    return out.to(gate.dtype)


class Weight(nn.Module):
    """A tensor that is no projection, so that PEFT's "all-linear" passes over it."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(shape))


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(width)), eps

    def forward(self, x: Tensor) -> Tensor:
        y = wide(x)
        return (y * (y.square().mean(-1, keepdim=True) + self.eps).rsqrt() * self.weight).to(x.dtype)


class Packed(nn.Module):
    """Holds an MXFP4 matrix while the model loads."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.register_buffer("weight_packed", torch.zeros(outputs, inputs // 2, dtype=torch.uint8))
        self.register_buffer("weight_scale", torch.zeros(outputs, inputs // 32, dtype=torch.uint8))

    def unpacked(self, dtype: torch.dtype) -> nn.Linear:
        codes = torch.stack([self.weight_packed & 15, self.weight_packed >> 4], dim=2).long()
        sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=codes.device)
        blocks = torch.cat([sizes, -sizes])[codes].view(*self.weight_scale.shape, 32)
        weight = (blocks * torch.exp2(self.weight_scale.float() - 127)[..., None]).flatten(1)
        layer = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
        layer.weight = nn.Parameter(weight.to(dtype))
        return layer


class KDA(nn.Module):
    def __init__(self, config: K3TextConfig) -> None:
        super().__init__()
        own, hidden = config.linear_attn_config, config.hidden_size
        self.heads, self.bound, dim = own["num_heads"], own["gate_lower_bound"], own["head_dim"]
        self.full_rank_gate, width = own["use_full_rank_gate"], self.heads * dim
        self.q_proj, self.k_proj, self.v_proj = (linear(hidden, width) for _ in "qkv")
        taps = own["short_conv_kernel_size"]
        self.q_conv1d, self.k_conv1d, self.v_conv1d = (Weight(width, 1, taps) for _ in "qkv")
        self.f_a_proj, self.f_b_proj = linear(hidden, dim), linear(dim, width)
        self.b_proj = linear(hidden, self.heads)
        self.A_log = nn.Parameter(torch.zeros(config.a_log_shape))  # some files pad it
        self.dt_bias = nn.Parameter(torch.zeros(width))
        if self.full_rank_gate:
            self.g_proj = linear(hidden, width)
        else:
            self.g_a_proj, self.g_b_proj = linear(hidden, dim), linear(dim, width)
        self.o_norm, self.o_proj = RMSNorm(dim, config.rms_norm_eps), linear(width, hidden)

    def forward(self, x: Tensor, mask: Tensor, cache: K3Cache) -> Tensor:
        real, heads = mask[:, -x.shape[1] :], (self.heads, -1)
        q, k, v = (self.convolve(name, x, real, cache).unflatten(2, heads) for name in "qkv")
        q, k = (u * (u.square().sum(3, keepdim=True) + 1e-6).rsqrt() for u in (q, k))
        f = (wide(self.f_b_proj(self.f_a_proj(x))) + self.dt_bias).unflatten(2, heads)
        rate = wide(self.A_log).flatten()[: self.heads, None].exp()
        decay = self.bound * (rate * f).sigmoid() if self.bound else -rate * F.softplus(f)
        beta = wide(self.b_proj(x)).sigmoid()[..., None]
        decay, beta = (u * real[..., None, None] for u in (decay, beta))  # padding leaves the state alone

        dim, outputs = q.shape[3], []
        state = cache.tensors.get((self, "state"), q.new_zeros(len(x), self.heads, dim, dim))
        chunks = (u.transpose(1, 2).split(CHUNK, dim=2) for u in (q * dim**-0.5, k, v, decay, beta))
        with torch.autocast(x.device.type, enabled=False):
            for chunk in zip(*chunks, strict=True):
                out, state = delta_rule(*chunk, state)
                outputs.append(out)
        cache.tensors[self, "state"] = state
        gate = self.g_proj(x) if self.full_rank_gate else self.g_b_proj(self.g_a_proj(x))
        out = self.o_norm(torch.cat(outputs, dim=2).transpose(1, 2)).flatten(2)
        return self.o_proj((out * wide(gate).sigmoid()).to(x.dtype))

    def convolve(self, name: str, x: Tensor, real: Tensor, cache: K3Cache) -> Tensor:
        u, taps = wide(getattr(self, f"{name}_proj")(x)), getattr(self, f"{name}_conv1d").weight[:, 0]
        reach, length = taps.shape[1] - 1, x.shape[1]
        past = cache.tensors.get((self, name), u.new_zeros(len(u), reach, u.shape[2]))
        # Padding moves to the front, wherever it was, so that it never lies in a real token's window.
        order = F.pad(real.int(), (reach, 0), value=1).argsort(dim=1, stable=True)[..., None]
        u = torch.cat([past, u], dim=1).take_along_dim(order, dim=1)
        cache.tensors[self, name] = u[:, length:].clone()
        out = sum(u[:, tap : tap + length] * taps[:, tap] for tap in range(reach + 1))
        return F.silu(out.take_along_dim((order.argsort(dim=1)[:, reach:] - reach).clamp_min(0), dim=1))


def delta_rule(q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, state: Tensor) -> tuple:
    """One chunk, [batch, heads, tokens, dim]. No exponent is positive, so nothing overflows."""
    total = decay.cumsum(2)
    faded = (total[:, :, :, None] - total[:, :, None]).clamp(max=0).exp() * k[:, :, None]
    overlap, attention = ((u[:, :, :, None] * faded).sum(4).tril() for u in (k, q))
    error = beta * (v - (k * total.exp()) @ state)
    writes = torch.linalg.solve_triangular(beta * overlap.tril(-1), error, upper=False, unitriangular=True)
    out = (q * total.exp()) @ state + attention @ writes
    return out, total[:, :, -1, :, None].exp() * state + faded[:, :, -1].mT @ writes


def sparse_layers(config: K3TextConfig) -> list[int]:
    """Counted from 1."""
    return config.dsa_config["dsa_layers"] if getattr(config, "dsa_config", None) else []


def check_config(whole: PretrainedConfig) -> None:
    """A config may have been edited, and no key must seem to act that this code never reads."""
    text = whole.get_text_config()
    sparse, fixed = getattr(text, "dsa_config", None) or {}, {"index_norm_eps": text.rms_norm_eps}
    for keys, rules in (vars(text), FIXED), (sparse, FIXED_INDEXER | fixed):
        for key, value in rules.items():
            if keys.get(key) not in (None, value):
                raise ValueError(f"{key} is {keys[key]!r}, but this code runs only {value!r}")
    if (getattr(whole, "dsa_config", None) or sparse) != sparse:
        raise ValueError("dsa_config is read only inside text_config; move it there")
    if not sparse:
        if whole.model_type == "kimi_k31":
            raise ValueError('model_type is "kimi_k31", but text_config has no dsa_config; restore it')
        return
    if any(getattr(outer, "index_topk", None) not in (None, sparse["index_topk"]) for outer in (whole, text)):
        raise ValueError("index_topk is read only inside dsa_config; move it there")
    if unknown := sparse.keys() - {*INDEXER_KEYS, *FIXED_INDEXER, *fixed}:
        raise ValueError(f"dsa_config has {', '.join(sorted(unknown))}, which this code never reads")
    if not isinstance(sparse["index_topk"], int) or sparse["index_topk"] < 1:
        raise ValueError(f"index_topk={sparse['index_topk']} must be at least 1, and an integer")
    mla, layers = text.linear_attn_config["full_attn_layers"], set(sparse["dsa_layers"])
    if layers.isdisjoint(mla) or layers - {*mla, text.num_hidden_layers + 1}:
        raise ValueError(
            f"dsa_layers is {sparse['dsa_layers']}; it must name some of full_attn_layers, {mla}"
        )


class Indexer(nn.Module):
    def __init__(self, config: K3TextConfig) -> None:
        super().__init__()
        own, hidden = config.dsa_config, config.hidden_size
        self.config, self.heads, dim = config, own["index_num_heads"], own["index_head_dim"]
        self.wq_b, self.wk = Weight(self.heads * dim, config.q_lora_rank), Weight(dim, hidden)
        self.weights_proj, self.k_norm = Weight(self.heads, hidden), nn.LayerNorm(dim, config.rms_norm_eps)

    @torch.no_grad()
    def forward(self, x: Tensor, query_latent: Tensor, visible: Tensor, cache: K3Cache) -> Tensor:
        """The best of the `visible` keys, [batch, queries, keys]. Of equal scores, the earlier key wins."""
        norm, q = self.k_norm, wide(F.linear(query_latent, self.wq_b.weight))
        top_k = self.config.dsa_config["index_topk"]  # as it is now, since `save_pretrained` would write that
        with torch.autocast(x.device.type, enabled=False):
            k, weights = (F.linear(wide(x), wide(m.weight)) for m in (self.wk, self.weights_proj))
            k = F.layer_norm(k, k.shape[2:], wide(norm.weight), wide(norm.bias), norm.eps)
            k = wide(cache.append((self, "k"), k.to(x.dtype)))
            if k.shape[1] <= top_k:
                return visible
            inputs = q.unflatten(2, (self.heads, -1)), weights * q.shape[2] ** -0.5, visible
            kept = []
            for q, weights, seen in zip(*(u.split(QUERIES, dim=1) for u in inputs), strict=True):
                scores = (torch.einsum("bthd,bsd->bths", q, k).relu() * weights[..., None]).sum(2)
                scores = (scores + 0.0).where(seen, -torch.inf)  # a radix sort would put -0.0 below 0.0
                best = scores.argsort(dim=2, descending=True, stable=True)[..., :top_k]
                kept.append(torch.zeros_like(seen).scatter_(2, best, True) & seen)
        return torch.cat(kept, dim=1)


class MLA(nn.Module):
    def __init__(self, config: K3TextConfig, sparse: bool = False) -> None:
        super().__init__()
        self.config, hidden, heads = config, config.hidden_size, config.num_attention_heads
        queries = heads * (config.qk_nope_head_dim + config.qk_rope_head_dim)
        if rank := config.q_lora_rank:
            self.q_a_proj, self.q_b_proj = linear(hidden, rank), linear(rank, queries)
            self.q_a_layernorm = RMSNorm(rank, LATENT_EPS)
        else:
            self.q_proj = linear(hidden, queries)
        self.kv_a_proj_with_mqa = linear(hidden, config.kv_lora_rank + config.qk_rope_head_dim)
        self.kv_a_layernorm = RMSNorm(config.kv_lora_rank, LATENT_EPS)
        self.kv_b_proj = linear(config.kv_lora_rank, heads * (config.qk_nope_head_dim + config.v_head_dim))
        if config.mla_use_output_gate:
            self.g_proj = linear(hidden, heads * config.v_head_dim)
        self.o_proj = linear(heads * config.v_head_dim, hidden)
        self.indexer = Indexer(config) if sparse else None

    def forward(self, x: Tensor, mask: Tensor, cache: K3Cache) -> Tensor:
        config, heads = self.config, self.config.num_attention_heads
        query_latent = self.q_a_layernorm(self.q_a_proj(x)) if config.q_lora_rank else None
        q = self.q_b_proj(query_latent) if config.q_lora_rank else self.q_proj(x)
        latent, shared = self.kv_a_proj_with_mqa(x).split([config.kv_lora_rank, config.qk_rope_head_dim], 2)
        kv = self.kv_b_proj(self.kv_a_layernorm(latent)).unflatten(2, (heads, -1))
        k, v = kv.split([config.qk_nope_head_dim, config.v_head_dim], dim=3)
        k = torch.cat([k, shared[:, :, None].expand(-1, -1, heads, -1)], dim=3)
        q, k, v = q.unflatten(2, (heads, -1)), cache.append((self, "k"), k), cache.append((self, "v"), v)
        places = torch.arange(k.shape[1], device=x.device)
        own = places[-x.shape[1] :, None]
        visible = ((places < own) & mask[:, None, None]) | (places == own)
        if self.indexer:
            visible = self.indexer(x, query_latent, visible[:, 0], cache)[:, None]
        out = F.scaled_dot_product_attention(*(u.transpose(1, 2) for u in (q, k, v)), attn_mask=visible)
        out = out.transpose(1, 2).flatten(2)
        return self.o_proj(out * self.g_proj(x).sigmoid() if config.mla_use_output_gate else out)


class MLP(nn.Module):
    def __init__(self, config: K3TextConfig, width: int) -> None:
        super().__init__()
        self.config, hidden = config, config.hidden_size
        self.gate_proj, self.up_proj = linear(hidden, width), linear(hidden, width)
        self.down_proj = linear(width, hidden)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(glu(self.config, self.gate_proj(x), self.up_proj(x)))


class Expert(nn.Module):
    def __init__(self, config: K3TextConfig, outer: int) -> None:
        super().__init__()
        self.config, inner = config, config.moe_intermediate_size
        matrix = Packed if getattr(config, "packed_experts", False) else linear
        self.w1, self.w2, self.w3 = matrix(outer, inner), matrix(inner, outer), matrix(outer, inner)

    def forward(self, x: Tensor) -> Tensor:
        return self.w2(glu(self.config, self.w1(x), self.w3(x)))


class MoE(nn.Module):
    def __init__(self, config: K3TextConfig) -> None:
        super().__init__()
        self.config, hidden, latent = config, config.hidden_size, config.routed_expert_hidden_size
        self.gate = Weight(config.num_experts, hidden)
        self.gate.register_buffer("e_score_correction_bias", wide(torch.zeros(config.num_experts)))
        self.experts = nn.ModuleList(Expert(config, latent or hidden) for _ in range(config.num_experts))
        self.routed_expert_down_proj = linear(hidden, latent) if latent else nn.Identity()
        normed = latent and config.latent_moe_use_norm
        self.routed_expert_norm = RMSNorm(latent, config.rms_norm_eps) if normed else nn.Identity()
        self.routed_expert_up_proj = linear(latent, hidden) if latent else nn.Identity()
        if config.num_shared_experts:
            self.shared_experts = MLP(config, config.num_shared_experts * config.moe_intermediate_size)

    def forward(self, x: Tensor) -> Tensor:
        config, rows = self.config, x.flatten(0, 1)
        with torch.autocast(x.device.type, enabled=False):
            scores = F.linear(wide(rows), wide(self.gate.weight)).sigmoid()
        chosen = (scores + self.gate.e_score_correction_bias).topk(config.num_experts_per_token).indices
        shares = scores.gather(1, chosen)
        if config.moe_renormalize and config.num_experts_per_token > 1:
            shares = shares / (shares.sum(1, keepdim=True) + 1e-20)
        latent = self.routed_expert_down_proj(rows)
        total = torch.zeros_like(wide(latent))
        for expert in chosen.unique().tolist():
            tokens, slots = (chosen == expert).nonzero(as_tuple=True)
            total.index_add_(0, tokens, self.experts[expert](latent[tokens]) * shares[tokens, slots, None])
        total = (total * config.routed_scaling_factor).to(x.dtype)
        out = self.routed_expert_up_proj(self.routed_expert_norm(total)).view_as(x)
        return out + self.shared_experts(x) if config.num_shared_experts else out


def add_site(module: nn.Module, name: str, config: K3TextConfig) -> None:
    if config.attn_res_block_size:
        module.add_module(f"{name}_norm", RMSNorm(config.hidden_size, config.rms_norm_eps))
        module.add_module(f"{name}_proj", Weight(1, config.hidden_size))


def mix(module: nn.Module, site: str, sources: list[Tensor]) -> Tensor:
    """Attention Residuals: a softmax over the closed blocks and the open sum, for each token."""
    if len(sources) == 1:
        return sources[0]
    norm, query = getattr(module, f"{site}_norm"), getattr(module, f"{site}_proj").weight
    stacked = wide(torch.stack([source.to(query.device) for source in sources]))
    scores = (norm(stacked) * query).sum(3, keepdim=True)
    return (scores.softmax(0) * stacked).sum(0).to(sources[0].dtype)


class K3Layer(GradientCheckpointingLayer):
    def __init__(self, config: K3TextConfig, index: int) -> None:
        super().__init__()
        self.opens = bool(config.attn_res_block_size) and index % config.attn_res_block_size == 0
        if index + 1 in config.linear_attn_config["full_attn_layers"]:
            self.self_attn = MLA(config, index + 1 in sparse_layers(config))
        else:
            self.self_attn = KDA(config)
        self.sparse = index >= config.first_k_dense_replace and index % config.moe_layer_freq == 0
        if self.sparse:
            self.block_sparse_moe = MoE(config)
        else:
            self.mlp = MLP(config, config.intermediate_size)
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        add_site(self, "self_attention_res", config)
        add_site(self, "mlp_res", config)

    def forward(self, *sources: Tensor, mask: Tensor, cache: K3Cache | None) -> Tensor:
        """From the closed blocks and the open sum, the new open sum."""
        x = self.input_layernorm(mix(self, "self_attention_res", list(sources)))
        y = self.self_attn(x, mask, cache or K3Cache()).to(x.dtype)
        sources = [*sources, y] if self.opens else [*sources[:-1], sources[-1] + y]
        x = self.post_attention_layernorm(mix(self, "mlp_res", sources))
        return sources[-1] + (self.block_sparse_moe if self.sparse else self.mlp)(x)


class K3PreTrainedModel(PreTrainedModel):
    config_class = K3TextConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = _supports_sdpa = _is_stateful = True
    _no_split_modules = ["K3Layer", "Tower"]
    _keep_in_fp32_modules_strict = ["A_log", "dt_bias", "q_conv1d", "k_conv1d", "v_conv1d", "o_norm"]

    def __init__(self, config: PretrainedConfig) -> None:
        if getattr(config, "megak3_architecture", None):
            raise ValueError("a recipe changed this model's layers, so only megak3 runs it, with --recipe")
        check_config(config)
        super().__init__(config)

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    @classmethod
    def from_pretrained(cls, *args: Any, output_loading_info: bool = False, **options: Any) -> Any:
        """MXFP4 experts become ordinary ones, which is exact."""
        model, report = super().from_pretrained(*args, output_loading_info=True, **options)
        if lacking := sorted(name for name in report["missing_keys"] if ".indexer." in name):
            raise ValueError(f"the weights lack {lacking[0]}; dsa_layers must name only layers that have one")
        text = model.config.get_text_config()
        text.num_nextn_predict_layers = 0  # `save_pretrained` will not write it
        vars(text).pop("megak3_draft", None)
        if layers := sparse_layers(text):
            text.dsa_config["dsa_layers"] = [n for n in layers if n <= text.num_hidden_layers]
        if vars(text).pop("packed_experts", False):
            dtype = model.get_input_embeddings().weight.dtype
            for expert in [module for module in model.modules() if isinstance(module, Expert)]:
                expert.w1, expert.w2, expert.w3 = (w.unpacked(dtype) for w in expert.children())
        return (model, report) if output_loading_info else model


class K3Model(K3PreTrainedModel):
    def __init__(self, config: K3TextConfig) -> None:
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size, config.pad_token_id)
        self.layers = nn.ModuleList(K3Layer(config, index) for index in range(config.num_hidden_layers))
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        add_site(self, "output_attn_res", config)
        self.gradient_checkpointing = False
        self._keys_to_ignore_on_load_unexpected = [rf"layers\.{config.num_hidden_layers}\."]  # MTP
        self.post_init()

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        past_key_values: K3Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        position_ids: Tensor | None = None,
        cache: K3Cache | None = None,
        **_: Any,
    ) -> BaseModelOutputWithPast:
        x = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        if attention_mask is None and position_ids is not None and (position_ids.diff() < 1).any():
            raise ValueError("position_ids restart, but packed documents are not supported; pad them instead")
        if attention_mask is not None and attention_mask.ndim != 2:
            raise ValueError(f"attention_mask must be [batch, tokens], not {list(attention_mask.shape)}")
        cache = cache or past_key_values
        if cache is None and use_cache is not False and not self.training:
            cache = K3Cache()
        mask = x.new_ones(x.shape[:2]) if attention_mask is None else attention_mask[:, -x.shape[1] :]
        mask = mask.bool().to(x.device)
        if cache is not None:
            mask = cache.append("mask", mask)
            cache.seen += x.shape[1]
        sources, states = [x], []
        for layer in self.layers:
            states += [sources[-1]] if output_hidden_states else []
            sources = [*(sources if layer.opens else sources[:-1]), layer(*sources, mask=mask, cache=cache)]
        x = self.norm(mix(self, "output_attn_res", sources))
        return BaseModelOutputWithPast(x, cache, (*states, x) if output_hidden_states else None)


class K3ForCausalLM(K3PreTrainedModel, GenerationMixin):
    def __init__(self, config: K3TextConfig) -> None:
        super().__init__(config)
        self.model, self.lm_head = K3Model(config), linear(config.hidden_size, config.vocab_size)
        self.post_init()

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        past_key_values: K3Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        logits_to_keep: int | Tensor = 0,
        cache: K3Cache | None = None,
        token_type_ids: Tensor | None = None,  # unused, but transformers 4's tokenizers give them
        **options: Any,
    ) -> CausalLMOutputWithPast:
        out = self.model(input_ids, attention_mask, cache or past_key_values, inputs_embeds, **options)
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits = self.lm_head(out.last_hidden_state[:, kept])
        loss = None if labels is None else self.loss_function(logits, labels, logits.shape[2], **options)
        return CausalLMOutputWithPast(loss, logits, cache_in(out), out.hidden_states)


class TowerBlock(nn.Module):
    def __init__(self, config: dict) -> None:
        super().__init__()
        hidden, inner, width = (config[f"{x}_size"] for x in ("vt_hidden", "qkv_hidden", "vt_intermediate"))
        self.heads = config["vt_num_attention_heads"]
        self.norm0, self.norm1 = RMSNorm(hidden, 2**-23), RMSNorm(hidden, 2**-23)
        self.wqkv, self.wo = linear(hidden, 3 * inner), linear(inner, hidden)
        self.mlp = nn.ModuleDict({"fc0": linear(hidden, width), "fc1": linear(width, hidden)})

    def forward(self, x: Tensor, turns: Tensor) -> Tensor:
        """x: [frames, patches, width]. `turns` has a unit complex number for each patch and channel pair."""
        q, k, v = self.wqkv(self.norm0(x)).unflatten(2, (3, self.heads, -1)).unbind(2)
        pairs = (torch.view_as_complex(wide(u).unflatten(3, (-1, 2)).contiguous()) for u in (q, k))
        q, k = (torch.view_as_real(u * turns[:, None]).flatten(3).to(v.dtype) for u in pairs)
        out = F.scaled_dot_product_attention(*(u.flatten(0, 1).transpose(0, 1)[None] for u in (q, k, v)))
        x = x + self.wo(out[0].transpose(0, 1).reshape(*x.shape[:2], -1))
        return x + self.mlp.fc1(F.gelu(self.mlp.fc0(self.norm1(x)), approximate="tanh"))


class Tower(nn.Module):
    def __init__(self, config: dict) -> None:
        super().__init__()
        hidden, side = config["vt_hidden_size"], config["patch_size"]
        self.factorized = config.get("factorized_attention", False)
        self.head_dim = config["qkv_hidden_size"] // config["vt_num_attention_heads"]
        table = Weight(config["init_pos_emb_height"], config["init_pos_emb_width"], hidden)
        self.patch_embed = nn.ModuleDict({"proj": Weight(hidden, 3, side, side), "pos_emb": table})
        blocks = nn.ModuleList(TowerBlock(config) for _ in range(config["vt_num_hidden_layers"]))
        self.encoder = nn.ModuleDict({"blocks": blocks, "final_layernorm": RMSNorm(hidden, 2**-23)})

    def forward(self, patches: Tensor, frames: int, rows: int, columns: int) -> Tensor:
        """One image or clip, to a row for each 2 × 2 cell of patches."""
        if self.factorized and frames > 1:
            raise ValueError("this tower has factorized attention, so only megak3 runs it on clips")
        weight, table = self.patch_embed.proj.weight, wide(self.patch_embed.pos_emb.weight)

        def angles(count: int, pairs: int) -> Tensor:
            rates = 10000 ** -(torch.arange(pairs).to(table) / pairs)
            return torch.arange(count).to(table)[:, None] * rates

        table = F.interpolate(table.permute(2, 0, 1)[None], (rows, columns), mode="bilinear")[0].flatten(1).T
        patches = patches.to(table) / 127.5 - 1 if patches.dtype == torch.uint8 else patches
        x = F.linear(patches.flatten(1).to(weight), weight.flatten(1)).unflatten(0, (frames, -1)) + table
        if frames > 1:
            times = angles(frames, x.shape[2] // 2)
            x = x + torch.cat([times.sin(), times.cos()], dim=1)[:, None]
        across, down = angles(columns, self.head_dim // 4)[None], angles(rows, self.head_dim // 4)[:, None]
        turns = torch.stack(torch.broadcast_tensors(across, down), dim=3).view(rows * columns, -1)
        x, turns = x.to(weight.dtype), torch.polar(torch.ones_like(turns), turns)
        for block in self.encoder.blocks:
            x = block(x, turns)
        cells = self.encoder.final_layernorm(x).mean(0).view(rows // 2, 2, columns // 2, 2, -1)
        return cells.transpose(1, 2).reshape(rows * columns // 4, -1)


class K3ForConditionalGeneration(K3PreTrainedModel, GenerationMixin):
    """The released layout: the text model under `language_model`, and the vision tower if there is one."""

    config_class = K3Config

    def __init__(self, config: K3Config | K3TextConfig) -> None:
        super().__init__(config)
        self.language_model = K3ForCausalLM(config.get_text_config())
        if vision := getattr(config, "vision_config", None):
            cell, hidden = 4 * vision["vt_hidden_size"], vision["text_hidden_size"]
            layers = nn.Sequential(linear(cell, cell), nn.GELU(), linear(cell, hidden))
            self.vision_tower = Tower(vision)
            self.mm_projector = nn.ModuleDict(
                {"proj": layers, "post_norm": RMSNorm(hidden, vision["projector_ln_eps"])}
            )
        self.post_init()

    def get_input_embeddings(self) -> nn.Embedding:
        return self.language_model.model.embed_tokens

    def get_output_embeddings(self) -> nn.Linear:
        return self.language_model.lm_head

    def _expand_inputs_for_generation(
        self, *, input_ids: Tensor, expand_size: int, **inputs: Any
    ) -> tuple[Tensor, dict[str, Any]]:
        """Each beam gets all its row's images. transformers would repeat every patch in place."""
        pixels, grids = inputs.pop("pixel_values", None), inputs.pop("grid_thws", None)
        ids, inputs = super()._expand_inputs_for_generation(
            input_ids=input_ids, expand_size=expand_size, **inputs
        )
        if pixels is None:
            return ids, inputs
        counts = (input_ids == self.config.media_placeholder_token_id).sum(1).cpu()
        sizes = torch.ones(len(grids)) if counts.sum() == len(grids) else grids[:, 1:].prod(1).cpu() // 4
        rows = torch.searchsorted(counts.cumsum(0), sizes.long().cumsum(0)).tolist()
        order = [n for row in sorted([*set(rows)] * expand_size) for n, x in enumerate(rows) if x == row]
        items = pixels.split(grids.prod(1).tolist())
        return ids, inputs | {"pixel_values": torch.cat([items[n] for n in order]), "grid_thws": grids[order]}

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        past_key_values: K3Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        logits_to_keep: int | Tensor = 0,
        pixel_values: Tensor | None = None,
        grid_thws: Tensor | None = None,
        cache: K3Cache | None = None,
        token_type_ids: Tensor | None = None,  # unused, but transformers 4's tokenizers give them
        **options: Any,
    ) -> CausalLMOutputWithPast:
        """With one placeholder for each image, and not for each of its tokens, rows grow, padded left."""
        given = (inputs_embeds if input_ids is None else input_ids).shape[1]
        seen = cache.seen if (cache := cache or past_key_values) else 0
        if pixel_values is not None and (found := input_ids == self.config.media_placeholder_token_id).any():
            items = zip(pixel_values.split(grid_thws.prod(1).tolist()), grid_thws.tolist(), strict=True)
            cells = [self.vision_tower(patches, *grid) for patches, grid in items]
            visual = self.mm_projector.post_norm(self.mm_projector.proj(torch.cat(cells)))
            repeats = torch.ones_like(input_ids)
            if found.sum() != len(visual):
                repeats[found] = torch.tensor([len(x) for x in cells]).to(repeats)

            def grown(x: Tensor, fill: int) -> Tensor:
                rows = [row.repeat_interleave(n) for row, n in zip(x[:, -given:], repeats, strict=True)]
                return nn.utils.rnn.pad_sequence(rows, True, fill, padding_side="left")

            attention_mask = grown(torch.ones_like(found) if attention_mask is None else attention_mask, 0)
            labels = None if labels is None else grown(labels.masked_fill(found, -100), -100)
            inputs_embeds = self.get_input_embeddings()(grown(input_ids, 0)).clone()
            inputs_embeds[grown(found, 0)] = visual.to(inputs_embeds)
        elif pixel_values is not None and not seen:
            raise ValueError("pixel_values were given, but input_ids has no media placeholder")
        inputs = input_ids, attention_mask, cache, inputs_embeds, labels, logits_to_keep
        out = self.language_model(*inputs, **options)
        if cache := cache_in(out):
            cache.seen = seen + given  # as the caller counts
        return out


class K31ForConditionalGeneration(K3ForConditionalGeneration):
    config_class = K31Config


class K3PrefixedForCausalLM(K3ForConditionalGeneration):
    """A text-only config whose tensors have the released layout's names."""

    config_class = K3TextConfig
