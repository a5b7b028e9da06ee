"""What travels with the weights: the tokenizer, the stop ids, and a source's code and processor files.

A checkpoint keeps them all in its `tokenizer/` folder. Code is copied as bytes, and never run.
"""

import json
from collections.abc import Iterable
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from megak3.checkpoint.files import is_tokenizer_file, patiently, tokenizer_files
from megak3.data.agreement import same_tokenizer, warn
from megak3.data.chat import END
from megak3.data.chat_format import writes_xtml
from megak3.data.pictures import MAX_PATCHES
from megak3.data.template_files import flattened, named_templates
from megak3.data.tokenizer import load_tokenizer
from megak3.data.xtml_template import TEMPLATE
from megak3.errors import CheckpointError, ConfigError, DataError
from megak3.hf.config import stop_ids
from megak3.hf.shards import json_bytes, read_json
from megak3.hf.weights import PEFT_CONFIG, Weights

Files = dict[str, bytes]

GENERATION, OUR_CODE = "generation_config.json", "modeling_megak3.py"
SOURCE_CODE = "megak3_auto_map.json"  # what the source's config.json said of its code; never exported
TOKENIZER_CONFIG, PROCESSOR = "tokenizer_config.json", "preprocessor_config.json"
VOCABULARIES = ("tokenizer.json", "tiktoken.model")
_OTHERS = ("*.py", GENERATION, "*processor*.json", "*.jinja", "LICENSE*", "NOTICE*")
_NOT_APPLIED = {  # transformers' and vLLM's other settings that change the text, by their neutral value
    1: ("repetition_penalty", "encoder_repetition_penalty", "typical_p", "num_beams", "guidance_scale"),
    0: (
        *("presence_penalty", "frequency_penalty", "penalty_alpha", "exponential_decay_length_penalty"),
        *("min_p", "top_h", "epsilon_cutoff", "eta_cutoff", "min_length", "min_new_tokens"),
        *("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "bad_words_ids", "force_words_ids"),
        *("suppress_tokens", "begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id"),
        *("sequence_bias", "logit_bias", "stop_strings", "dola_layers", "watermarking_config"),
    ),
}


def side_files(folder: Path | None) -> Files:
    """Those of a Hugging Face directory, or everything in a checkpoint's or a corpus's folder."""
    if folder is None:
        return {}
    paths, released = tokenizer_files(folder), (folder / "config.json").exists()
    if (folder / PEFT_CONFIG).exists():  # beside the adapter, and a trainer's logs and state
        paths = [path for path in paths if is_tokenizer_file(path.name) or path.name == GENERATION]
    if released:
        paths += [x for x in folder.iterdir() if x.is_file() and any(fnmatch(x.name, p) for p in _OTHERS)]
    named = {path.name: path for path in paths if path.name != OUR_CODE} | named_templates(folder)
    try:
        files = flattened({name: patiently(path, path.read_bytes) for name, path in named.items()})
    except OSError as error:
        raise CheckpointError(f"cannot read {error.filename}: {error.strerror}") from error
    if GENERATION in files:
        try:
            stop_ids(read_json(folder / GENERATION))
        except ConfigError as error:
            raise CheckpointError(f"{folder / GENERATION}: {error}") from None
    if released:
        config = read_json(folder / "config.json")
        text = config.get("text_config") or {}
        stops = stop_ids(config) + stop_ids(text)
        if GENERATION in files or len(set(stops)) > 1:  # K3Config keeps a lone id
            files = with_stops(files, stops)
        modules = [str(name).partition(".")[0] for name in (config.get("auto_map") or {}).values()]
        if modules and all(f"{module}.py" in files for module in modules):
            maps = {"auto_map": config["auto_map"], "text_auto_map": text.get("auto_map")}
            files[SOURCE_CODE] = json_bytes({"version": 1, "model_type": config.get("model_type"), **maps})
    return files


def run_files(
    model: Path | None, corpus: Path | None, stops: Iterable[int], eos: int | None, *, chat: bool = True
) -> Files:
    """The files of the `model` that a run starts from, under those of its corpus.

    `stops` are the ids that end its data, and `eos` is the one in the model's config.
    `chat` says that it learns conversations. Plain text teaches no template, so the model's then stays.
    """
    old, new = side_files(model), side_files(corpus) if corpus != model else {}
    if model and corpus and new and any(name in old for name in VOCABULARIES):
        if not same_tokenizer(model, corpus):  # the old ids mean nothing now
            old = {name: x for name, x in old.items() if not is_tokenizer_file(name) and name != GENERATION}
            eos = None
        else:
            ours, theirs = parsed(new, TOKENIZER_CONFIG), parsed(old, TOKENIZER_CONFIG)
            if not chat and _has_template(old):  # it spells tokens by their roles, so those stay too
                new = {name: x for name, x in new.items() if not name.startswith("chat_template.")}
                kept = {"chat_template", *(key for key in theirs if key.endswith("_token") and theirs[key])}
                ours = {key: x for key, x in ours.items() if key not in kept}
            elif _has_template(new) or (_is_xtml(corpus) and _has_template(old) and not _is_xtml(model)):
                old = {name: x for name, x in old.items() if not name.startswith("chat_template.")}
                theirs.pop("chat_template", None)
            code = {key: theirs[key] for key in ("auto_map", "tokenizer_class") if key in theirs}
            merged = theirs | ours | (code if "auto_map" in code else {})
            if merged != parsed(new, TOKENIZER_CONFIG):
                new[TOKENIZER_CONFIG] = json_bytes(merged)
    files = new | {name: old[name] for name in old if name not in new or name == GENERATION}
    if not stops_in(files):  # whatever the model was pre-trained on, it was documents
        files = with_stops(files, document_end(corpus or model) if eos is None else [eos])
    return with_stops(files, stops)


def _has_template(files: Files) -> bool:
    in_config = "chat_template" in parsed(files, TOKENIZER_CONFIG)
    return in_config or any(name.startswith("chat_template.") for name in files)


def _is_xtml(folder: Path) -> bool:
    """Such conversations need no template, so their corpus may bring none."""
    try:
        return writes_xtml(load_tokenizer(folder))
    except DataError:
        return False


def document_end(folder: Path | None) -> list[int]:
    """The id that ends a document, if there is a tokenizer that we can read."""
    try:
        return [load_tokenizer(folder).eos_id] if folder else []
    except DataError:
        return []


def with_chat_template(files: Files, folder: Path | None) -> Files:
    """A model that has learned XTML gets a template for it, unless its tokenizer brings one, or code."""
    if not folder or "encoding_k3.py" in files:
        return files
    try:
        tokenizer = load_tokenizer(folder)
    except DataError:
        return files
    if tokenizer.chat_templates or tokenizer.specials.get(END.name) not in stops_in(files):
        return files
    return files | {"chat_template.jinja": TEMPLATE.encode()}


def stops_in(files: Files) -> list[int]:
    return stop_ids(parsed(files, GENERATION))


def stops_of(weights: Weights) -> set[int]:
    """The ids at which other programs stop this model."""
    eos = weights.config.eos_token_id
    return {*stops_in(side_files(weights.files_dir)), *([] if eos is None else [eos])}


def sampling_in(files: Files) -> dict[str, Any]:
    """The generation config, with a warning for each setting that our sampler lacks."""
    config = parsed(files, GENERATION)
    if not isinstance(config.get("do_sample"), bool | None):
        raise CheckpointError(f"the model's {GENERATION} needs true or false in do_sample; repair it")
    for neutral, keys in _NOT_APPLIED.items():
        for key in (key for key in keys if config.get(key) not in (None, neutral, [], {})):
            warn(f"The model's {GENERATION} has {key}={config[key]}, which is not applied")
    return config


def patch_limit(files: Files) -> int:
    """Larger images shrink to about this many patches."""
    settings = parsed(files, PROCESSOR).get("media_proc_cfg") or {}
    limit = settings.get("in_patch_limit") if isinstance(settings, dict) else settings
    if limit is not None and not (type(limit) is int and limit > 0):
        raise CheckpointError(
            f"the model's {PROCESSOR} needs a positive integer in media_proc_cfg.in_patch_limit; repair it"
        )
    return limit or MAX_PATCHES


def with_stops(files: Files, stops: Iterable[int]) -> Files:
    """A generation_config.json that has them all keeps its bytes."""
    known = stops_in(files)
    if (wanted := list(dict.fromkeys([*known, *stops]))) == known:
        return files
    return files | {GENERATION: json_bytes(parsed(files, GENERATION) | {"eos_token_id": one_or_all(wanted)})}


def one_or_all(ids: list[int]) -> int | list[int] | None:
    return ids if len(ids) > 1 else next(iter(ids), None)


def parsed(files: Files, name: str) -> dict[str, Any]:
    try:
        return dict(json.loads(files.get(name, b"{}")))
    except (ValueError, TypeError) as error:
        raise CheckpointError(f"the model's {name} is not a JSON object ({error}); repair it") from error
