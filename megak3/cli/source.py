"""What `generate` and `serve` both make of their flags, before any weights are read."""

from collections.abc import Callable
from pathlib import Path

import torch

from megak3.data import Tokenizer, load_tokenizer
from megak3.data.agreement import difference_of, warn
from megak3.engine.launch import pick_device, world_size
from megak3.engine.load import load_share
from megak3.engine.recipe import DType
from megak3.errors import ConfigError, DataError
from megak3.hf import Weights
from megak3.hf.adapter import Merged, is_packed
from megak3.model import Model, k3_block
from megak3.parallel import Layout, Mesh
from megak3.recipes import load_composition


def layout_of(pp: int, tp: int, cp: int) -> Layout:
    if min(pp, tp, cp) < 1:
        raise ConfigError("--pp, --tp and --cp must be at least 1")
    # Lending an expert's weights would cost far more than the few rows of a decoding pass.
    layout = Layout(pp=pp, tp=tp, cp=cp, ep=max(1, world_size() // pp), dispatch="all-to-all")
    if problems := layout.problems(world_size()):
        raise ConfigError("; ".join(problems).replace("layout.", "--"))
    return layout


def tokenizer_of(source: Path, weights: Weights, spec: str | None) -> Tokenizer:
    stored = weights.tokenizer_dir
    if not (chosen := spec or stored):
        raise ConfigError(f"{source} has no tokenizer; name one with --tokenizer")
    tokenizer = load_tokenizer(chosen)
    try:
        problem = spec and stored and difference_of(load_tokenizer(stored), tokenizer)
    except DataError:  # which is a reason to name another
        problem = None
    if problem:
        warn(f"the model's own tokenizer is not --tokenizer {spec}, so its text may be nonsense: {problem}")
    return tokenizer


def loader_of(
    source: Path,
    weights: Weights,
    *,
    draft: int,
    recipe: str | None,
    packed: bool,
    dtype: DType | None,
    device: str,
) -> Callable[[Mesh], Model]:
    if draft and not weights.config.mtp:
        raise ConfigError(f"--draft needs an MTP layer, and {source} has none; see docs/post-training.md")
    block, adapt = load_composition(recipe)
    if not (draft or adapt):  # `adapt` may expect that layer
        weights.drop_mtp()
    if packed and isinstance(weights, Merged):  # an adapter's base stays as it was in training
        if not weights.lora.packed:
            raise ConfigError(
                f"--packed needs MXFP4 experts, and the base of {source} has none; leave it out, "
                "or merge the adapter with `megak3 export --mxfp4`"
            )
    elif packed:
        if block is not k3_block or adapt:
            raise ConfigError("--packed is for stock K3, and --recipe changes the model; leave it out")
        if not is_packed(weights):
            raise ConfigError("--packed needs MXFP4 experts; make them with `megak3 export --mxfp4`")
    name = dtype or ("bfloat16" if pick_device(device).type == "cuda" else "float32")
    return lambda mesh: load_share(weights, mesh, getattr(torch, name), block, adapt, packed=packed)
