"""The post-training stages, for the model that `--init-from` names. The rates and sizes are examples.

megak3 train recipes/stages.py:sft --init-from MODEL --data.train data/chats
megak3 train recipes/stages.py:dpo --init-from runs/stages-sft --data.train data/pairs
megak3 train recipes/stages.py:rl --init-from runs/stages-sft
megak3 train recipes/stages.py:draft --init-from runs/stages-rl --data.train data/chats
"""

from dataclasses import replace

from megak3 import DataConfig, OptimizerConfig, Recipe
from megak3.environments import question_prompts
from megak3.model import K3_TINY
from megak3.posttrain import DPO, Prompt, Reply, Task, dpo_training, draft_training, reinforcement

MULTIPLES = {"low": 1.0, "high": 2.0, "max": 4.0}


def sft() -> Recipe:
    data = DataConfig(seq_len=8192, global_batch=64)
    optimizer = OptimizerConfig(lr=2e-5, bias_momentum=1.0)  # the base's router biases stay
    return Recipe(model=K3_TINY, data=data, optimizer=optimizer, qat=True)


def dpo() -> Recipe:
    optimizer = OptimizerConfig(lr=2e-6, weight_decay=0.0, bias_momentum=1.0)
    return dpo_training(replace(sft(), optimizer=optimizer), DPO(beta=0.1))


def reward(prompt: Prompt, reply: Reply) -> float:
    return float(reply.content.strip() == prompt.answer)


def rl() -> Recipe:
    """Each line of data/problems.jsonl has a `question`, its `answer`, and a `budget` of tokens."""
    prompts = question_prompts("data/problems.jsonl", MULTIPLES)
    held_out = len(MULTIPLES) * (len(prompts) // len(MULTIPLES) // 20)
    task = Task(prompts[held_out:], reward, prompts[:held_out], finish=0.75, multiples=MULTIPLES)
    optimizer = OptimizerConfig(lr=2e-6, weight_decay=0.0, bias_momentum=1.0)
    return reinforcement(replace(sft(), optimizer=optimizer), task)


def draft() -> Recipe:
    return draft_training(replace(sft(), optimizer=OptimizerConfig(lr=2e-4)))
