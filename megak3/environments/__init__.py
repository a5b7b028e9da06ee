"""Ready tasks for agentic RL."""

from megak3.environments.code import Code, code_prompts
from megak3.environments.graph import ConceptGraph
from megak3.environments.lookup import Lookup, lookup_prompts
from megak3.environments.questions import question_prompts
from megak3.environments.sandboxed import SandboxEnvironment
from megak3.environments.search import Search, search_prompts

__all__ = [
    "Code",
    "ConceptGraph",
    "Lookup",
    "SandboxEnvironment",
    "Search",
    "code_prompts",
    "lookup_prompts",
    "question_prompts",
    "search_prompts",
]
