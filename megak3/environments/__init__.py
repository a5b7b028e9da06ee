"""Ready tasks for agentic RL."""

from megak3.environments.lookup import Lookup, lookup_prompts

__all__ = ["Lookup", "lookup_prompts"]
