"""Generation, and the stages after pre-training. Each is a feed and an objective for the one trainer."""

from megak3.data.chat import Reply
from megak3.data.conversation import Call
from megak3.endpoint import Completion, Endpoint
from megak3.inference import Sample, Sampling, generate
from megak3.posttrain.dpo import DPO
from megak3.posttrain.draft import draft_training
from megak3.posttrain.environment import Context, Environment, Trajectory, Turn
from megak3.posttrain.harness import Harness, KeepLast, Summarize
from megak3.posttrain.mcp import McpServer
from megak3.posttrain.play import play
from megak3.posttrain.policy import PolicyGradient
from megak3.posttrain.preferences import dpo_training
from megak3.posttrain.rollouts import reinforcement
from megak3.posttrain.stored_judge import StoredJudge
from megak3.posttrain.task import Anneal, Prompt, Task
from megak3.posttrain.tools import Tool, ToolError
from megak3.posttrain.tournament import Tournament

__all__ = [
    "DPO",
    "Anneal",
    "Call",
    "Completion",
    "Context",
    "Endpoint",
    "Environment",
    "Harness",
    "KeepLast",
    "McpServer",
    "PolicyGradient",
    "Prompt",
    "Reply",
    "Sample",
    "Sampling",
    "StoredJudge",
    "Summarize",
    "Task",
    "Tool",
    "ToolError",
    "Tournament",
    "Trajectory",
    "Turn",
    "dpo_training",
    "draft_training",
    "generate",
    "play",
    "reinforcement",
]
