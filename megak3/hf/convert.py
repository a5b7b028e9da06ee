"""Export and import. Both hold a few rows of one tensor in memory at a time."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

import torch
from torch import Tensor

from megak3.checkpoint.files import new_directory, require_vacant, row_chunks, write_durably
from megak3.checkpoint.format import describe
from megak3.checkpoint.save import write_checkpoint
from megak3.data.agreement import warn
from megak3.errors import CheckpointError, ConfigError
from megak3.hf import names
from megak3.hf.shards import Spec, write_json, write_tensors
from megak3.hf.side_files import side_files
from megak3.hf.targets import TargetName, dress
from megak3.hf.weights import (
    LABEL_IN_CONFIG,
    LABEL_IN_META,
    SCALES,
    Convention,
    HFWeights,
    Weights,
    open_weights,
    scales_piece,
)
from megak3.kernels.mxfp4 import BLOCK, block_scales, encode
from megak3.model import Architecture, k3_block
from megak3.model.architecture import Adapt
from megak3.model.k3 import BlockBuilder
from megak3.model.label import label_to_json, summary, within
from megak3.parallel.init import constant
from megak3.parallel.sharding import Part, Piece

SHARD_BYTES = 5 * 10**9
_FINITE_SCALE = 252  # the largest under which every MXFP4 value is finite in bfloat16

Progress = Callable[[int, int], None]
"""Called with the bytes just written, and the bytes in all."""


@dataclass(frozen=True, slots=True)
class Output:
    """A tensor that an export writes, and the part that it comes from."""

    spec: Spec
    part: Part
    content: Literal["values", "packed", "scales"] = "values"


def plan_export(
    parts: Iterable[Part], form: Convention, dtype_of: Callable[[str], torch.dtype], mxfp4: bool
) -> list[Output]:
    """The names, shapes and dtypes that an export writes. It needs no weights."""
    outputs = []
    for part in parts:
        name = names.stored_name(part.name, form.prefix)
        if mxfp4 and names.is_routed_expert(part.name):
            rows, columns = part.shape
            if columns % BLOCK:
                raise ConfigError(
                    f"--mxfp4 needs expert widths that are multiples of {BLOCK}, and {part.name} has "
                    f"{columns} columns; export without it"
                )
            packed, scales = names.mxfp4_names(name)
            outputs.append(Output(Spec(packed, (rows, columns // 2), torch.uint8), part, "packed"))
            outputs.append(Output(Spec(scales, (rows, columns // BLOCK), torch.uint8), part, "scales"))
        else:
            shape = form.a_log_shape if names.is_a_log(name) else part.shape
            outputs.append(Output(Spec(name, shape, dtype_of(part.name)), part))
    return outputs


def export_hf(
    source: Path,
    out: Path,
    *,
    dtype: torch.dtype | None = None,
    mxfp4: bool = False,
    mtp: bool = False,
    target: TargetName = "any",
    shard_bytes: int = SHARD_BYTES,
    progress: Progress = lambda done, total: None,
    block: BlockBuilder = k3_block,
    adapt: Adapt | None = None,
    base: Path | None = None,
) -> Weights:
    """Write a Hugging Face directory, and return the weights that it was made from.

    bfloat16 keeps the release's float32 exceptions. With no `dtype`, trained weights take that form, and
    imported ones keep their own. MXFP4 rounds the experts by way of bfloat16, as QAT does.
    A model that a recipe composed needs that recipe's `block` and `adapt`. An adapter is merged.
    """
    require_vacant(out)
    weights = open_weights(source, base=base)
    if mtp and not weights.config.mtp:
        raise ConfigError(f"{source} has no MTP layer; export without --mtp")
    if not (mtp or adapt):  # `adapt` may expect that layer
        weights.drop_mtp()
    label, parts = weights.accept(Architecture(weights.config, block, adapt))
    if not mtp:
        weights.drop_mtp()
    label = weights.label or within(label, weights.config)
    parts = [part for part in parts if part.name in weights.tensors]
    if odd := [
        p.name for p in parts if names.is_a_log(p.name) and p.shape != (weights.config.kda.num_heads,)
    ]:
        raise ConfigError(f"an export pads {odd[0]} as KDA's, so it needs model.kda.num_heads values")

    def dtype_of(name: str) -> torch.dtype:
        if dtype is None and weights.origin:
            return weights.tensors[name].dtype
        return names.released_dtype(name) if dtype in (None, torch.bfloat16) else dtype

    form, config, files = dress(weights, target, dtype_of(parts[0].name), mxfp4)
    outputs = {output.spec.name: output for output in plan_export(parts, form, dtype_of, mxfp4)}
    specs = [output.spec for output in outputs.values()]
    total = sum(spec.nbytes for spec in specs)
    reader = _OutputReader(weights, dtype_of)
    if label:
        config[LABEL_IN_CONFIG] = label_to_json(label)
        warn(
            f"This model is not stock K3: {summary(label)}. Other programs will read the export as stock K3, "
            "and fail or give wrong results; megak3 reads it with --recipe"
        )

    def values(spec: Spec) -> Iterator[Tensor]:
        for rows in reader.rows(outputs[spec.name]):
            yield rows
            progress(rows.nbytes, total)

    with new_directory(out, total) as folder:
        write_tensors(folder, specs, values, shard_bytes)
        write_json(folder / "config.json", config)
        for name, data in files.items():
            write_durably(folder / name, data)
    return weights


def import_hf(source: Path, out: Path, *, progress: Progress = lambda done, total: None) -> Weights:
    """Write a checkpoint that holds weights only, in the source's dtypes, and return the source."""
    require_vacant(out)
    weights = open_weights(source)
    if not isinstance(weights, HFWeights):
        raise CheckpointError(f"{source} is megak3's own format already; every command reads it as it is")
    if weights.label:  # only its recipe knows what tensors it should have, so they are checked when it loads
        parts = [Part(name, spec.shape, constant(0.0)) for name, spec in weights.tensors.items()]
    else:
        parts = weights.accept(Architecture(weights.config))[1]

    def whole(part: Part) -> Piece:
        data = torch.empty(part.shape, dtype=weights.tensors[part.name].dtype, device="meta")
        return Piece(part, (0,) * len(part.shape), data)

    quantised = [part for part in parts if weights.is_mxfp4(part)]
    state = {"weight": [whole(part) for part in parts], SCALES: [scales_piece(p, "meta") for p in quantised]}
    total = sum(piece.data.nbytes for pieces in state.values() for piece in pieces)

    def fetch(kind: str, position: int, first: int, count: int) -> Tensor:
        piece = state[kind][position]
        scales = weights.scales(quantised[position]) if kind == SCALES else None
        if scales is None:
            rows = weights.rows(piece.part, first, count, piece.data.dtype)
        else:
            rows = scales[first : first + count]
        progress(rows.nbytes, total)
        return rows

    with new_directory(out, total) as folder, TemporaryDirectory() as scratch:
        for name, data in side_files(weights.files_dir).items():
            Path(scratch, name).write_bytes(data)
        meta = {"hf_origin": asdict(weights.origin), LABEL_IN_META: label_to_json(weights.label or {})}
        fields = describe(0, weights.config, meta)
        write_checkpoint(folder, state, fetch, fields, Path(scratch))
    return weights


class _OutputReader:
    """Gives an output's rows. A matrix's scales come with its packed values, and wait for their turn."""

    def __init__(self, weights: Weights, dtype_of: Callable[[str], torch.dtype]) -> None:
        self.weights, self.dtype_of = weights, dtype_of
        self.scales: dict[str, list[Tensor]] = {}

    def rows(self, output: Output) -> Iterator[Tensor]:
        part, dtype = output.part, self.dtype_of(output.part.name)
        if output.content == "scales":
            yield from self.scales.pop(part.name)
            return
        known = self.weights.scales(part) if output.content == "packed" else None
        if (
            known is not None
            and known.max() <= _FINITE_SCALE
            and (stored := self.weights.packed(part)) is not None
        ):
            self.scales[part.name] = [known]
            yield stored
            return
        for first, count in row_chunks(part.shape):
            rows = self.weights.rows(part, first, count, dtype)
            if not rows.isfinite().all():
                raise CheckpointError(
                    f"{part.name} in {self.weights.path} has values that are not finite as {dtype}, so "
                    "nothing was exported; name an earlier checkpoint"
                )
            if output.content == "packed":
                rows = rows.bfloat16()
                scales = block_scales(rows) if known is None else known[first : first + count]
                self.scales.setdefault(part.name, []).append(scales)
                rows = encode(rows, scales)
            yield rows
        if names.is_a_log(part.name):
            yield torch.zeros(output.spec.nbytes // dtype.itemsize - part.shape[0], dtype=dtype)
