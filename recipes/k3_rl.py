"""RL and distillation of the released K3, with rollouts of up to 32K tokens; see docs/rl-at-scale.md.

megak3 plan recipes/k3_rl.py --gpus 512 --top 0
megak3 plan recipes/k3_rl.py:lora --gpus 64 --top 0
megak3 plan recipes/k3_rl.py:distil --gpus 512 --top 0
sbatch --nodes 64 tools/slurm.sh recipes/k3_rl.py --init-from Kimi-K3 --out runs/k3-rl

Each line of data/problems.jsonl has a `question`, its `answer`, a `budget` of tokens, and for distillation a
`domain`. The rates and sizes are examples.
"""

from dataclasses import replace
from pathlib import Path

from megak3 import DataConfig, Layout, LoraConfig, MemoryConfig, OptimizerConfig, Recipe
from megak3.environments import question_prompts
from megak3.model import K3
from megak3.posttrain import Prompt, Reply, Task, reinforcement

PROBLEMS = Path("data/problems.jsonl")
MULTIPLES = {"low": 1.0, "high": 2.0, "max": 4.0}
DOMAINS = ("general", "agents", "coding")


def reward(prompt: Prompt, reply: Reply) -> float:
    return float(reply.content.strip() == prompt.answer)


def task() -> Task:
    if not PROBLEMS.exists():
        return Task([Prompt("", domain=DOMAINS[0], effort="low")], reward, finish=0.75, missing=PROBLEMS)
    prompts = question_prompts(PROBLEMS, MULTIPLES)
    held_out = len(MULTIPLES) * (len(prompts) // len(MULTIPLES) // 20)
    return Task(prompts[held_out:], reward, prompts[:held_out], finish=0.75, multiples=MULTIPLES)


def full() -> Recipe:
    return Recipe(
        model=K3,  # for `plan`; --init-from brings its own, with its vision tower
        data=DataConfig(seq_len=32768, global_batch=1024, micro_batch=1),
        optimizer=OptimizerConfig(lr=2e-6, weight_decay=0.0, bias_momentum=1.0),
        layout=Layout(pp=2, vp=6, tp=8, ep=128, zero=2, overlap=True, balance_tolerance=0.05),
        memory=MemoryConfig(
            recompute=("kda", "mla", "moe:8"),
            offload=("all",),
            offload_grads=True,
            offload_optimizer=True,
            offload_for_generation=True,
        ),
        qat=True,
    )


def recipe() -> Recipe:
    return reinforcement(full(), task())


def lora() -> Recipe:
    """The experts stay in MXFP4."""
    adapted = replace(
        full(),
        lora=LoraConfig(rank=16, expert_rank=8, share_latent=True, packed=True),
        data=DataConfig(seq_len=32768, global_batch=64, micro_batch=1),
        optimizer=OptimizerConfig(lr=2e-5, weight_decay=0.0),
        layout=Layout(pp=2, vp=6, tp=8, ep=32, overlap=True, balance_tolerance=0.05),
        memory=MemoryConfig(offload=("all",)),
        qat=False,
    )
    return reinforcement(adapted, task())


def distil() -> Recipe:
    """From nine teachers, such as teachers/coding-high."""
    teachers = {(x, effort): Path(f"teachers/{x}-{effort}") for x in DOMAINS for effort in MULTIPLES}
    # The teachers take the host's room from the activations.
    memory = replace(full().memory, recompute=("all",), offload=())
    return reinforcement(replace(full(), memory=memory), replace(task(), teachers=teachers, samples=1))
