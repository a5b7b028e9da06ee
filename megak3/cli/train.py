"""`megak3 train`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from megak3.cli.recipe_flags import parse
from megak3.engine import run


@dataclass(frozen=True)
class Options:
    """Train a recipe. The same command again resumes from the newest whole checkpoint."""

    out: Path | None = None
    """The run directory. Default: runs/RECIPE."""


def train(argv: Sequence[str]) -> None:
    recipe, options = parse("train", Options, argv)
    run.train(recipe, options.out or Path("runs", Path(argv[0].replace(".py:", "-")).stem))
