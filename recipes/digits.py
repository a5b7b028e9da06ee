"""RL and distillation on a task small enough for one CPU core: sort or reverse four digits.

    python recipes/digits.py > digits.jsonl
    megak3 prepare digits.jsonl --tokenizer bytes --out data/digits
    megak3 train recipes/digits.py:base       and then :sort, :brief, :reverse and :student

`s3142=` asks for 1234, and `r3142=` for 2413. Dots before the answer stand for thinking. The base model's
examples ignore the letter: they sort, reverse or copy at random, so it is right about a third of the time.
"""

import json
import random
from dataclasses import replace
from pathlib import Path

from megak3 import DataConfig, EvalConfig, K3Config, OptimizerConfig, Recipe
from megak3.layers import KDAConfig, MLAConfig, MoEConfig
from megak3.posttrain import Prompt, Reply, Task, reinforcement

ANSWERS = {"sort": lambda digits: "".join(sorted(digits)), "reverse": lambda digits: digits[::-1]}
NUMBERS = random.Random(0).sample([f"{n:04}" for n in range(10_000)], 10_000)
HELD_OUT, SEEN = NUMBERS[:256], NUMBERS[256:]

MODEL = K3Config(
    vocab_size=288,
    hidden_size=64,
    num_layers=3,
    mla_layers=(2,),
    num_dense_layers=2,
    dense_width=96,
    attn_res_block=2,
    kda=KDAConfig(num_heads=2, head_dim=16),
    mla=MLAConfig(num_heads=4, q_rank=None, kv_rank=32, key_dim=16, shared_key_dim=0, value_dim=16),
    moe=MoEConfig(num_experts=4, top_k=2, expert_width=32, num_shared=1, latent_size=32),
    init_std=0.05,
)


def base() -> Recipe:
    return Recipe(
        model=MODEL,
        data=DataConfig(("data/digits",), seq_len=512, global_batch=2, micro_batch=2),
        optimizer=OptimizerConfig(lr=1e-2),
        steps=400,
        dtype="float32",
        device="cpu",
    )


def reward(prompt: Prompt, reply: Reply) -> float:
    return float(reply.content.lstrip(".") == prompt.answer)


def learn(domains: list[str], multiple: float, steps: int, **options: object) -> Recipe:
    def prompts(numbers: list[str]) -> list[Prompt]:
        return [Prompt(f"{d[0]}{n}=", ANSWERS[d](n), d, budget=7) for n in numbers for d in domains]

    task = Task(prompts(SEEN), reward, prompts(HELD_OUT), finish=0.8, multiples={None: multiple})
    return reinforcement(
        replace(
            base(),
            init_from=Path("runs/digits-base"),
            data=DataConfig(seq_len=32, global_batch=64, micro_batch=64),
            optimizer=OptimizerConfig(lr=1e-3, weight_decay=0.0),
            eval=EvalConfig(every=10, batches=2 * len(domains)),
            steps=steps,
        ),
        replace(task, **options),
    )


def sort() -> Recipe:
    return learn(["sort"], multiple=3, steps=120)


def brief() -> Recipe:
    """`sort` under a tighter budget."""
    return learn(["sort"], multiple=1, steps=120)


def reverse() -> Recipe:
    return learn(["reverse"], multiple=3, steps=120)


def student() -> Recipe:
    teachers = {domain: f"runs/digits-{domain}" for domain in ANSWERS}
    recipe = learn(list(ANSWERS), multiple=3, steps=300, samples=1, teachers=teachers)
    return replace(recipe, optimizer=replace(recipe.optimizer, lr=4e-3), eval=replace(recipe.eval, every=25))


if __name__ == "__main__":
    chance = random.Random(0)
    for digits in SEEN * 3:
        answer = chance.choice([digits, *(solve(digits) for solve in ANSWERS.values())])
        print(json.dumps({"text": f"{chance.choice('sr')}{digits}={'.' * chance.randrange(11)}{answer}"}))
