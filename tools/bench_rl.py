"""Time RL steps of k3-small, and measure how far the trainer's probabilities are from the sampler's.

`single` is one turn of text, and needs only the first release's interface: with --checkout it times another
clone. `multi` has four turns, with a tool's pause between them, and tries routing replay and QAT.
"""

import argparse
import statistics
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

PROMPT, TOOL_SECONDS = "def area(width, height):\n    return width * height\n\n" * 5, 0.05


def measure(recipe: Any, steps: int) -> dict[str, float]:
    """Medians, without the first step."""
    from megak3.engine.launch import join_job
    from megak3.engine.trainer import Trainer
    from megak3.hf import open_weights

    weights = open_weights(recipe.init_from) if recipe.init_from else None
    with join_job(recipe.layout, recipe.device) as mesh:
        trainer, rows = Trainer(recipe, mesh), []
        trainer.initialize(weights)
        for step in range(1, steps + 1):
            began = time.perf_counter()
            row = {name: float(x) for name, x in trainer.step(step).items()}
            rows.append(row | {"seconds": time.perf_counter() - began})
        trainer.feed.close()
    return {name: statistics.median(row[name] for row in rows[1:] or rows) for name in rows[0]}


def conversation(turn_tokens: int) -> type:
    from megak3.posttrain import Context, Environment

    class Conversation(Environment):
        def reset(self) -> Context:
            self.tokens, self.turns = [*self.prompt.text.encode()], 0
            return Context(self.tokens, turn_tokens)

        def step(self, turn: Any) -> Context | None:
            self.tokens, self.turns = [*self.tokens, *turn.tokens, *PROMPT[:52].encode()], self.turns + 1
            time.sleep(TOOL_SECONDS * 2 * (sum(turn.tokens) % 100) / 100)
            return Context(self.tokens, turn_tokens) if self.turns < 4 else None

        def reward(self, trajectory: Any) -> float:
            return self.tokens.count(ord(" ")) / len(self.tokens)

    return Conversation


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("cases", nargs="+", choices=["single", "multi"])
    add("--checkout", type=Path, default=Path(__file__).resolve().parents[1])
    add("--init-from", type=Path, help="for `multi`: a run of k3-small on bytes; else its weights are random")
    add("--model", default="k3_small")
    add("--episodes", type=int, default=64)
    add("--tokens", type=int, default=256, help="the most that an episode samples")
    add("--steps", type=int, default=4)
    args = parser.parse_args()
    sys.path.insert(0, str(args.checkout))
    from megak3 import DataConfig, OptimizerConfig, recipes
    from megak3.posttrain import Prompt, Task, reinforcement

    prompts = [Prompt(f"# {n}\n{PROMPT}", budget=args.tokens) for n in range(64)]
    data = DataConfig(seq_len=512 + args.tokens, global_batch=args.episodes, micro_batch=args.episodes // 2)
    optimizer = OptimizerConfig(lr=1e-5, bias_momentum=1.0)
    base = replace(getattr(recipes, args.model)(), data=data, optimizer=optimizer)
    settings: dict[str, Any] = {"multiples": {None: 1}, "tokenizer": "bytes"}
    if "single" in args.cases:
        task = Task(prompts, lambda prompt, reply: len(reply.content) / args.tokens, **settings)
        row = measure(reinforcement(base, task), args.steps)
        print(
            f"single turn: {row['seconds']:.3f} s a step, {row['length']:.0f} tokens a response", flush=True
        )
    names = ("seconds", "seconds_generating", "seconds_waiting", "cache_hits", "mismatch", "masked")
    for qat, replay in [(qat, x) for qat in (False, True) for x in (True, False) if "multi" in args.cases]:
        task = Task(prompts, environment=conversation(args.tokens // 4), replay_routes=replay, **settings)
        row = measure(reinforcement(replace(base, qat=qat, init_from=args.init_from), task), args.steps)
        print(f"four turns, {qat=}, {replay=}:", *(f"{x} {row[x]:.4g}" for x in names), flush=True)


if __name__ == "__main__":
    main()
