"""`megak3 profile`."""

import json
import logging
import os
import shlex
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

import torch

from megak3.cli.recipe_flags import flags_between, parse
from megak3.cli.tables import print_table
from megak3.engine.feed import TextFeed
from megak3.engine.graphs import without_refused_graphs
from megak3.engine.initial import with_initial_weights
from megak3.engine.launch import world_size
from megak3.engine.layouts import arrangements, check_layout, layout_problem
from megak3.engine.policy import MemoryConfig
from megak3.engine.recipe import Recipe
from megak3.errors import ConfigError, TrainingError
from megak3.layers.config import require_positive
from megak3.model import Model
from megak3.parallel import Layout, Mesh
from megak3.parallel.expert import check_dispatch
from megak3.planner.jobs import open_jobs
from megak3.planner.profile import Row, ranked, sweep
from megak3.planner.report import COLUMNS, cells, render
from megak3.recipes import load_recipe

logger = logging.getLogger("megak3")

VERSION = 1


@dataclass(frozen=True)
class Options:
    """Train a few steps under each layout, and rank them. Writes profile.json and report.html."""

    nproc: int = 1
    """Ranks to start. Under torchrun, leave it out: each launched process then starts one."""
    out: Path | None = None
    """Default: profiles/RECIPE."""
    layouts: tuple[str, ...] = ()
    """Changes to the recipe's layout, as in `pp=2,vp=2 tp=2,zero=2`. Default: all legal pp, tp, cp and ep."""
    repeats: int = 3
    """Timed steps for each layout."""
    timeout: float = 600.0
    """Seconds for each layout, compiling included."""
    traces: bool = False
    """Also write a Perfetto trace for each layout, in DIR/traces."""

    def __post_init__(self) -> None:
        require_positive(self, "")
        if not 0 < self.timeout <= 1e7:
            raise ConfigError(f"timeout={self.timeout} must be above 0 and at most 10,000,000 seconds")


def profile(argv: Sequence[str]) -> None:
    recipe, options = parse("profile", Options, argv)
    ranks, out = options.nproc * world_size(), options.out or Path("profiles", Path(argv[0]).stem)
    layouts = _layouts(recipe, options, ranks)
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(
            f"cannot make the directory {out}: {error.strerror}; choose another --out"
        ) from error

    rows: list[Row] = []
    result: dict[str, Any] = {"version": VERSION, "recipe": argv[0], "ranks": ranks}
    result |= {"repeats": options.repeats, "torch": torch.__version__}
    with open_jobs(options.nproc) as jobs:
        load, traces = partial(_load, list(argv)), out / "traces" if options.traces else None
        for row in sweep(
            jobs, load, layouts, repeats=options.repeats, timeout=options.timeout, traces=traces
        ):
            rows = ranked([*rows, row])
            speed = row["error"] or f"{row['tokens_per_s']:,.0f} tokens/s"
            logger.info("%d/%d %s: %s", len(rows), len(layouts), row["name"], speed)
            best = replace(recipe, layout=Layout(**rows[0]["layout"]))
            result |= {
                "command": None if rows[0]["error"] else _command(argv[0], best, ranks),
                "layouts": rows,
            }
            (out / "profile.json").write_text(json.dumps(result, indent=1), encoding="utf-8")
            (out / "report.html").write_text(render(result), encoding="utf-8")
    if rows:
        print_table(COLUMNS, [cells(place, row) for place, row in enumerate(rows, 1)])
        if not result["command"]:
            raise TrainingError(f"no layout ran; the reasons are in {out / 'report.html'}")
        print(f"The report is {out / 'report.html'}. The fastest layout:\n{result['command']}")


def _load(argv: Sequence[str]) -> Recipe:
    return parse("profile", Options, argv)[0]


def _layouts(recipe: Recipe, options: Options, ranks: int) -> list[Layout]:
    """Also finds, before any rank starts, whatever would make every layout fail."""
    recipe, _ = with_initial_weights(recipe)
    here, gpus = options.nproc * int(os.environ.get("LOCAL_WORLD_SIZE", "1")), torch.cuda.device_count()
    if _on_gpus(recipe) and gpus < here:
        raise ConfigError(
            f"{here} rank(s) on this node, but {gpus} GPU(s); lower --nproc or use --device cpu"
        )
    named = list(dict.fromkeys(_changed(recipe.layout, text, ranks) for text in options.layouts))
    legal = [
        layout
        for layout in ([] if named else arrangements(recipe.layout, ranks))
        if not layout_problem(replace(recipe, layout=layout), ranks)
    ]
    for layout in named or ([] if legal else [recipe.layout]):
        check_layout(replace(recipe, layout=layout), ranks)
    if not _on_gpus(recipe) and all(layout.dispatch == "symmetric" for layout in named or legal):
        check_dispatch(Mesh((named or legal)[0], ranks, device="cpu"))
    model = recipe.build_model(Mesh())
    # A policy that names pipeline ranks needs that many of them.
    depths = [layout.pp for layout in named] or [
        max((layout.pp for layout in legal), default=recipe.layout.pp)
    ]
    recipe.memory.check(model, min(depths))
    if recipe.feed is TextFeed:
        TextFeed(recipe, model).close()
    return named or [layout for layout in legal if _has_ranks(recipe.memory, model, layout.pp)]


def _on_gpus(recipe: Recipe) -> bool:
    return recipe.device == "cuda" or (recipe.device == "auto" and torch.cuda.device_count() > 0)


def _has_ranks(memory: MemoryConfig, model: Model, pp: int) -> bool:
    try:
        memory.check(model, pp)
    except ConfigError:
        return False
    return True


def _changed(layout: Layout, text: str, ranks: int) -> Layout:
    """dp is always what is left, but may be written too, as the rows' names have it."""
    fields, types = asdict(layout), get_type_hints(Layout) | {"dp": int}
    for setting in text.replace(",", " ").split():
        name, _, word = setting.partition("=")
        if (name := name.replace("-", "_")) not in types:
            raise ConfigError(f"--layouts {text}: {name!r} is not one of {', '.join(types)}")
        fields[name] = _value(word, types[name], f"--layouts {text}: {name}")
    dp = fields.pop("dp", None)
    changed = Layout(**fields)
    if dp not in (None, changed.dp(ranks)):
        raise ConfigError(
            f"--layouts {text}: on {ranks} rank(s), the other axes' product leaves dp={changed.dp(ranks)}"
        )
    return changed


def _command(name: str, recipe: Recipe, ranks: int) -> str:
    nodes = world_size() // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    launcher = ["torchrun", "--nproc-per-node", str(ranks // nodes)]
    if nodes > 1:
        meeting = f"{os.environ['MASTER_ADDR']}:29400"
        launcher += ["--nnodes", str(nodes), "--rdzv-backend", "c10d", "--rdzv-endpoint", meeting]
    if recipe.cuda_graphs:
        real = without_refused_graphs(with_initial_weights(recipe)[0], ranks, gpu=_on_gpus(recipe))
        recipe = replace(recipe, cuda_graphs=real.cuda_graphs)
    start = [*launcher, "-m", "megak3"] if ranks > 1 else ["megak3"]
    return shlex.join([*start, "train", name, *flags_between(load_recipe(name), recipe)])


def _value(word: str, hint: Any, where: str) -> object:
    if hint is bool:
        choices: dict[str, object] = {"true": True, "false": False}
    elif get_origin(hint) is Literal:
        choices = {str(choice): choice for choice in get_args(hint)}
    else:
        number, wanted = (float, "a number") if hint is float else (int, "a whole number")
        try:
            return number(word)
        except ValueError:
            raise ConfigError(f"{where} must be {wanted}, not {word!r}") from None
    if word.lower() not in choices:
        raise ConfigError(f"{where} must be {' or '.join(choices)}, not {word!r}")
    return choices[word.lower()]
