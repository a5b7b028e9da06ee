"""Agentic RL on one CPU core: a tiny model learns to ask a tool for a code that it cannot know.

    python recipes/lookup.py data
    megak3 prepare data/lookup.jsonl --chat --tokenizer data/lookup-tokenizer.json --out data/lookup
    megak3 train recipes/lookup.py:base       and then :rl

The base model's examples give up at random: half before the call, and half of the rest after it.
"""

import json
import random
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import tokenizers

from megak3 import DataConfig, EvalConfig, K3Config, OptimizerConfig, Recipe
from megak3.data import chat
from megak3.environments import Lookup, lookup_prompts
from megak3.layers import KDAConfig, MLAConfig, MoEConfig
from megak3.posttrain import Call, Harness, Task, play, reinforcement

PROMPTS = lookup_prompts(4096)
TASK = Task(
    PROMPTS[256:], held_out=PROMPTS[:256], environment=Lookup, harness=Harness(max_turns=3), finish=0.8
)

MODEL = K3Config(
    vocab_size=512,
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
        data=DataConfig(("data/lookup",), seq_len=512, global_batch=8, micro_batch=8),
        optimizer=OptimizerConfig(lr=5e-3),
        steps=1000,
        dtype="float32",
        device="cpu",
    )


def rl() -> Recipe:
    recipe = replace(
        base(),
        init_from=Path("runs/lookup-base"),
        data=DataConfig(seq_len=256, global_batch=64, micro_batch=64),
        optimizer=OptimizerConfig(lr=1.5e-3, weight_decay=0.0, bias_momentum=1.0),
        eval=EvalConfig(every=5, batches=4),
        steps=60,
    )
    return reinforcement(recipe, TASK)


def careless(chance: random.Random, key: str, messages: Sequence[chat.Json]) -> str | Call:
    if chance.random() < 0.5:
        return "no idea"
    return messages[-1]["content"] if messages[-1]["role"] == "tool" else Call("lookup", {"key": key})


def write_examples(folder: Path) -> None:
    """And a tokenizer for them, which keeps the format's markup short, and spells out keys and codes."""
    chance, records = random.Random(0), []
    for prompt in TASK.prompts:
        _, played = play(TASK, prompt, partial(careless, chance, prompt.answer))
        records.append({"messages": played.messages, "tools": played.tools})
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "lookup.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))

    steps = tokenizers.pre_tokenizers
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    spelled = steps.Split(tokenizers.Regex("[A-Z0-9]"), "isolated")
    tokenizer.pre_tokenizer = steps.Sequence([spelled, steps.ByteLevel(False, use_regex=False)])
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=MODEL.vocab_size,
        special_tokens=["<|endoftext|>", *chat.MARKUP],
        initial_alphabet=steps.ByteLevel.alphabet(),
        show_progress=False,
    )
    pieces = [x for record in records[:64] for x, _ in chat.render_record(record, folder)]
    tokenizer.train_from_iterator([piece for piece in pieces if isinstance(piece, str)], trainer)
    tokenizer.save(str(folder / "lookup-tokenizer.json"))


if __name__ == "__main__":
    write_examples(Path(sys.argv[1]))
