"""Opens stored weights as a model, with no optimizer."""

import os
from pathlib import Path

import torch

from megak3.engine.capacity import check_weights_fit
from megak3.hf import Weights, open_weights
from megak3.hf.adapter import Apart, Merged, is_packed
from megak3.model import Architecture, LoraConfig, Model, k3_block
from megak3.model.architecture import Adapt
from megak3.model.k3 import BlockBuilder
from megak3.model.lora import adapt_experts
from megak3.parallel import Mesh
from megak3.parallel.sharding import materialize, pieces_of


def load_model(
    path: str | os.PathLike[str],
    *,
    dtype: torch.dtype | str = torch.float32,
    device: torch.device | str = "cpu",
    block: BlockBuilder = k3_block,
    adapt: Adapt | None = None,
    base: Path | None = None,
) -> Model:
    """Open a run directory, a checkpoint or a Hugging Face directory, in evaluation mode.

    `model(input_ids)` gives the logits. Stored files hold no code, so a model that a recipe composed with
    its own `block`, or changed with `adapt`, needs those functions here too.
    A LoRA run or a PEFT folder brings its base; `base` says where that has moved to.
    """
    dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
    weights = open_weights(os.fspath(path), base=base)
    return load_share(weights, Mesh(device=device), dtype, block, adapt)


def load_share(
    weights: Weights,
    mesh: Mesh,
    dtype: torch.dtype,
    block: BlockBuilder = k3_block,
    adapt: Adapt | None = None,
    *,
    packed: bool = False,
) -> Model:
    """This rank's part of the model. It reads only its own slices.

    With `packed`, a stock model's MXFP4 experts stay so, and are decoded ahead of each GEMM.
    """
    return fill_share(*build_share(weights, mesh, dtype, block, adapt, packed=packed))


def fill_share(model: Model, weights: Weights) -> Model:
    mesh = model.mesh
    check_weights_fit(model)
    materialize(model, mesh.device)
    weights.read_share([piece for parameter in model.parameters() for piece in pieces_of(parameter)], mesh)
    return model.eval()


def build_share(
    weights: Weights,
    mesh: Mesh,
    dtype: torch.dtype,
    block: BlockBuilder,
    adapt: Adapt | None,
    *,
    packed: bool,
) -> tuple[Model, Weights]:
    """`load_share`'s model, still on the meta device, and what fills it."""
    architecture = Architecture(weights.config, block, adapt)
    weights.accept(architecture)
    model = architecture.build(mesh, dtype)
    if isinstance(weights, Merged):  # kept apart, so that nothing is rounded and packed experts stay so
        weights = weights.attach(model)
    elif packed and block is k3_block and not adapt and is_packed(weights):
        weights = Apart(weights, LoraConfig(packed=True))
        adapt_experts(model, weights.lora)
    return model, weights
