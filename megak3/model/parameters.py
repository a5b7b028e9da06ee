"""Refuses tensors that initialisation, ZeRO and checkpoints could not handle."""

from collections.abc import Iterator, Mapping

from torch import nn

from megak3.errors import ConfigError
from megak3.layers import Layer
from megak3.layers.base import is_stock
from megak3.layers.moe import Router
from megak3.parallel.sharding import sharding_of


def check_parameters(units: Mapping[str, nn.Module]) -> None:
    """Every parameter must come from a `Scope`, under names of its own."""
    owners: dict[str, tuple[str, str]] = {}
    seen: set[nn.Parameter] = set()

    def describe(place: str, path: str) -> str:
        return f"{_attribute(units[place], path)} in {place}"

    for place, unit in units.items():
        for path, parameter in unit.named_parameters():
            if parameter in seen:
                continue
            seen.add(parameter)
            if "sharding" not in vars(parameter):
                raise ConfigError(
                    f"{describe(place, path)} was not made by a Scope, so it has no stored name, sharding or "
                    'initial value. In place of nn.Linear, write `self.proj = scope.matrix("proj", (outputs, '
                    "inputs))` and call `linear(x, self.proj)`, from megak3.kernels.linear. For a norm's "
                    'gain, a bias or another small nn.Parameter, write `scope.vector("name", shape, init)`'
                )
            for part in sharding_of(parameter).parts:
                if part.name in owners:
                    raise ConfigError(
                        f"{describe(*owners[part.name])} and {describe(place, path)} are both named "
                        f'{part.name}; give one another name, or its layer a scope of its own: scope / "name"'
                    )
                owners[part.name] = place, path
        for path, buffer in unit.named_buffers():
            if not buffer.is_meta and buffer.any():
                raise ConfigError(
                    f"{describe(place, path)} is a buffer with values, but buffers start as zeros and are "
                    'not stored. Compute it in forward, or write `scope.vector(..., rule="frozen")`'
                )


def check_owners(units: Mapping[str, nn.Module], *, pipelined: bool) -> None:
    """For training, where one unit's buckets hold each parameter, and reduce its gradient after that unit."""
    owners: dict[nn.Parameter, str] = {}
    for place, unit in units.items():
        for path, parameter in unit.named_parameters():
            if (owner := owners.setdefault(parameter, place)) != place:
                raise ConfigError(
                    f"{_attribute(unit, path)} in {place} is also a parameter of {owner}. Only one mixer or "
                    "feed-forward layer can train a weight, so give each its own, from its scope"
                )
    order = list(units)
    for place, unit in units.items():
        for holder, parameter in _unregistered(unit):
            if (found := owners.get(parameter)) is None and parameter.is_meta:
                raise ConfigError(
                    f"{holder} in {place} hides {sharding_of(parameter).parts[0].name} from PyTorch, so that "
                    "would get no values; use an nn.ParameterList or an nn.ModuleList"
                )
            if found and found != place and (pipelined or order.index(found) > order.index(place)):
                raise ConfigError(
                    f"{holder} in {place} holds a parameter of {found}, which is a later layer or may lie on "
                    "another pipeline rank; give each its own weight, from its scope"
                )


def unsaved_buffers(units: Mapping[str, nn.Module]) -> list[str]:
    """Those of a user's that PyTorch would store, and checkpoints do not."""
    return [
        f"{type(module).__name__}.{name} in {place}"
        for place, unit in units.items()
        for module in unit.modules()
        if not type(module).__module__.startswith("megak3.") and not isinstance(module, Router)
        for name, _ in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    ]


def _unregistered(unit: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    """The parameters in the plain lists, tuples and dictionaries of a user's modules."""
    for module in (module for module in unit.modules() if not is_stock(module)):
        for name in sorted(vars(module).keys() - vars(nn.Module()).keys()):
            for parameter in _inside(vars(module)[name]):
                if "sharding" in vars(parameter):
                    yield f"{type(module).__name__}.{name}", parameter


def _inside(value: object, depth: int = 3) -> Iterator[nn.Parameter]:
    if isinstance(value, nn.Parameter):
        yield value
    elif isinstance(value, nn.Module):
        yield from value.parameters()
    elif depth and isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _inside(item, depth - 1)


def _attribute(unit: nn.Module, path: str) -> str:
    """From the innermost of the `Layer`s that hold it: `Mine.proj.weight (Linear)`."""
    words = path.split(".")
    holders = [unit.get_submodule(".".join(words[:n])) for n in range(len(words))]
    start = max((n for n, holder in enumerate(holders) if isinstance(holder, Layer)), default=0)
    plain = f" ({type(holders[-1]).__name__})" if start < len(words) - 1 else ""
    return ".".join([type(holders[start]).__name__, *words[start:]]) + plain
