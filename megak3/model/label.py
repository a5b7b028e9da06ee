"""Says where a model departs from stock K3, in text that is stored with its weights and never executed.

A label describes the built layers and not the function that built them, whose name and module depend on how
the recipe was loaded. It holds the names of classes, hooks and replaced methods, and settings, but no code.
"""

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

from torch import nn

from megak3.errors import CheckpointError
from megak3.layers import Scope
from megak3.layers.base import Size
from megak3.model.config import K3Config
from megak3.model.model import Model
from megak3.parallel import Group, Mesh
from megak3.parallel.sharding import sharding_of

Label = dict[str, str]
"""What is in each place that differs: {"layers.0.mixer.body": "Windowed(size=64)"}. Empty if stock."""

_VERSION = 1
_NO_EFFECT = {
    *vars(nn.Module()),
    "_compiled_call_impl",
    "kind",
    "stages",
    "frozen_units",
    "forward_only",
    "had_moments",
    "route_index",
}


def label_of(model: Model, stock: Model) -> Label:
    """Both must be built for the same mesh, from the same config."""
    label = dict(_departures("", model, stock, model.config))
    pairs = zip_longest(model.named_units().items(), stock.named_units().items(), fillvalue=("", None))
    for (place, unit), (usual_place, usual) in pairs:
        label.update(_departures(place or usual_place, unit, usual, model.config))
    return label


def within(label: Label, config: K3Config) -> Label:
    """Without what it says of an MTP layer or a vision tower, where `config` has none."""
    absent = ("head.mtp",) * (not config.mtp) + ("vision",) * (not config.vision)
    return {place: text for place, text in label.items() if not place.startswith(absent)}


def differences(stored: Label, now: Label) -> str:
    """In words. Empty if there are none."""
    found = [
        f"{place} was {stored.get(place, 'stock K3')} and is now {now.get(place, 'stock K3')}"
        for place in stored | now
        if stored.get(place) != now.get(place)
    ]
    return "; ".join(found[:2]) + (f"; and so on in {len(found) - 2} more place(s)" if found[2:] else "")


def summary(label: Label) -> str:
    (place, text), *others = label.items()
    return f"{place} is {text}" + (f", and {len(others)} more place(s) differ" if others else "")


def label_to_json(label: Label) -> dict[str, Any]:
    return {"version": _VERSION, "departures": label}


def label_from_json(raw: Any, source: Path) -> Label:
    match raw:
        case {"version": version, "departures": dict(label)} if version == _VERSION:
            return label
    raise CheckpointError(
        f"the architecture label in {source} is not of version {_VERSION}; a newer megak3 may read it"
    )


def _departures(
    place: str, module: nn.Module | None, usual: nn.Module | None, config: K3Config
) -> Iterator[tuple[str, str]]:
    if module is None:
        if usual is not None:
            yield place, "absent"
        return
    if not isinstance(module, type(usual)):
        usual = None
    own, expected = _settings(module, config), _settings(usual, config) if usual is not None else {}
    if usual is not None:  # stock layers may have changed places, or share a weight
        expected |= _tensors(usual)
        own |= {name: tensor for name, tensor in _tensors(module).items() if name in expected}
    changed = {name: own.get(name) for name in own | expected if own.get(name) != expected.get(name)}
    if _is_stock(type(module)) and not _is_stock(forward := type(module).forward):
        changed["forward"] = _text(forward)  # replaced on the class, so `usual` has it too
    if changed or type(module) is not type(usual):
        settings = ", ".join(f"{name}={text}" for name, text in sorted(changed.items()))
        yield place or "model", f"{_name(type(module))}({settings})"
    children, usual_children = module._modules, usual._modules if usual is not None else {}
    for name in {**children, **usual_children}:
        if place or name != "own_units":
            inner = f"{place}.{name}" if place else name
            yield from _departures(inner, children.get(name), usual_children.get(name), config)


def _settings(module: nn.Module, config: K3Config) -> dict[str, str]:
    values = {
        name: value
        for cls in reversed(type(module).__mro__)
        if not _is_stock(cls)
        for name, value in vars(cls).items()
        if not (name.startswith("_") or hasattr(value, "__get__"))
    } | vars(module)
    if hooks := [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]:
        values["hooks"] = hooks
    # The config is stored anyway, and a field that a later release adds to it must not change any label.
    sections = {name: section for name, section in vars(config).items() if is_dataclass(section)}
    return {
        name: next((f"model.{key}" for key, x in sections.items() if _same(x, value)), None) or _text(value)
        for name, value in values.items()
        if name not in _NO_EFFECT
        and not (isinstance(module, Model) and name == "units")
        and not isinstance(value, Mesh | Group | Scope | K3Config | Size | nn.Module)
    }


def _same(section: Any, value: Any) -> bool:
    return type(section) is type(value) and section == value


def _tensors(module: nn.Module) -> dict[str, str]:
    return {name: sharding_of(p).parts[0].name for name, p in module._parameters.items() if p is not None}


def _text(value: Any, depth: int = 4) -> str:
    """Like `repr`, but with no address, module name or hash order in it."""
    inner = partial(_text, depth=depth - 1)
    if isinstance(value, Enum):
        return value.name
    if value is None or isinstance(value, bool | int | float | str):
        return str(value)
    if depth and isinstance(value, list | tuple):
        return f"[{', '.join(map(inner, value))}]"
    if depth and isinstance(value, set | frozenset):
        return f"[{', '.join(sorted(map(inner, value)))}]"
    if depth and isinstance(value, Mapping):
        return f"{{{', '.join(sorted(f'{inner(key)}: {inner(x)}' for key, x in value.items()))}}}"
    if depth and isinstance(value, partial):
        return inner(value.func) + inner([*value.args, value.keywords])
    if depth and is_dataclass(value) and not isinstance(value, type):
        given = {f.name: x for f in fields(value) if not _same(f.default, x := getattr(value, f.name))}
        return _name(type(value)) + inner(given)
    return _name(value if hasattr(value, "__name__") else type(value))


def _name(thing: Any) -> str:
    """A recipe's own `KDA` is not ours."""
    ours = str(getattr(thing, "__module__", "")).startswith("megak3.")
    return "megak3." * ours + thing.__name__


def _is_stock(thing: Any) -> bool:
    module = getattr(thing, "__globals__", {}).get("__name__") or getattr(thing, "__module__", "")
    return str(module).partition(".")[0] in ("megak3", "torch", "builtins")
