"""PEFT's adapter folder, in and out."""

import re
import shutil
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import torch
from torch import Tensor

from megak3.checkpoint.files import (
    is_tokenizer_file,
    new_directory,
    require_vacant,
    tokenizer_files,
    write_durably,
)
from megak3.checkpoint.format import some
from megak3.checkpoint.load import cut
from megak3.data.agreement import warn
from megak3.data.template_files import named_templates
from megak3.errors import CheckpointError, ConfigError
from megak3.hf import names
from megak3.hf.adapter import Merged
from megak3.hf.adapter_base import VERSION, find_base, fingerprint, reference
from megak3.hf.convert import Progress
from megak3.hf.kimi_linear import is_kimi_linear, with_released_names
from megak3.hf.shards import Spec, read_header, read_json, write_file, write_json
from megak3.hf.side_files import GENERATION, VOCABULARIES, run_files, side_files, stops_in, with_stops
from megak3.hf.weights import PEFT_CONFIG, Weights, open_weights
from megak3.layers.lora import factor_name
from megak3.model import LoraConfig
from megak3.model.label import summary
from megak3.model.lora import Target, target_of
from megak3.parallel.sharding import Part, Piece

TENSORS, BASE, FILES = "adapter_model.safetensors", "megak3_base.json", "tokenizer"
_PREFIX = "base_model.model."
# Under these, the same tensors mean something else than W + alpha / rank × B A.
_VARIANTS = ["use_dora", "use_rslora", "use_qalora", "fan_in_fan_out", "layer_replication", "use_bdlora"]
_VARIANTS += ["alora_invocation_tokens", "arrow_config", "kasa_config"]
_GATE_UP, _DOWN = "experts.gate_up_proj", "experts.down_proj"  # in transformers' Kimi Linear
_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # values of init_lora_weights


def export_adapter(
    source: Path,
    out: Path,
    *,
    base: Path | None = None,
    dtype: torch.dtype | None = None,
    mtp: bool = False,
    progress: Progress = lambda done, total: None,
) -> Weights:
    """Write a LoRA run's adapter as PEFT does, by default in float32. Shared factors are repeated."""
    require_vacant(out)
    weights = open_weights(source, base=base)
    if not isinstance(weights, Merged):
        raise ConfigError(f"{source} was not trained with --lora.rank, so it has no adapter to export")
    if weights.label:
        raise ConfigError(f"PEFT cannot build this model, since {summary(weights.label)}; export it merged")
    if not mtp:
        weights.drop_mtp()
    origin = weights.base.origin
    prefix = (
        origin.prefix if origin else names.TEXT_PREFIX * bool(weights.config.vision or weights.config.indexer)
    )
    pairs = {names.stored_name(name, prefix): weights.pair(name) for name in weights.tensors}
    parts = {
        _PREFIX + factor_name(name, which): part
        for name, pair in pairs.items()
        for which, part in zip("AB", pair, strict=False)
    }
    specs = [Spec(name, part.shape, dtype or torch.float32) for name, part in parts.items()]
    total = sum(spec.nbytes for spec in specs)

    def values(spec: Spec) -> Iterator[Tensor]:
        yield weights.factors.rows(parts[spec.name], 0, spec.shape[0], spec.dtype)
        progress(spec.nbytes, total)

    with new_directory(out, total) as folder:
        write_file(folder / TENSORS, specs, values)
        write_json(folder / PEFT_CONFIG, _config(weights, {name: bool(x) for name, x in pairs.items()}))
        write_json(folder / BASE, reference(weights.base, fingerprint(weights.base), out))
        for name, data in side_files(weights.files_dir).items():
            (folder / FILES).mkdir(exist_ok=True)
            write_durably(folder / FILES / name, data)
    return weights


def _config(weights: Merged, adapted: dict[str, bool]) -> dict[str, Any]:
    """A target is the last word of a module's name, or the whole name where that word matches too many."""
    lora, native = weights.lora, is_kimi_linear(weights.config)  # that class has other whole names
    modules = {name.removesuffix(".weight"): has for name, has in adapted.items()}
    others = {module.rpartition(".")[2] for module, has in modules.items() if not (has or native)}
    words = {module: module.rpartition(".")[2] for module, has in modules.items() if has}
    routed = lora.rank_of("experts")
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": str(weights.base.path.resolve()),
        "r": lora.rank,
        "rank_pattern": dict.fromkeys(("w1", "w2", "w3") * (routed not in (0, lora.rank)), routed),
        "lora_alpha": lora.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
        "target_modules": sorted({module if word in others else word for module, word in words.items()}),
    }
    if native and routed:  # it stacks the experts. PEFT stacks their factors, w1's and w3's as one pair
        config["rank_pattern"] |= {_GATE_UP: 2 * routed, _DOWN: routed}
        config |= {"target_parameters": [_GATE_UP, _DOWN], "alpha_pattern": {_GATE_UP: 2 * lora.alpha}}
    return config


def open_adapter(path: Path, given: Path | None) -> Merged:
    raw = read_json(path / PEFT_CONFIG)
    unread = [key for key in _VARIANTS if raw.get(key)] + ["peft_type"] * (raw.get("peft_type") != "LORA")
    unread += ["init_lora_weights"] * (raw.get("init_lora_weights", True) not in _KEEP_THE_BASE)
    if not isinstance(raw.get("lora_alpha"), int | float):
        unread.append("lora_alpha")
    elif raw.get("alpha_pattern") not in (None, {}, {_GATE_UP: 2 * raw["lora_alpha"]}):
        unread.append("alpha_pattern")
    if unread:
        raise CheckpointError(
            f"{path / PEFT_CONFIG} has {unread[0]}={raw.get(unread[0])!r}, and megak3 reads plain LoRA only; "
            "merge it with PEFT's merge_and_unload()"
        )
    named: dict[str, Any] = {"version": VERSION, "path": raw.get("base_model_name_or_path") or "(no path)"}
    named = read_json(path / BASE) if (path / BASE).exists() else named
    base = find_base(path, named, given, [path] * (path / "config.json").exists())
    factors = _Factors(path, base)
    ranks = factors.ranks(base)
    other = {rank for target, found in ranks.items() if target != "experts" for rank in found}
    routed = ranks.get("experts", other)
    if len(other) > 1 or len(routed) != 1:
        raise CheckpointError(
            f"{path} has the ranks {sorted(other | routed)}; megak3 takes one for the routed experts, and "
            "one for all else"
        )
    lora = LoraConfig(min(other or routed), raw["lora_alpha"], tuple(ranks), min(routed))
    return Merged(base, factors, lora)


class _Factors(Weights):
    origin = None

    def __init__(self, path: Path, base: Weights) -> None:
        self.path, self.config, self.label = path, base.config, base.label
        self.files_dir = path / FILES if (path / FILES).is_dir() else None
        has_tokenizer = any(is_tokenizer_file(file.name) for file in tokenizer_files(self.files_dir))
        self.tokenizer_dir = self.files_dir if has_tokenizer else None
        if not path.samefile(base.path):
            self._take_files(base)
        if not (path / TENSORS).exists():
            raise CheckpointError(f"{path} has no {TENSORS}; other formats are not read")
        stored = {name.removeprefix(_PREFIX): x for name, x in read_header(path / TENSORS).items()}
        self._stored = {
            names.logical_name(name): x for name, x in with_released_names(stored, base.config).items()
        }
        self.tensors = {name: Spec(name, x.shape, x.dtype) for name, x in self._stored.items()}

    def _take_files(self, base: Weights) -> None:
        """Trainers save a tokenizer and a generation config beside the adapter. The rest is the base's."""
        below, files = self.files_dir or base.files_dir, None
        beside = [x.name for x in tokenizer_files(self.path)]
        if any((self.path / name).exists() for name in VOCABULARIES):
            files, self.tokenizer_dir = run_files(below, self.path, (), base.config.eos_token_id), self.path
        elif lone := [*filter(is_tokenizer_file, beside), *named_templates(self.path)]:
            warn(f"{self.path / lone[0]} is not read without a vocabulary; save the whole tokenizer there")
        if (self.path / GENERATION).exists():
            files = files or side_files(below)
            files = with_stops(files | {GENERATION: side_files(self.path)[GENERATION]}, stops_in(files))
        if files is None:
            return
        self.files_dir = Path(mkdtemp(prefix="megak3-"))
        weakref.finalize(self, shutil.rmtree, self.files_dir, ignore_errors=True)
        for name, data in files.items():
            (self.files_dir / name).write_bytes(data)

    def ranks(self, base: Weights) -> dict[Target, set[int]]:
        """After making sure that every tensor is one of a pair that fits a matrix of `base`."""
        if indexers := [name for name in self.tensors if names.indexer_layer(name) is not None]:
            raise CheckpointError(
                f"{self.path} adapts the indexer, which takes no adapter in megak3: {some(indexers)}. "
                "Merge it with PEFT's merge_and_unload()"
            )
        if stacked := [x for x in self.tensors if re.search(r"\.experts\.(base_layer\.)?lora_[AB]\.", x)]:
            raise CheckpointError(
                f"{self.path} stacks all experts' factors (target_parameters), which megak3 does not read: "
                f"{some(stacked)}. Merge it with PEFT's merge_and_unload()"
            )
        ranks: dict[Target, set[int]] = {}
        unused = dict(self.tensors)
        for name in dict.fromkeys(re.sub(r"\.lora_[AB]\.weight$", ".weight", x) for x in self.tensors):
            a, b = (self.tensors.get(factor_name(name, which)) for which in "AB")
            target, matrix = target_of(name), base.tensors.get(name)
            if a and b and target and matrix and len(matrix.shape) == len(a.shape) == 2:
                (rows, columns), rank = matrix.shape, a.shape[0]
                if (a.shape, b.shape) == ((rank, columns), (rows, rank)):
                    ranks.setdefault(target, set()).add(rank)
                    del unused[a.name], unused[b.name]
        if unused:
            raise CheckpointError(
                f"{self.path} has tensors that fit no attention, MLP, latent or expert matrix of "
                f"{base.path}: {some(unused)}. Name its own base, or merge it with PEFT's merge_and_unload()"
            )
        return ranks

    def read_into(self, pieces: Iterable[Piece]) -> None:
        for piece in pieces:
            rows = self._stored[piece.part.name].rows(piece.offset[0], len(piece.data))
            piece.data.detach().copy_(cut(rows, (0, *piece.offset[1:]), piece.data.shape))

    def scales(self, part: Part) -> None:
        return None
