"""Agentic RL of Kimi Linear 48B on code and search, with LoRA on one node. See docs/environments.md.

torchrun --nproc-per-node 8 -m megak3 train recipes/agents.py --init-from Kimi-Linear --out runs/agents
"""

from dataclasses import replace
from functools import partial
from pathlib import Path

from megak3 import DataConfig, OptimizerConfig, Recipe
from megak3.environments import Code, ConceptGraph, Search, code_prompts, search_prompts
from megak3.posttrain import Environment, Harness, KeepLast, Prompt, Summarize, Task, reinforcement
from megak3.recipes import load_recipe
from megak3.sandbox import Bubblewrap, Limits

PROBLEMS = None  # your JSONL file; the four built-in problems only show that the run works
SANDBOX = Bubblewrap(Limits(seconds=10))  # or E2B("http://HOST:8000", "TEMPLATE")
HARNESSES = {
    "code": Harness(
        system="You are a careful programmer. Test your program before you reply.",
        compaction=Summarize(12_000),
        max_turns=24,
        max_result=4000,
    ),
    "search": Harness(
        system="You are a researcher. Rely only on the pages that you open.",
        compaction=KeepLast(12_000, turns=4),
        max_turns=16,
    ),
}


def world(graph: ConceptGraph, prompt: Prompt) -> Environment:
    return Code(prompt, SANDBOX) if prompt.domain == "code" else Search(prompt, graph)


def recipe() -> Recipe:
    graph, code = ConceptGraph.generate(20_000), code_prompts(PROBLEMS)
    search = search_prompts(graph, len(code), hops=3)
    prompts = [prompt for pair in zip(code, search, strict=True) for prompt in pair]
    held_out = 2 * (len(code) // 20)
    task = Task(
        prompts[held_out:],
        held_out=prompts[:held_out],
        finish=0.75,
        environment=partial(world, graph),
        harness=lambda prompt: HARNESSES[prompt.domain],
    )
    base = load_recipe(f"{Path(__file__).with_name('kimi_linear.py')}:lora")
    data, optimizer = DataConfig(seq_len=16_384, global_batch=128), OptimizerConfig(lr=1e-5, weight_decay=0.0)
    return reinforcement(replace(base, data=data, optimizer=optimizer), task)
