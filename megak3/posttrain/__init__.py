"""Generation, and the stages after pre-training. Each is a feed and an objective for the one trainer."""

from megak3.data.chat import Reply
from megak3.inference import Sample, Sampling, generate
from megak3.posttrain.dpo import DPO
from megak3.posttrain.draft import draft_training
from megak3.posttrain.policy import PolicyGradient
from megak3.posttrain.preferences import dpo_training
from megak3.posttrain.rollouts import reinforcement
from megak3.posttrain.task import Prompt, Task

__all__ = [
    "DPO",
    "PolicyGradient",
    "Prompt",
    "Reply",
    "Sample",
    "Sampling",
    "Task",
    "dpo_training",
    "draft_training",
    "generate",
    "reinforcement",
]
