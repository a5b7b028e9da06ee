"""The one description of a model. Training, loading, conversion and planning all build through it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from megak3.layers.moe import RoutedExperts
from megak3.model.config import K3Config
from megak3.model.k3 import BlockBuilder, build_model, k3_block
from megak3.model.label import Label, label_of
from megak3.model.model import Model
from megak3.parallel import Mesh
from megak3.parallel.sharding import MOMENTS, Part, freeze, sharding_of

Adapt = Callable[[Model], None]


@dataclass(frozen=True)
class Architecture:
    config: K3Config
    block: BlockBuilder = k3_block
    adapt: Adapt | None = None
    """Gets each model that is built, while it is on the meta device."""

    @property
    def is_stock(self) -> bool:
        return self.block is k3_block and not self.adapt

    def build(
        self,
        mesh: Mesh | None = None,
        dtype: torch.dtype = torch.bfloat16,
        *,
        seq_len: int = 8192,
        qat: bool = False,
    ) -> Model:
        """On the meta device. `seq_len` only weighs attention when pipeline stages are balanced."""
        model = build_model(self.config, mesh, dtype=dtype, block=self.block, seq_len=seq_len)
        for layer in (layer for unit in model.units if qat for layer in unit.modules()):
            if isinstance(layer, RoutedExperts):
                layer.enable_qat()
        if self.adapt:
            self.adapt(model)
            model.check_parameters()
            model.number_routers()
        if not self.is_stock:
            for parameter in model.all_parameters():
                # PyTorch's way to freeze leaves the update rule as it was.
                if not parameter.requires_grad and sharding_of(parameter).rule in MOMENTS:
                    freeze([parameter])
                    model.had_moments += sharding_of(parameter).parts
        return model

    def describe(self, mesh: Mesh | None = None) -> tuple[Label, list[Part]]:
        """Its label and tensors. By default as built for one process, so that no layout shows in either."""
        model = self.build(mesh)
        return label_of(model, model if self.is_stock else build_model(self.config, mesh)), model.parts()
