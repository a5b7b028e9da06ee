"""Tools that a model can call, and how a typed Python function becomes one."""

import inspect
import re
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Protocol, Union, get_args, get_origin, get_type_hints

from megak3.data.conversation import JSON_TYPES, Json
from megak3.errors import ConfigError

NAME = re.compile(r"[\w.-]+")
_SCALARS = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}


class ToolError(Exception):
    """The model's own mistake. It reads the message, and goes on. Any other exception ends its episode."""


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Json
    """A JSON Schema of an object."""
    run: Callable[..., Any]
    """Gets the arguments by name, and gives an observation. It may be async."""

    def __post_init__(self) -> None:
        if not NAME.fullmatch(self.name):
            raise ConfigError(f"the tool's name {self.name!r} must be letters, digits, _, . and - only")

    @property
    def declaration(self) -> Json:
        """As OpenAI's `tools` has it."""
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}

    def check(self, arguments: Json | str) -> None:
        """Raises ToolError unless the arguments have the declared names and types."""
        if isinstance(arguments, str):
            raise ToolError(f"the arguments of {self.name} must be a JSON object")
        if problem := _mismatch(dict(arguments), self.parameters, "arguments"):
            raise ToolError(f"{self.name}: {problem}")


class ToolServer(Protocol):
    """Has tools that are only known once it runs."""

    def tools(self) -> Any:
        """A sequence of `Tool`. It may be async, and is asked at the start of each episode."""


ToolLike = Tool | ToolServer | Callable[..., Any]


def tool(function: Callable[..., Any], name: str | None = None) -> Tool:
    """Its docstring describes the tool, and `Annotated[type, "text"]` a parameter."""
    if not (callable(function) and (name := name or getattr(function, "__name__", None))):
        raise ConfigError(
            f"the tool {function!r:.60} is no function with a name; call it from a typed `def`, "
            "or write a Tool"
        )
    hints = get_type_hints(function, include_extras=True)
    properties, required = {}, []
    for key, parameter in inspect.signature(function).parameters.items():
        if key not in hints or parameter.kind not in (
            parameter.POSITIONAL_OR_KEYWORD,
            parameter.KEYWORD_ONLY,
        ):
            raise ConfigError(f"the parameter {key} of the tool {name} needs a name and a type annotation")
        properties[key] = _schema(hints[key], f"the parameter {key} of the tool {name}")
        required += [key] if parameter.default is parameter.empty else []
    schema = {"type": "object", "properties": properties, "required": required, "additionalProperties": False}
    return Tool(name, inspect.getdoc(function) or "", schema, function)


def _schema(hint: Any, owner: str) -> dict[str, Any]:
    origin, parts = get_origin(hint) or hint, get_args(hint)
    if origin is Annotated:
        texts = [part for part in parts[1:] if isinstance(part, str)]
        return _schema(parts[0], owner) | ({"description": " ".join(texts)} if texts else {})
    if origin in _SCALARS:
        return {"type": _SCALARS[origin]}
    if origin is Literal:
        return {"enum": list(parts)}
    if origin in (Union, types.UnionType):
        return {"anyOf": [_schema(part, owner) for part in parts]}
    if origin in (list, Sequence):
        return {"type": "array"} | ({"items": _schema(parts[0], owner)} if parts else {})
    if origin in (dict, Mapping):
        return {"type": "object"} | ({"additionalProperties": _schema(parts[1], owner)} if parts else {})
    if origin is Any:
        return {}
    raise ConfigError(f"{owner} has the type {hint}, which is not one of JSON's; use those, or write a Tool")


def _mismatch(value: Any, schema: Any, place: str) -> str | None:
    """By the keywords that `_schema` writes. A server checks any others itself."""
    if not isinstance(schema, Mapping):
        return None if schema else f"{place} is not allowed"
    wanted = schema.get("type")
    kinds = {JSON_TYPES[type(value)], _SCALARS.get(type(value))}
    if wanted and kinds.isdisjoint([wanted] if isinstance(wanted, str) else wanted):
        return f"{place} must be of type {wanted}"
    if "enum" in schema and value not in schema["enum"]:
        return f"{place} must be one of {schema['enum']}"
    if "anyOf" in schema and all(problems := [_mismatch(value, x, place) for x in schema["anyOf"]]):
        return ", or ".join(map(str, problems))
    inner = []
    if isinstance(value, list):
        inner = [(item, schema.get("items", True), f"{place}[{n}]") for n, item in enumerate(value)]
    if isinstance(value, dict):
        if missing := [key for key in schema.get("required", ()) if key not in value]:
            return f"{place}.{missing[0]} is missing"
        known, others = schema.get("properties", {}), schema.get("additionalProperties", True)
        others = others or "patternProperties" in schema
        inner = [(item, known.get(key, others), f"{place}.{key}") for key, item in value.items()]
    return next(filter(None, (_mismatch(*each) for each in inner)), None)
