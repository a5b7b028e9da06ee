"""A model is a list of units, of which each pipeline rank keeps its own."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from megak3.errors import ConfigError
from megak3.kernels.packing import Packing
from megak3.layers.base import Size, Unit, is_stock
from megak3.layers.batch import Batch
from megak3.layers.moe import Router
from megak3.layers.terms import HasTerms
from megak3.layers.vision import VisionTower
from megak3.layers.vocabulary import Head
from megak3.model.config import K3Config
from megak3.model.parameters import check_parameters
from megak3.model.placeholders import place_images
from megak3.parallel import Mesh
from megak3.parallel.pipeline.stages import Stages
from megak3.parallel.sharding import Part, freeze, sharding_of


class Model(nn.Module):
    """`units` has them all, and those of other pipeline ranks stay on the meta device for good.

    The vision tower belongs to no stage. Every rank has it, as the first of its `own_units`.
    """

    def __init__(
        self,
        config: K3Config,
        mesh: Mesh,
        units: Sequence[Unit],
        seq_len: int,
        vision: VisionTower | None = None,
    ) -> None:
        super().__init__()
        self.config, self.mesh, self.units = config, mesh, list(units)
        self.vision = vision
        self.check_parameters()
        self.number_routers()
        sizes = [unit.size() for unit in units]
        self.size = sum(sizes, Size())
        costs = [size.training_flops([seq_len]) for size in sizes]
        self.stages = Stages(costs, [unit.closes for unit in units], mesh.layout.pp, mesh.layout.vp)
        self.own_units = nn.ModuleList([vision] if vision else [])
        self.own_units.extend(units[index] for index in self.stages.units_on(mesh.pp.index))
        self.size += Size(parameters=vision.parameter_count() if vision else 0)
        self.frozen_units = 0  # this many, from the first on, need no backward pass; nor does the tower then
        self.forward_only: set[int] = set()  # later units that need none, as no gradient has to pass them
        self.had_moments: list[Part] = []  # frozen, but with optimizer state in version 1 checkpoints
        self.await_weights: Callable[[], None] = lambda: None  # in training, ZeRO's gathers

    @property
    def head(self) -> Head:
        return cast(Head, self.units[-1])

    def named_units(self) -> dict[str, Unit]:
        """All units, under the names that messages and stored labels use."""
        inner = (f"layers.{n // 2}.{'ffn' if n % 2 else 'mixer'}" for n in range(len(self.units) - 2))
        return dict(zip(("embedding", *inner, "head"), self.units, strict=False))

    def custom_units(self) -> dict[int, str]:
        """This rank's units that have a user's code, by index, each with a name for messages."""
        places, found = list(self.named_units()), {}
        for index in self.stages.units_on(self.mesh.pp.index):
            if custom := [module for module in self.units[index].modules() if not is_stock(module)]:
                found[index] = f"{type(custom[0]).__name__}, in {places[index]},"
        return found

    def check_parameters(self) -> None:
        check_parameters({**self.named_units(), "the model": self})

    def number_routers(self) -> list[Router]:
        """Those of all pipeline ranks, in order and without the MTP layer's. Each learns its place."""
        routers = [x for unit in self.units[:-1] for x in unit.modules() if isinstance(x, Router)]
        for number, router in enumerate(routers):
            router.route_index = number
        return routers

    def layers_with_terms(self, *, mtp: bool = True) -> list[HasTerms]:
        """Those of all pipeline ranks, with or without those in the MTP layer."""
        idle = set() if mtp or not self.head.mtp else set(self.head.mtp.modules())
        return [x for unit in self.units for x in unit.modules() if x not in idle and isinstance(x, HasTerms)]

    def needs_backward(self, unit: int) -> bool:
        return unit >= self.frozen_units and unit not in self.forward_only

    def routes_shape(self) -> tuple[int, int]:
        """Of one token's routes: the MoE layers, and the experts that each of them chooses."""
        routers = self.number_routers()
        if len(counts := {x.config.top_k for x in routers}) != 1:
            raise ConfigError("routes need a model with MoE layers, which all have the same top_k")
        return len(routers), counts.pop()

    def check_routes(self, batch: Batch) -> None:
        """For a batch on the host. Its `extras["routes"]`, if it has any, replace the routers' choices.

        They are integers [tokens, MoE layers, top_k], all -1 where a layer should choose for itself.
        """
        if (routes := batch.extras.get("routes")) is None:
            return
        shape = batch.packing.tokens, *self.routes_shape()
        if routes.shape != shape or routes.is_floating_point():
            raise ConfigError(f"routes are {routes.dtype} {tuple(routes.shape)}; expected integers {shape}")
        ranked = np.sort(routes.numpy())
        experts = np.array([x.config.num_experts for x in self.number_routers()])
        given = (ranked[..., 0] >= 0) & (ranked[..., -1] < experts) & np.diff(ranked).all(2)
        if len(wrong := np.argwhere(~given & (ranked != -1).any(2))):
            token, layer = wrong[0]
            raise ConfigError(
                f"routes[{token}, {layer}] is {routes[token, layer].tolist()}; expected different experts "
                f"below {experts[layer]}, or only -1"
            )

    def train_only(self, module: nn.Module) -> None:
        """Freeze all other parameters. Call this while the model is on the meta device."""
        self.check_parameters()
        trained = set(module.parameters())
        self.freeze(parameter for parameter in self.all_parameters() if parameter not in trained)

    def freeze(self, parameters: Iterable[nn.Parameter]) -> None:
        """Call this while the model is on the meta device. Backward then stops where nothing more trains."""
        freeze(parameters)
        owners = [[*unit.parameters()] for unit in self.units]
        owners[0] += self.vision.parameters() if self.vision else ()
        trains = [any(parameter.requires_grad for parameter in own) for own in owners]
        if not any(trains):
            raise ConfigError("every parameter is frozen, so there is nothing to train")
        self.frozen_units = trains.index(True)

    def all_parameters(self) -> list[nn.Parameter]:
        """Those of other pipeline ranks too."""
        return [*dict.fromkeys(p for owner in (self, *self.units) for p in owner.parameters())]

    @contextmanager
    def inference(self) -> Iterator[None]:
        """Run between training steps: on whole weights, with no gradients and no router statistics."""
        self.await_weights()
        was_training = self.training
        try:
            self.eval()
            with torch.no_grad():
                yield
        finally:
            self.train(was_training)

    def parts(self) -> list[Part]:
        """The logical tensors that this rank has a share of, in layer order."""
        return [part for parameter in self.parameters() for part in sharding_of(parameter).parts]

    def training_flops(self, batch: Batch) -> int:
        images = [self.vision.training_flops(x.shown.grid) for x in batch.images] if self.vision else []
        return self.size.training_flops(batch.packing.real_lengths) + sum(images)

    def forward(
        self, input_ids: Tensor, pixel_values: Tensor | None = None, grid_thws: Tensor | None = None
    ) -> Tensor:
        """Logits [B, T, V] for `input_ids` [B, T], each row one document, in a single process.

        `pixel_values` [patches, 3, 14, 14] and `grid_thws` [items, 3] are the released processor's. With one
        placeholder for each item, and not for each visual token, the rows grow; the shorter end in zeros.
        """
        if input_ids.ndim != 2 or not input_ids.numel():
            raise ConfigError(f"input_ids has shape {tuple(input_ids.shape)}; expected [batch, tokens]")
        input_ids = input_ids.to(self.head.weight.device, torch.int64)
        if not 0 <= input_ids.min() <= input_ids.max() < self.config.vocab_size:
            raise ConfigError(f"input_ids must lie in 0 to {self.config.vocab_size - 1}, the vocabulary")
        tokens, lengths, visual = input_ids.flatten(), [input_ids.shape[1]] * len(input_ids), None
        if pixel_values is not None or grid_thws is not None:
            tokens, lengths, visual = place_images(self.vision, input_ids, pixel_values, grid_thws)
        hidden = self.hidden(Batch(tokens, tokens, Packing(lengths, tokens.device), visual=visual))
        rows = nn.utils.rnn.pad_sequence(list(hidden.split(lengths)), batch_first=True)
        return self.head.logits(rows.flatten(0, 1)).unflatten(0, rows.shape[:2])

    def hidden(self, batch: Batch) -> Tensor:
        """The final hidden states, by running all units in turn: without a pipeline."""
        return self.head(self.sources(batch), batch)

    def sources(self, batch: Batch) -> list[Tensor]:
        """What the head reads: the closed blocks, and then the open sum."""
        outputs: dict[int, Tensor] = {}
        for index, unit in enumerate(self.units[:-1]):
            outputs[index] = unit(list(outputs.values()), batch)
            outputs = {source: outputs[source] for source in self.stages.reads(index + 1)}
        return list(outputs.values())
