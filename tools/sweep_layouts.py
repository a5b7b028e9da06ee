"""Train under random legal layouts on CPU ranks, in float64, and compare each with one process."""

import argparse
import os
import random
import sys
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # this checkout, with its tests

from megak3 import Layout, LoraConfig, MemoryConfig, Recipe
from megak3.engine.layouts import arrangements, layout_problem
from megak3.layers import IndexerConfig
from megak3.model import k3_block
from megak3.model.indexers import IndexerMode
from tests import equivalence
from tests.equivalence import RECIPE, difference_from_one_process, train_rank
from tests.test_parking import eagerly_parking
from tests.test_sparse_layouts import tied_block
from tests.test_vision import TOWER, PictureFeed

TOLERANCE = 1e-8
MEMORY = [
    MemoryConfig(),
    MemoryConfig(rebuild=False),
    MemoryConfig(recompute=("all",)),
    MemoryConfig(recompute=("moe",), offload=("all",), offload_grads=True, offload_optimizer=True),
    MemoryConfig(offload_to_stages=True),
    MemoryConfig(recompute=("kda@0", "moe:1"), offload=("all@0",), offload_window=3, offload_to_stages=True),
]


def draw(
    chance: random.Random, most_ranks: int, images: float, lora: float, sparse: float = 0.0
) -> tuple[Recipe, int]:
    while True:
        ranks = chance.randint(2, most_ranks)
        base = Layout(
            vp=chance.choice([1, 1, 2, 3]),
            zero=chance.choice([1, 2]),
            schedule=chance.choice(["1f1b", "deferred"]),
            dispatch=chance.choice(["balanced", "balanced", "all-to-all"]),
            overlap=chance.random() < 0.5,
            node_size=chance.choice([None, 1, 2, 2, 3, 4]),
            balance_tolerance=chance.choice([0, 0, 0.05, 0.3]),
        )
        layout = chance.choice(list(arrangements(base, ranks)))
        data = replace(
            RECIPE.data, global_batch=chance.choice([3, 4, 6]), micro_batch=chance.choice([1, 1, 2])
        )
        recipe = replace(RECIPE, layout=layout, data=data, memory=chance.choice(MEMORY))
        if chance.random() < images:
            memory = replace(recipe.memory, vision_patches=chance.choice([20, 70, 400]))
            model = replace(recipe.model, vision=TOWER)
            recipe = replace(recipe, model=model, memory=memory, feed=PictureFeed)
        if lora and chance.random() < lora:
            recipe = with_adapters(recipe, chance)
        if sparse and chance.random() < sparse:
            recipe = made_sparse(recipe, chance)
        if not layout_problem(recipe, ranks):
            return recipe, ranks


def with_adapters(recipe: Recipe, chance: random.Random) -> Recipe:
    lora = LoraConfig(
        rank=3,
        alpha=6,
        targets=chance.choice([LoraConfig.targets, LoraConfig.targets, ("experts",), ("attention", "mlp")]),
        expert_rank=2,
        share_latent=chance.random() < 0.5,
        optimizer=chance.choice(["adamw", "muon"]),
        packed=chance.random() < 0.7,
    )
    moe = replace(recipe.model.moe, expert_width=32, latent_size=32)
    return replace(recipe, model=replace(recipe.model, moe=moe), lora=lora, steps=2)


def made_sparse(recipe: Recipe, chance: random.Random) -> Recipe:
    mtp = chance.random() < 0.3
    indexer = IndexerConfig(
        top_k=chance.choice([2, 5, 13, 30]),
        num_heads=chance.choice([2, 3]),
        head_dim=4,
        layers=chance.choice([None, None, None, (1,), (4,)]),
        mtp=mtp and chance.random() < 0.7,
    )
    modes: list[IndexerMode] = ["train", "train", "frozen", "warm-up"]
    return replace(
        recipe,
        model=replace(recipe.model, indexer=indexer, mtp=mtp),
        indexer="frozen" if recipe.lora.rank else chance.choice(modes),
        block=chance.choice([k3_block, k3_block, tied_block]),
    )


def any_rank(recipe: Recipe) -> object:
    """A model this small would otherwise never park."""
    return (eagerly_parking if recipe.memory.offload_to_stages else train_rank)(recipe)


def main() -> None:
    equivalence.train_rank = any_rank
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--most-ranks", type=int, default=12)
    parser.add_argument("--images", type=float, default=0.3, help="the fraction of cases with a vision tower")
    parser.add_argument("--lora", type=float, default=0.0, help="the fraction of cases that train adapters")
    parser.add_argument("--sparse", type=float, default=0.0, help="the fraction with sparse attention")
    args = parser.parse_args()
    chance, errors = random.Random(args.seed), []
    for _ in range(args.count):
        recipe, ranks = draw(chance, args.most_ranks, args.images, args.lora, args.sparse)
        os.environ["TRANSFERS_LAND"] = chance.choice(["", "early", "late"])
        error, name = difference_from_one_process(recipe, ranks)
        errors.append(error)
        verdict = "" if error < TOLERANCE else f"  WRONG: {name}"
        policy = replace(recipe.memory, vision_patches=MemoryConfig.vision_patches)
        setting = f"{ranks:2d} ranks, memory policy {MEMORY.index(policy)}"
        setting += f", {recipe.memory.vision_patches} patches at a time" * bool(recipe.model.vision)
        setting += ", LoRA" * bool(recipe.lora.rank)
        setting += f", top {recipe.model.indexer.top_k}, indexer {recipe.indexer}" * bool(
            recipe.model.indexer
        )
        print(f"{error:.1e}  {setting}: {recipe.layout.flags()}{verdict}", flush=True)
    print(f"{len(errors)} layouts, largest relative error {max(errors):.1e}")
    sys.exit(max(errors) >= TOLERANCE)


if __name__ == "__main__":
    main()
