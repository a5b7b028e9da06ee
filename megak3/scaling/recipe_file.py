"""A run as a recipe file. The sweep's own runs and the recipe for a budget are written alike."""

from itertools import groupby
from typing import Any

from megak3.scaling.record import Record, Settings
from megak3.scaling.space import Trial

_TEMPLATE = '''"""{note}"""

from dataclasses import replace
{imports}
from megak3.recipes import load_recipe


def recipe():
    base = load_recipe({base!r})
    return {body}'''


def changes_for(record: Record, trial: Trial, validations: int = 1) -> Settings:
    share = trial.batch // record.space.replicas
    return {
        **record.changes,
        **record.models[trial.width],
        "data.global_batch": trial.batch,
        "data.micro_batch": max(n for n in range(1, min(share, record.micro_batch) + 1) if share % n == 0),
        "optimizer.lr": trial.lr,
        "optimizer.schedule": trial.schedule,
        "optimizer.final_lr": record.space.min_lr / trial.lr,
        "eval.every": -(-trial.steps // validations),
        "eval.batches": -(-record.valid_rows // trial.batch),  # all of the set, whatever the batch
        "steps": trial.steps,
        "seed": trial.seed,
    }


def source(record: Record, trial: Trial, note: str, validations: int = 1) -> str:
    body = _replacing("base", changes_for(record, trial, validations), "    ")
    imports = "from pathlib import Path\n" * ("_dir=Path(" in body)
    return _TEMPLATE.format(note=note, imports=imports, base=record.recipe, body=body)


def _replacing(owner: str, changes: Settings, indent: str) -> str:
    lines = [f"replace(\n{indent}    {owner},"]
    for name, keys in groupby(sorted(changes), key=lambda key: key.partition(".")[0]):
        if name in changes:
            value = _literal(name, changes[name])
        else:
            inner = {key.partition(".")[2]: changes[key] for key in keys}
            value = _replacing(f"{owner}.{name}", inner, f"{indent}    ")
        lines.append(f"    {name}={value},")
    return f"\n{indent}".join([*lines, ")"])


def _literal(name: str, value: Any) -> str:
    """Undoes what run.json's form does to tuples, paths and infinity."""
    if value == "inf":
        return 'float("inf")'
    if name.endswith("_dir") and value:
        return f"Path({value!r})"
    return repr(tuple(value) if isinstance(value, list) else value)
