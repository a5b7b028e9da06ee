"""A base and its LoRA adapter as a source of weights: merged, or apart for a model that has adapters."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megak3.checkpoint.files import row_chunks
from megak3.checkpoint.format import Checkpoint, some
from megak3.checkpoint.load import cut
from megak3.data.agreement import warn
from megak3.errors import ConfigError
from megak3.hf import names
from megak3.hf.adapter_base import find_base, fingerprint, part_of, reference
from megak3.hf.shards import Spec
from megak3.hf.weights import LORA_IN_META, SCALES, CheckpointWeights, HFWeights, Weights
from megak3.kernels import mxfp4
from megak3.layers.lora import factor_name, shared_name
from megak3.model import LoraConfig, Model
from megak3.model.lora import add_adapters
from megak3.parallel import Mesh
from megak3.parallel.sharding import Part, Piece, sharding_of

SETTINGS = ("rank", "alpha", "targets", "expert_rank", "share_latent")  # those that stored factors depend on


class Merged(Weights):
    """Reads as the model that base and adapter make together. `factors` has the adapter's own tensors."""

    origin = None

    def __init__(self, base: Weights, factors: Weights, lora: LoraConfig) -> None:
        self.base, self.factors, self.lora = base, factors, replace(lora, packed=is_packed(base))
        self.path, self.config, self.label = factors.path, base.config, factors.label
        self.tensors = base.tensors
        self.tokenizer_dir = factors.tokenizer_dir or base.tokenizer_dir
        self.files_dir = factors.files_dir or base.files_dir

    def pair(self, name: str) -> list[Part]:
        """A and B, if that matrix has an adapter."""
        own = [factor_name(name, which) for which in "AB"]
        found = (x if x in self.factors.tensors else shared_name(x) for x in own)
        return [part_of(self.factors, x) for x in found if x in self.factors.tensors]

    def update(self, piece: Piece, dtype: torch.dtype) -> Tensor:
        """What the adapter adds to this box of an adapted matrix."""
        (a, b), (top, left), (rows, columns) = self.pair(piece.part.name), piece.offset, piece.data.shape
        low = self.factors.rows(a, 0, a.shape[0], dtype)[:, left : left + columns]
        return self.factors.rows(b, top, rows, dtype) @ (low * (self.lora.alpha / len(low)))

    def read_into(self, pieces: Iterable[Piece]) -> None:
        for piece in pieces:
            if not self.pair(piece.part.name):
                self.base.read_into([piece])
                continue
            exact = torch.empty(piece.data.shape, dtype=torch.promote_types(piece.data.dtype, torch.float32))
            self.base.read_into([replace(piece, data=exact)])
            piece.data.detach().copy_(exact.add_(self.update(piece, exact.dtype)))

    def scales(self, part: Part) -> Tensor | None:
        """A block keeps the base's scale until a value rounds past 6: any other would move all 32 values."""
        if (scales := self.base.scales(part)) is None or not self.pair(part.name):
            return scales
        merged = (self.rows(part, *chunk, torch.float32) for chunk in row_chunks(part.shape))
        return scales.maximum(torch.cat([mxfp4.block_scales(rows * 6 / 7) for rows in merged]))

    def packed(self, part: Part) -> Tensor | None:
        return None if self.pair(part.name) else self.base.packed(part)

    def attach(self, model: Model) -> "Apart":
        """Give `model`, on the meta device, these adapters. Returns what fills it."""
        add_adapters(model, self.lora)
        weights = Apart(self.base, self.lora, self)
        weights.check_places(model)
        return weights


class Apart(Weights):
    """The base as it is stored, with packed experts under their two names, and the factors of `start`."""

    origin = None

    def __init__(self, base: Weights, lora: LoraConfig, start: Merged | None = None) -> None:
        self.base, self.lora, self.factors = base, lora, start.factors if start else None
        source = start or base
        self.path, self.config, self.label = source.path, source.config, source.label
        self.tokenizer_dir, self.files_dir = source.tokenizer_dir, source.files_dir
        self.tensors = base.tensors | (self.factors.tensors if self.factors else {})
        for name in filter(names.is_routed_expert, base.tensors if lora.packed else ()):
            rows, columns = base.tensors[name].shape
            for stored, per_byte in zip(names.mxfp4_names(name), (2, mxfp4.BLOCK), strict=True):
                self.tensors[stored] = Spec(stored, (rows, columns // per_byte), torch.uint8)

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.base)

    def meta(self, folder: Path) -> dict[str, Any]:
        """For a checkpoint in `folder`."""
        settings = {name: getattr(self.lora, name) for name in SETTINGS}
        return {LORA_IN_META: {"settings": settings, "base": reference(self.base, self.fingerprint, folder)}}

    def check_places(self, model: Model) -> None:
        """Every stored factor must have a place. The MTP layer's may go, since it only drafts."""
        places = {shared_name(x.name) for p in model.all_parameters() for x in sharding_of(p).parts}
        lost = [x for x in (self.factors.tensors if self.factors else ()) if shared_name(x) not in places]
        mtp = f"model.layers.{model.config.num_layers}."
        if needed := [x for x in lost if not x.startswith(mtp)]:
            raise ConfigError(
                f"{self.path} has adapters for matrices that this recipe's freeze or adapt leaves without "
                f"one: {some(needed)}. Do not freeze those, or start from the merged `megak3 export`"
            )
        if lost and model.head.mtp:
            warn(
                f"The MTP layer is frozen here, so its adapters in {self.path} are left out: it is the base's"
            )

    def read_into(self, pieces: Iterable[Piece]) -> None:
        factors = self._read_base(pieces)
        if self.factors:
            self.factors.read_into(factors)

    def read_share(self, pieces: Sequence[Piece], mesh: Mesh) -> None:
        factors = self._read_base(pieces)
        if self.factors:
            self.factors.read_share(factors, mesh)

    def scales(self, part: Part) -> Tensor | None:
        return self.base.scales(part)

    def _read_base(self, pieces: Iterable[Piece]) -> list[Piece]:
        """Returns the stored factors' pieces. Others become zeros, and so change nothing."""
        plain, factors = [], []
        for piece in pieces:
            if (name := piece.part.name) in self.base.tensors:
                plain.append(piece)
            elif piece.data.dtype == torch.uint8:
                piece.data.copy_(cut(self._packed(name, piece.data.device), piece.offset, piece.data.shape))
            elif name in self.tensors:
                factors.append(piece)
            else:
                piece.data.zero_()
        self.base.read_into(plain)
        return factors

    def _packed(self, stored: str, device: torch.device) -> Any:
        name, _, kind = stored.rpartition("_")
        part = part_of(self.base, name)
        if kind == "packed" and (packed := self.base.packed(part)) is not None:
            return packed
        scales: Any = self.base.scales(part)
        if kind == "scale":
            return scales
        values = self.base.rows(part, 0, part.shape[0], torch.bfloat16)  # an import holds them decoded
        return mxfp4.encode(values.to(device), scales.to(device))


def is_packed(base: Weights) -> bool:
    """Whether all its routed experts came as MXFP4."""
    experts = [name for name in base.tensors if names.is_routed_expert(name)]
    if isinstance(base, CheckpointWeights):
        return bool(experts) and all(base.checkpoint.entry(SCALES, name) for name in experts)
    return (
        bool(experts)
        and isinstance(base, HFWeights)
        and all(base.is_mxfp4(part_of(base, x)) for x in experts)
    )


def settings_in(checkpoint: Checkpoint) -> LoraConfig:
    settings = checkpoint.meta[LORA_IN_META]["settings"]
    return LoraConfig(**settings | {"targets": tuple(settings["targets"])})


def base_of(checkpoint: Checkpoint, given: Path | None, also: Iterable[Path] = ()) -> Weights:
    return find_base(checkpoint.path, checkpoint.meta[LORA_IN_META]["base"], given, also)
