"""Describes the public names, signatures and flags of whichever megak3 is imported, and finds breaks."""

import ast
import dataclasses
import importlib
import inspect
import json
import pkgutil
import re
import warnings
from pathlib import Path
from unittest import mock

import tyro

from megak3 import cli

POSITIONAL = ("positional", "either")
KINDS = dict(enumerate([*POSITIONAL, "*", "keyword", "**"]))  # by inspect.Parameter.kind


def literal(value):
    """A value as text that neither its module's name nor a new field with a default would change."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        defaults = _field_defaults(type(value))
        given = {field.name: literal(getattr(value, field.name)) for field in dataclasses.fields(value)}
        changed = [f"{name}={text}" for name, text in given.items() if text != defaults.get(name)]
        return f"{type(value).__name__}({', '.join(changed)})"
    if isinstance(value, tuple | list):
        return f"({', '.join(map(literal, value))})"
    if isinstance(value, Path):
        return repr(str(value))
    if inspect.isroutine(value) or inspect.isclass(value):
        return value.__name__
    return type(value).__name__ if " at 0x" in repr(value) else repr(value)


def _field_defaults(cls):
    return {
        field.name: literal(
            field.default_factory() if field.default is dataclasses.MISSING else field.default
        )
        for field in dataclasses.fields(cls)
        if field.default is not dataclasses.MISSING or field.default_factory is not dataclasses.MISSING
    }


def parameters(function):
    """`[kind:]name[=default]` for each parameter; the usual kind, by position or by name, is left out."""
    defaults = _field_defaults(function) if dataclasses.is_dataclass(function) else {}
    words = []
    for name, parameter in inspect.signature(function).parameters.items():
        word = f"{KINDS[parameter.kind]}:{name}".removeprefix("either:")
        if parameter.default is not parameter.empty:
            word += f"={defaults.get(name) or literal(parameter.default)}"
        words.append(word)
    return words


def _split(word):
    head, _, default = word.partition("=")
    kind, _, name = head.rpartition(":")
    return kind or "either", name, default or None


def signature_breaks(old, new):
    """The ways in which a call that fits the parameters `old` can fail, or change, under `new`."""
    old, new = list(map(_split, old)), list(map(_split, new))
    unmatched, breaks = list(new), []
    for place, (kind, name, default) in enumerate(old):
        if kind in POSITIONAL:
            kinds = POSITIONAL if kind == "positional" else ("either",)
            found = [
                p for p in new[place : place + 1] if p[0] in kinds and (kind != "either" or p[1] == name)
            ]
        elif kind == "keyword":
            found = [p for p in new if p[0] in ("either", "keyword") and p[1] == name]
        else:  # a new parameter before *args would take the first of them
            found = [p for p in (new[place : place + 1] if kind == "*" else new) if p[0] == kind]
        if not found:
            breaks.append(f"{name} is gone, has moved or is passed another way")
            continue
        unmatched.remove(found[0])
        if default not in (None, found[0][2]):
            breaks.append(f"{name} defaulted to {default}, now to {found[0][2]}")
    required = [name for kind, name, default in unmatched if default is None and "*" not in kind]
    return breaks + [f"{name} is required" for name in required]


def resolve(name):
    """`module:a.b` as an object. A field or an annotated attribute resolves to None."""
    module, _, path = name.partition(":")
    found = importlib.import_module(module)
    for part in path.split("."):
        declared = any(part in inspect.get_annotations(cls) for cls in getattr(found, "__mro__", ()))
        found = getattr(found, part, None) if declared else getattr(found, part)
    return found


def is_function(value):
    return callable(value) and type(value).__module__ != "typing" and not hasattr(value, "__origin__")


def describe(name):
    """A list of parameters for what is called, text for a constant, and None for what only has to exist."""
    value = resolve(name)
    if not is_function(value):
        return {name: literal(value) if name.split(":")[1].isupper() else None}
    if not inspect.isclass(value):
        return {name: parameters(value)}
    uncalled = issubclass(value, Exception) or getattr(value, "_is_protocol", False)
    entries = {name: None if uncalled else parameters(value)}
    for cls in (cls for cls in value.__mro__ if cls.__module__.startswith("megak3")):
        for member, held in vars(cls).items():
            is_field = member in inspect.get_annotations(cls)
            if (not member.startswith("_") or member in ("__call__", "__len__")) and not is_field:
                called = inspect.isfunction(held) or isinstance(held, classmethod | staticmethod)
                entries[f"{name}.{member}"] = parameters(getattr(value, member)) if called else None
    return entries


def exported_names():
    import megak3

    modules = ["megak3", *(found.name for found in pkgutil.walk_packages(megak3.__path__, "megak3."))]
    public = [module for module in modules if "._" not in module]
    return [f"{m}:{name}" for m in public for name in getattr(importlib.import_module(m), "__all__", ())]


def names_in_examples(checkout):
    """What a checkout's recipes and manual import."""
    lines = [
        line
        for pattern in ("recipes/*.py", "docs/*.md", "README.md")
        for path in checkout.glob(pattern)
        for line in re.findall(r"^from megak3\S* import .*", path.read_text(), re.MULTILINE)
    ]
    imports = [ast.parse(line).body[0] for line in lines]
    return [f"{node.module}:{alias.name}" for node in imports for alias in node.names]


class _Caught(BaseException):
    pass


def flags(command):
    """Each flag of a command, and each positional argument by its place: [values, default]."""
    with mock.patch.object(tyro, "cli", side_effect=_Caught) as parse:
        try:
            cli.main([command, "--help"])
        except _Caught:
            (target,), options = parse.call_args
    with warnings.catch_warnings(action="ignore"):
        parser = tyro.extras.get_parser(target, config=options.get("config"))
    found = {}
    positional = [action for action in parser._actions if not action.option_strings]
    for action in parser._actions:
        text = re.sub(r"\x1b\[[\d;]*m", "", str(action.help or ""))
        default = re.search(r"\(default: (.*)\)\s*$", text, re.DOTALL)
        for flag in action.option_strings or [f"#{positional.index(action)}"]:
            values = (action.metavar or "") if action.option_strings else ""
            # The help of a flag that may be repeated gives no default, even where it may be left out.
            repeated = "" if "(repeatable)" in text and not action.required else None
            found[flag] = [str(values), default[1] if default else repeated]
    return found


def flag_breaks(old, new):
    breaks = [f"{flag} is gone" for flag in old if flag not in new]
    for flag, (values, default) in new.items():
        if flag not in old:
            breaks += [f"{flag} is required"] if default is None else []
            continue
        lost = set(re.findall(r"[\w.-]+", old[flag][0])) - set(re.findall(r"[\w.-]+", values))
        if lost or bool(values) != bool(old[flag][0]):
            breaks.append(f"{flag} took {old[flag][0] or 'no value'}, now {values or 'no value'}")
        if old[flag][1] not in (None, default):
            breaks.append(f"{flag} defaulted to {old[flag][1]}, now to {default}")
    return breaks


def write_snapshot(checkout, path):
    """One entry to a line. The flags that all recipe commands share are stored once."""
    exported = exported_names()
    names = {}
    for name in sorted({*exported, *names_in_examples(checkout)}):
        names |= describe(name)
    commands = {command: flags(command) for command in cli.COMMANDS}
    users = [commands[command] for command in cli.RECIPE_COMMANDS]
    shared = {flag: entry for flag, entry in users[0].items() if all(u.get(flag) == entry for u in users)}
    for command in cli.RECIPE_COMMANDS:
        commands[command] = {flag: entry for flag, entry in commands[command].items() if flag not in shared}
    sections = {
        "names": names,
        "imported but in no __all__": dict.fromkeys(sorted(set(names_in_examples(checkout)) - set(exported))),
        "recipe flags": shared,
    } | {f"megak3 {command}": own for command, own in commands.items()}
    blocks = [
        f'"{title}": {{\n' + ",\n".join(f" {json.dumps(k)}: {json.dumps(v)}" for k, v in held.items()) + "\n}"
        for title, held in sections.items()
    ]
    path.write_text("{\n" + ",\n".join(blocks) + "\n}\n")
