"""Stable LatentMoE: routed experts in a narrow latent space, beside full-width shared experts."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from megak3.errors import ConfigError
from megak3.kernels import qat
from megak3.kernels.activation import Activation
from megak3.kernels.few_experts import are_few, few_experts
from megak3.kernels.linear import linear, shared_input
from megak3.kernels.mxfp4 import BLOCK
from megak3.kernels.norm import rms_norm
from megak3.kernels.packing import Packing
from megak3.kernels.router import BINS, route, weights_at
from megak3.layers.base import Layer, Size, rebuildable
from megak3.layers.batch import Batch
from megak3.layers.config import MoEConfig
from megak3.layers.mlp import DenseMLP
from megak3.layers.scope import Scope
from megak3.parallel.collectives import own_share
from megak3.parallel.expert.compute import Experts
from megak3.parallel.expert.routed import ExpertPhase, run_experts
from megak3.parallel.init import constant
from megak3.parallel.phase import Beside, Chain, Graph, Phase, Tensors
from megak3.parallel.sharding import sharding_of
from megak3.parallel.streams import branch

T = TypeVar("T")


class Router(Layer):
    route_index: int | None = None
    """Its place in a token's routes. The MTP layer's router has none."""

    def __init__(self, config: MoEConfig, scope: Scope) -> None:
        super().__init__()
        self.config, self.sequence, experts = config, scope.mesh.sequence, config.num_experts
        self.weight = scope.matrix("gate", (experts, scope.hidden_size), rule="adamw")
        self.bias = scope.vector("gate.e_score_correction_bias", (experts,), constant(0.0), rule="buffer")
        # Since the last optimizer step: Quantile Balancing's histogram, and the tokens sent to each expert.
        self.histogram = torch.nn.Buffer(torch.empty(experts, BINS, dtype=torch.int32, device="meta"))
        self.load = torch.nn.Buffer(torch.empty(experts, dtype=torch.int32, device="meta"))

    @property
    def balanced(self) -> bool:
        """Whether Quantile Balancing sets the bias. Freezing the bias or the router's matrix stops that."""
        return self.weight.requires_grad and sharding_of(self.bias).rule == "buffer"

    def forward(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        config, counting = self.config, self.training and not batch.replay
        real = self._real(x, batch.packing) if counting else None
        ids, weights = route(
            logits := linear(x, self.weight, wide_output=True),
            self.bias,
            config.top_k,
            renormalize=config.renormalize,
            scale=config.scale,
            histogram=self.histogram if counting else None,
            counted=real,
        )
        if self.route_index is not None:
            if (routes := batch.extras.get("routes")) is not None:
                given = own_share(routes, self.sequence)[:, self.route_index].int()
                ids = given.where(given[:, :1] >= 0, ids)
                weights = weights_at(logits, ids, renormalize=config.renormalize, scale=config.scale)
            if batch.cache:
                batch.cache.routed(self.route_index, ids)
        if real is not None:
            self.load.index_add_(0, ids.flatten(), real[:, None].expand_as(ids).int().flatten())
        return ids, weights

    def _real(self, x: Tensor, row: Packing) -> Tensor:
        if len(real := own_share(row.real, self.sequence)) == len(x):
            return real
        if row.padding:
            raise ConfigError(
                f"a router got {len(x)} rows for this rank's {len(real)} tokens, so it cannot leave the "
                "padding out of its statistics; pass it a batch whose `packing` describes those rows"
            )
        return real.new_ones(len(x))


class RoutedExperts(Layer):
    """Whole experts are spread by ep; tp never splits one."""

    def __init__(self, config: MoEConfig, activation: Activation, scope: Scope) -> None:
        super().__init__()
        self.config, self.activation, self.mesh = config, activation, scope.mesh
        own = scope.share("moe.num_experts", config.num_experts, scope.mesh.ep)
        latent = config.latent_size or scope.hidden_size
        self.gate_up = scope.experts(("w1", "w3"), (config.expert_width, latent), own)
        self.down = scope.experts(("w2",), (latent, config.expert_width), own)

    def forward(
        self, x: Tensor, ids: Tensor, weights: Tensor, meanwhile: Callable[[], T]
    ) -> tuple[Tensor, T]:
        return run_experts(self.rounded(x), ids, weights, self.computation(), self.mesh, meanwhile)

    def computation(self) -> Experts:
        return Experts(self.gate_up, self.down, self.activation, mxfp8=qat.trains_in_mxfp4(self.down))

    def rounded(self, x: Tensor) -> Tensor:
        return qat.round_input(x) if qat.trains_in_mxfp4(self.down) else x

    def enable_qat(self) -> None:
        """Compute with MXFP4 weights and MXFP8 inputs."""
        if any(width % BLOCK for width in self.down.shape[1:]):
            raise ConfigError(
                f"qat needs model.moe.latent_size and model.moe.expert_width to be multiples of {BLOCK}, "
                f"not {self.down.shape[1]} and {self.down.shape[2]}"
            )
        self.activation = qat.RoundedActivation(**vars(self.activation))
        for weight in (self.gate_up, self.down):
            qat.enable_qat(weight)

    def size(self) -> Size:
        one = 3 * self.down[0].numel()
        return Size(self.config.num_experts * one, self.config.top_k * one, self.config.top_k * one)


class LatentMoE(Layer):
    kind = "moe"

    def __init__(self, config: MoEConfig, activation: Activation, scope: Scope) -> None:
        super().__init__()
        self.config, self.eps = config, scope.norm_eps
        self.router = Router(config, scope)
        self.experts = RoutedExperts(config, activation, scope / "experts")
        self.shared = None
        if width := config.num_shared * config.expert_width:
            self.shared = DenseMLP(
                width, activation, scope / "shared_experts", "moe.expert_width × num_shared"
            )
        if latent := config.latent_size:
            self.to_latent = scope.matrix("routed_expert_down_proj", (latent, scope.hidden_size))
            self.from_latent = scope.matrix("routed_expert_up_proj", (scope.hidden_size, latent))
            if config.latent_norm:
                self.norm = scope.norm("routed_expert_norm", latent)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        if batch.cache and self.experts.mesh.ep.size == 1 and self.experts.runs(RoutedExperts):
            return self._generate(x, batch)
        x = shared_input(x)
        y, shared = self.experts(
            *self._route(x, batch), lambda: self.shared(x, batch) if self.shared else None
        )
        return self._merge(y, shared)

    def phases(self, batch: Batch) -> list[Phase]:
        """Route, experts and merge, with the shared experts beside the dispatch. One rank sends nothing."""
        experts = self.experts
        if not (self.runs(LatentMoE) and experts.runs(RoutedExperts)) or experts.mesh.ep.size == 1:
            return super().phases(batch)

        def route(x: Tensor) -> Tensors:
            latent, ids, weights = self._route(shared_input(x), batch)
            return experts.rounded(latent), ids, weights, *([x] if self.shared else [])

        routed: Phase = ExpertPhase(experts.computation(), experts.mesh)
        if self.shared:
            routed = Beside(routed, Chain(self.shared.phases(batch)))
        return [Graph(route), routed, Graph(self._merge)]

    def _generate(self, x: Tensor, batch: Batch) -> Tensor:
        shared = branch(lambda: self.shared(x, batch) if self.shared else None, x.device)
        experts, (latent, ids, weights) = self.experts, self._route(x, batch)
        if are_few(ids, latent, experts.config.num_experts) and (few := experts.computation().for_few_rows()):
            y = few_experts(experts.rounded(latent), ids, weights, *few)
        else:
            y, _ = experts(latent, ids, weights, lambda: None)
        return self._merge(y, shared())

    def _route(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        ids, weights = self.router(x, batch)
        return linear(x, self.to_latent) if self.config.latent_size else x, ids, weights

    def _merge(self, y: Tensor, shared: Tensor | None = None) -> Tensor:
        if self.config.latent_size:
            if self.config.latent_norm:
                y = rebuildable(lambda y: rms_norm(y, self.norm, self.eps), y)
            y = linear(y, self.from_latent)
        return y if shared is None else y + shared
