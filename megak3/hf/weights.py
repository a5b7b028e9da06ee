"""One way to read weights, whether from a run directory, a checkpoint or a Hugging Face directory."""

import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from megak3.checkpoint.choice import checkpoints_in, first_whole, step_of, step_path
from megak3.checkpoint.files import DTYPES, is_tokenizer_file, patiently, row_chunks, tokenizer_files
from megak3.checkpoint.format import MANIFEST, Checkpoint, DamageError, some
from megak3.checkpoint.load import cut, read_checkpoint
from megak3.data.agreement import warn
from megak3.errors import CheckpointError, ConfigError
from megak3.hf import names
from megak3.hf.config import config_from_hf, dsa_layers, in_hf_terms
from megak3.hf.kimi_linear import with_released_names
from megak3.hf.shards import Spec, Stored, find_tensors, read_json
from megak3.kernels import mxfp4
from megak3.model import Architecture, K3Config
from megak3.model.label import Label, differences, label_from_json, summary, within
from megak3.parallel import Mesh
from megak3.parallel.sharding import Part, Piece, Shape
from megak3.paths import require_local

SCALES = "mxfp4_scale"  # the kind under which an import keeps its source's scales, to pack the same bytes
LABEL_IN_META, LABEL_IN_CONFIG = "architecture", "megak3_architecture"
LORA_IN_META, PEFT_CONFIG = "lora", "adapter_config.json"

_NAME_THE_RECIPE = (
    "pass --recipe FILE.py, the one that trained it, to eval, generate and export, "
    "or its block= and adapt= to load_model. "
    "A teacher is built with its student's block"
)


@dataclass(frozen=True)
class Convention:
    """The choices that a Hugging Face directory makes in naming and shaping its tensors."""

    prefix: str
    a_log_shape: Shape
    lists_stops: bool = False
    """`eos_token_id` is a list in config.json."""


class Weights(ABC):
    """Tensors go by their text-only names, with `A_log` unpadded and MXFP4 decoded."""

    path: Path
    config: K3Config
    tokenizer_dir: Path | None
    files_dir: Path | None = None
    """Where the side files lie. That is `tokenizer_dir`, if a tokenizer is among them."""
    tensors: dict[str, Spec]
    origin: Convention | None
    """The form that imported weights came in, which an export repeats. None for trained ones."""
    label: Label | None = None
    """Where the model that they belong to departs from stock K3. None if that was not recorded."""

    def accept(self, architecture: Architecture) -> tuple[Label, list[Part]]:
        """Describe `architecture`, after making sure that it can stand for the stored model.

        Stock K3 never stands for another. Any other difference is a warning: a class may have been renamed.
        """
        label, parts = architecture.describe()
        advice = ""
        if self.label and not label:
            advice = f"{self.path} is not stock K3: {summary(self.label)}. To build it, {_NAME_THE_RECIPE}"
        try:
            self.check(parts)
        except CheckpointError as error:
            if self.label is None:
                advice = f"If a recipe composed this model, {_NAME_THE_RECIPE}"
            raise CheckpointError(
                f"{advice or differences(self.label or {}, label)}\n{error}".strip()
            ) from None
        if advice:
            raise CheckpointError(advice)
        self.compare(label)
        return label, parts

    def compare(self, label: Label) -> None:
        """Warn unless the weights are known to belong to a model with this label."""
        if self.label is None:
            warn(unlabelled(self.path, label))
        elif changes := differences(self.label, within(label, self.config)):
            warn(f"{self.path} was trained as another architecture: {changes}")

    def check(self, parts: Iterable[Part]) -> None:
        """Refuse anything but exactly these tensors, in these shapes."""
        shapes = {part.name: part.shape for part in parts}
        problems = {
            "missing": [name for name in shapes if name not in self.tensors],
            "unused": [name for name in self.tensors if name not in shapes],
            "wrong shape": [
                f"{name} is {list(spec.shape)}, not {list(shapes[name])}"
                for name, spec in self.tensors.items()
                if spec.shape != shapes.get(name, spec.shape)
            ],
        }
        if details := "".join(f"\n  {kind}: {some(found)}" for kind, found in problems.items() if found):
            raise CheckpointError(f"the tensors in {self.path} do not match the model:{details}")

    def drop_mtp(self) -> None:
        """Go on as if there were no MTP layer."""
        if self.config.mtp:
            layer = f"model.layers.{self.config.num_layers}."
            self.tensors = {name: spec for name, spec in self.tensors.items() if not name.startswith(layer)}
            indexer = replace(self.config.indexer, mtp=False)
            self.config = replace(self.config, mtp=False, draft=False, mtp_normed=False, indexer=indexer)
            self.label = self.label and within(self.label, self.config)

    @abstractmethod
    def read_into(self, pieces: Iterable[Piece]) -> None:
        """Fill the pieces, converting dtype and device. No other rank takes part."""

    def read_share(self, pieces: Sequence[Piece], mesh: Mesh) -> None:
        """`read_into`, called by all ranks, which then have read the same weights."""
        self.read_into(pieces)

    @abstractmethod
    def scales(self, part: Part) -> Tensor | None:
        """The MXFP4 scales that this tensor came with, if any."""

    def packed(self, part: Part) -> Tensor | None:
        """The bytes that go with `scales`, if this tensor is stored that way."""
        return None

    def rows(self, part: Part, first: int, count: int, dtype: torch.dtype) -> Tensor:
        data = torch.empty((count, *part.shape[1:]), dtype=dtype)
        self.read_into([Piece(part, (first, *(0 for _ in part.shape[1:])), data)])
        return data


def unlabelled(path: Path, label: Label) -> str:
    taken = "the recipe's" if label else "stock K3"
    return f"{path} does not record its block; taking it to be {taken}"


def open_weights(path: Path | str, *, verify: bool | None = None, base: Path | None = None) -> Weights:
    """Open a run directory (its newest good checkpoint), a checkpoint or a Hugging Face directory.

    `verify` reads all of a run's checkpoint now, to see that it is good. A lone process does by default.
    Without it, `read_share` finds any damage, and all ranks turn to an older checkpoint together.
    A LoRA run or a PEFT folder reads as merged with its base; `base` says where that has moved to.
    """
    from megak3.hf import adapter, peft  # they are kinds of `Weights`

    path = Path(path)
    if patiently(path, (path / PEFT_CONFIG).exists):
        return peft.open_adapter(path, base)
    weights = open_stored(path, verify=verify)
    if isinstance(weights, CheckpointWeights) and LORA_IN_META in weights.checkpoint.meta:
        checkpoint = weights.checkpoint
        return adapter.Merged(adapter.base_of(checkpoint, base), weights, adapter.settings_in(checkpoint))
    if base:
        raise ConfigError(f"{path} is no adapter, so it has no base; leave {base} out")
    return weights


def open_stored(path: Path, *, verify: bool | None = None) -> Weights:
    """The tensors that `path` itself holds."""
    require_local(path, "the source")

    def has(name: str) -> bool:
        return patiently(path, (path / name).exists)

    if not patiently(path, path.is_dir):
        raise CheckpointError(f"{path} is not a directory" if path.exists() else f"{path} does not exist")
    if has(MANIFEST):
        return CheckpointWeights(Checkpoint(path))
    if paths := checkpoints_in(path):
        alone = os.environ.get("WORLD_SIZE", "1") == "1" and not torch.distributed.is_initialized()
        return RunWeights(path, paths, alone if verify is None else verify)
    if has("config.json"):
        return HFWeights(path)
    raise CheckpointError(
        f"{path} holds no weights: expected a run directory with a checkpoint, a checkpoint ({MANIFEST}) "
        "or a Hugging Face directory (config.json)"
    )


class CheckpointWeights(Weights):
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.config = checkpoint, checkpoint.config
        self._locate()
        index = checkpoint.index("weight")
        self.tensors = {name: Spec(name, tuple(e.shape), DTYPES[e.dtype]) for name, e in index.items()}
        origin = checkpoint.meta.get("hf_origin")
        self.origin = Convention(**origin | {"a_log_shape": tuple(origin["a_log_shape"])}) if origin else None
        if LABEL_IN_META in checkpoint.meta:
            self.label = label_from_json(checkpoint.meta[LABEL_IN_META], self.path)
        elif origin:
            self.label = {}

    def _locate(self) -> None:
        self.path, self.files_dir = self.checkpoint.path, self.checkpoint.tokenizer_dir
        self.tokenizer_dir = _with_tokenizer(self.files_dir)

    def read_into(self, pieces: Iterable[Piece]) -> None:
        read_checkpoint(self.checkpoint, {"weight": list(pieces)})

    def scales(self, part: Part) -> Tensor | None:
        if not self.checkpoint.entry(SCALES, part.name):
            return None
        piece = scales_piece(part, "cpu")
        read_checkpoint(self.checkpoint, {SCALES: [piece]})
        return piece.data


class RunWeights(CheckpointWeights):
    """The newest good checkpoint of a run, which may still be training."""

    def __init__(self, run: Path, paths: Sequence[Path], verify: bool) -> None:
        self.run = run
        while True:
            checkpoint = first_whole(run, paths, verify=verify)
            try:
                super().__init__(checkpoint)
                return
            except DamageError as error:
                if not (paths := paths[paths.index(checkpoint.path) + 1 :]):
                    raise
                warn(f"{error}; trying the one before")

    def read_share(self, pieces: Sequence[Piece], mesh: Mesh) -> None:
        def least(value: int) -> int:
            tensor = torch.tensor([value], device=mesh.device)
            if mesh.world.handle:
                mesh.world.all_reduce(tensor, "min").wait()
            return int(tensor)

        step = least(self.checkpoint.step)
        while not least(self._read_step(step, pieces)):
            older = [step_of(path) for path in checkpoints_in(self.run) if step_of(path) < step]
            if (step := least(max(older, default=-1))) < 0:
                raise CheckpointError(
                    f"{self.run} has no whole checkpoint; restore one, or name another source"
                )
            warn(f"using {step_path(self.run, step)}")

    def _read_step(self, step: int, pieces: Sequence[Piece]) -> bool:
        try:
            if step != self.checkpoint.step:  # a run's checkpoints all have the same tensors
                self.checkpoint = Checkpoint(step_path(self.run, step))
                self._locate()
            self.read_into(pieces)
        except DamageError as error:
            logging.getLogger("megak3").warning("%s", error)
            return False
        return True


class HFWeights(Weights):
    origin: Convention

    def __init__(self, path: Path) -> None:
        self.path = path
        raw = read_json(path / "config.json")
        self.label = label_from_json(raw[LABEL_IN_CONFIG], path) if LABEL_IN_CONFIG in raw else {}
        try:
            self.config = config_from_hf(raw)
        except ConfigError as error:
            raise ConfigError(f"{path / 'config.json'}: {in_hf_terms(str(error))}") from error
        self.files_dir, self.tokenizer_dir = path, _with_tokenizer(path)
        self.tensors = {}
        self._values: dict[str, Stored] = {}
        self._scales: dict[str, Stored] = {}
        stored = with_released_names(find_tensors(path), self.config)
        prefix = names.TEXT_PREFIX if any(name.startswith(names.TEXT_PREFIX) for name in stored) else ""
        a_log = next((stored[name].shape for name in stored if names.is_a_log(name)), ())
        self.origin = Convention(prefix, a_log, isinstance(raw.get("eos_token_id"), list))
        for name in [name.removesuffix("_packed") for name in stored if name.endswith("_packed")]:
            self._add_mxfp4(name, *(stored.pop(key, None) for key in names.mxfp4_names(name)))
        for name, values in stored.items():
            if not values.dtype.is_floating_point and not name.endswith("_scale"):
                raise CheckpointError(f"{name} in {values.path} is {values.dtype}; expected floating point")
            if names.is_a_log(name):
                values = self._per_head(name, values)
            self._add(name, values, values.shape, values.dtype)
        if not self.label:
            self._check_indexers()

    def read_into(self, pieces: Iterable[Piece]) -> None:
        for piece in pieces:
            name, shape = piece.part.name, piece.part.shape
            if name not in self.tensors or self.tensors[name].shape != shape:
                raise CheckpointError(f"{self.path} has no {name} of shape {list(shape)}")
            for first, count in row_chunks((len(piece.data), *shape[1:])):
                rows = self._values[name].rows(piece.offset[0] + first, count)
                if name in self._scales:
                    rows = mxfp4.decode(rows, self._scales[name].rows(piece.offset[0] + first, count))
                target = piece.data.detach()[first : first + count]
                target.copy_(cut(rows, (0, *piece.offset[1:]), target.shape))

    def is_mxfp4(self, part: Part) -> bool:
        return part.name in self._scales

    def packed(self, part: Part) -> Tensor | None:
        return self._values[part.name].rows(0, part.shape[0]) if self.is_mxfp4(part) else None

    def scales(self, part: Part) -> Tensor | None:
        return self._scales[part.name].rows(0, part.shape[0]) if self.is_mxfp4(part) else None

    def _add(self, stored_name: str, values: Stored, shape: Shape, dtype: torch.dtype) -> None:
        name = names.logical_name(stored_name)
        if name in self.tensors:
            raise CheckpointError(f"{self.path} holds {name} in two forms; remove one")
        self.tensors[name], self._values[name] = Spec(name, shape, dtype), values

    def _add_mxfp4(self, name: str, packed: Stored | None, scales: Stored | None) -> None:
        packed_name, scale_name = names.mxfp4_names(name)
        if packed is None or scales is None:
            raise CheckpointError(f"{self.path} has {packed_name}, but {scale_name} is missing")
        fits = len(scales.shape) == 2 and packed.shape == (
            scales.shape[0],
            scales.shape[1] * mxfp4.BLOCK // 2,
        )
        if not fits or {packed.dtype, scales.dtype} != {torch.uint8}:
            raise CheckpointError(
                f"{packed_name} and {scale_name} in {self.path} must be U8 [m, 16n] and [m, n]"
            )
        self._add(name, packed, (packed.shape[0], 2 * packed.shape[1]), torch.bfloat16)
        self._scales[names.logical_name(name)] = scales

    def _check_indexers(self) -> None:
        """Now, since a recipe may add indexers: stored ones must not pass for its own, nor the reverse."""
        named = dsa_layers(self.config)
        stored = sorted({n + 1 for name in self.tensors if (n := names.indexer_layer(name)) is not None})
        if stored != named:
            said = f"dsa_config.dsa_layers is {named}" if named else "it has no dsa_config"
            raise CheckpointError(
                f"{self.path} has self_attn.indexer tensors in "
                f"{f'layers {stored}, counted from 1' if stored else 'no layer'}, but in config.json {said}; "
                "use the config.json that came with these weights"
            )

    def _per_head(self, name: str, values: Stored) -> Stored:
        """`A_log` without its zero padding, or the older Kimi Linear's extra dimensions."""
        heads = self.config.kda.num_heads
        if len(values.shape) == 1 and values.shape[0] > heads:
            if values.rows(heads, values.shape[0] - heads).any():
                raise CheckpointError(f"{name} in {values.path} has non-zero values after its {heads} heads")
        elif values.shape != (1, 1, heads, 1):
            return values
        return values._replace(shape=(heads,))


def _with_tokenizer(folder: Path | None) -> Path | None:
    return folder if any(is_tokenizer_file(path.name) for path in tokenizer_files(folder)) else None


def scales_piece(part: Part, device: str) -> Piece:
    """Room for all the MXFP4 scales of a matrix."""
    shape = (part.shape[0], part.shape[1] // mxfp4.BLOCK)
    return Piece(
        Part(part.name, shape, part.init), (0, 0), torch.empty(shape, dtype=torch.uint8, device=device)
    )
