"""Refuses a user's layer that computes with a weight's own values, and so without its LoRA adapter."""

import sys
import traceback
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from megak3.errors import ConfigError
from megak3.kernels.lora import has_adapter
from megak3.parallel.sharding import sharding_of


class RefuseDirectReads(TorchFunctionMode):
    """The adapter would not train there, and an export, which merges it, would be another model."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name, given = getattr(func, "__name__", ""), [*args, *(kwargs or {}).values()]
        if name.startswith("new_") or name.endswith("_like") or not _has_tensor(result):
            return result
        if name in ("to", "type_as"):  # the other argument only lends its dtype
            given = given[:1]
        flat = (x for each in given for x in (each if isinstance(each, list | tuple) else [each]))
        weight = next((x for x in flat if isinstance(x, Tensor) and has_adapter(x)), None)
        if weight is not None and (place := _users_line()):
            raise ConfigError(
                f"{place} reads {sharding_of(weight).parts[0].name} without its LoRA adapter. Write "
                "`linear(x, weight)`, or read `operand(weight)`, from megak3.kernels.weight. Or name it in "
                "--freeze, so that it gets no adapter"
            )
        return result


def _has_tensor(result: Any) -> bool:
    return any(isinstance(x, Tensor) for x in (result if isinstance(result, list | tuple) else [result]))


def _users_line() -> str | None:
    """Where the call came from, unless from megak3."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__", "")
        if module != __name__ and (package := module.partition(".")[0]) != "torch":
            return None if package == "megak3" else f"{frame.f_code.co_filename}, line {line},"
    return None
