"""Parses `RECIPE [flags]`, where the recipe gives the default of every flag."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Annotated, Any, TypeVar

import tyro

from megak3.cli.guards import check_paths
from megak3.data.agreement import warn
from megak3.engine.recipe import CODE_FIELDS, Recipe
from megak3.errors import ConfigError
from megak3.layers import IndexerConfig
from megak3.recipes import BUILT_IN, load_recipe

Options = TypeVar("Options")
_FROM_THE_SOURCE = re.compile(
    r"--model\.(?!(mtp|draft|no[-_]draft|mla\.wide.output)$|indexer\.|vision)[\w.-]+"
)


def parse(command: str, options: type[Options], argv: Sequence[str]) -> tuple[Recipe, Options]:
    """`options` is a dataclass of the command's own flags; its docstring is the command's help."""
    named = bool(argv) and not argv[0].startswith("-")
    if not named and not {"-h", "--help"} & set(argv):
        raise ConfigError(f"the first argument must be a recipe: a .py file or one of {', '.join(BUILT_IN)}")
    default = load_recipe(argv[0] if named else "k3-tiny")

    bare = tyro.conf.arg(name="")
    hidden = [(name, Annotated[Any, tyro.conf.Suppress], None) for name in CODE_FIELDS]
    settings = dataclasses.make_dataclass("Settings", hidden, bases=(Recipe,), frozen=True)
    # tyro would build a dataclass among the code anew, from its fields alone.
    code = {name: getattr(default, name) for name in CODE_FIELDS}
    defaults = settings(**vars(default) | dict.fromkeys(CODE_FIELDS) | {"curriculum": ()})
    fields: list[Any] = [
        ("own", Annotated[options, bare]),
        ("recipe", Annotated[settings, bare], dataclasses.field(default=defaults)),
    ]
    flags: Any = tyro.cli(
        dataclasses.make_dataclass("Flags", fields),
        args=argv[named:],
        prog=f"megak3 {command} RECIPE",
        description=f"{options.__doc__}\n\nRECIPE is a .py file or one of {', '.join(BUILT_IN)}.",
        config=(tyro.conf.SuppressFixed, tyro.conf.AvoidSubcommands),
    )
    check_paths(flags.own)
    for field in dataclasses.fields(Recipe):
        if field.name not in CODE_FIELDS:
            check_paths(getattr(flags.recipe, field.name), field.name)
    allowed = dataclasses.replace(default.model, draft=False, indexer=IndexerConfig()).with_extras_of(
        flags.recipe.model
    )
    if flags.recipe.init_from and flags.recipe.model != allowed:
        raise ConfigError(
            "--init-from brings the model's config with it; leave out the --model flags, except --model.mtp, "
            "--model.mla.wide-output and a new --model.indexer"
        )
    names_indexer = any(word.startswith("--model.indexer.") for word in argv)
    if flags.recipe.init_from and names_indexer and not flags.recipe.model.indexer:
        raise ConfigError(
            "--init-from brings the model's indexer with it, if it has one, and no flag takes that away; "
            "give a --model.indexer.top-k above 0, or leave out the --model.indexer flags"
        )
    if flags.recipe.init_from and (idle := [x[0] for x in map(_FROM_THE_SOURCE.match, argv) if x]):
        # They repeat the recipe's values, so the comparison above cannot see them.
        warn(f"--init-from brings the model's config with it, so these do nothing: {' '.join(idle)}")
    return Recipe(**vars(flags.recipe) | code), flags.own


def flags_between(base: Any, new: Any, prefix: str = "") -> list[str]:
    """The command-line words that turn the recipe `base` into `new`."""
    words: list[str] = []
    for field in dataclasses.fields(new):
        old, value = getattr(base, field.name), getattr(new, field.name)
        name = field.name.replace("_", "-")
        if old == value or (not prefix and field.name in CODE_FIELDS):
            continue
        if dataclasses.is_dataclass(old) and dataclasses.is_dataclass(value):
            words += flags_between(old, value, f"{prefix}{name}.")
        elif isinstance(value, bool):
            words.append(f"--{prefix}{'' if value else 'no-'}{name}")
        else:
            words += [f"--{prefix}{name}", *map(str, value if isinstance(value, tuple) else [value])]
    return words
