"""One rank of a layout on its own: the other ranks, and the data, are stand-ins."""

from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch.distributed as dist

from megak3.engine.feed import TextFeed
from megak3.engine.objective import NextToken
from megak3.engine.recipe import Recipe
from megak3.engine.standin import RandomFeed, micro_batches
from megak3.errors import ConfigError
from megak3.parallel import Group
from megak3.parallel.standin import StandInGroup, StandInMesh
from megak3.planner.hardware import Cluster
from megak3.planner.images import USUAL_IMAGES, ImageFeed, ImageLoad

__all__ = ["RandomFeed", "StandInGroup", "StandInMesh", "alone", "micro_batches", "price"]


class Price(NamedTuple):
    seconds: float
    networking: float
    """The part of them in which it uses the network between nodes."""
    links: tuple[str, ...]
    """The groups whose other transfers it queues with."""


def price(cluster: Cluster, group: Group, sent: int, collective: Any, args: tuple[Any, ...]) -> Price:
    """`collective` is None for messages, and `args` are then the sends and the receives."""
    if collective is None and group.axis == "ep":  # each loan shares a link with one of the tokens' hops
        seconds = {"ep_node": 0.0, "ep_rail": 0.0}
        for messages, far in product(args, (False, True)):
            if some := [(peer, x) for peer, x in messages if cluster.spans_nodes([group.rank, peer]) == far]:
                size, link = sum(x.nbytes for _, x in some), "ep_rail" if far else "ep_node"
                pair = group.rank, some[0][0]
                seconds[link] = max(seconds[link], cluster.transfer_seconds(size, pair, ring=False))
        return Price(max(seconds.values()), seconds["ep_rail"], (group.name, *filter(seconds.get, seconds)))
    time = cluster.transfer_seconds(sent, group.ranks, ring=collective not in (None, dist.all_to_all_single))
    return Price(time * bool(sent), time * bool(sent) * cluster.spans_nodes(group.ranks), (group.name,))


def alone(recipe: Recipe, images: ImageLoad = USUAL_IMAGES) -> Recipe:
    """For a rank without peers or data. A curriculum is at its last stage.

    Symmetric memory needs peers, so collectives replace it. Graphs would hide the units.
    """
    if recipe.feed is not TextFeed and not isinstance(recipe.objective, NextToken):
        raise ConfigError("a recipe with its own feed and objective cannot be planned; use `megak3 profile`")
    recipe = recipe.at(recipe.last_step)
    if (layout := recipe.layout).dispatch == "symmetric":
        layout = replace(layout, dispatch="balanced", balance_tolerance=0.0)
    return replace(recipe, feed=partial(ImageFeed, images), layout=layout, cuda_graphs=False)
