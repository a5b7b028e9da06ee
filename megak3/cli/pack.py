"""`megak3 pack`."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

from megak3.cli import train
from megak3.cli.recipe_flags import parse
from megak3.cli.signals import unwinding_on_sigterm
from megak3.engine.feed import TextFeed
from megak3.engine.initial import with_initial_weights
from megak3.errors import ConfigError
from megak3.parallel import Mesh


@dataclass(frozen=True)
class Options(train.Options):
    """Pack a run's conversations and whole documents ahead, with no GPU.

    Give it the flags of `train`. --out and --timeout have no effect here.
    """


def pack(argv: Sequence[str]) -> None:
    recipe, _ = with_initial_weights(parse("pack", Options, argv)[0])
    kind = recipe.feed
    if not (isinstance(kind, type) and issubclass(kind, TextFeed)):
        raise ConfigError("this recipe has a feed of its own, so there are no token files to pack")
    with unwinding_on_sigterm(), closing(kind(recipe, recipe.build_model(Mesh()))) as feed:
        for _, line in sorted(feed.packing_lines().items()):
            print(line)
    print("The rows of every stage are ready.")
