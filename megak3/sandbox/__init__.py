"""Sandboxes for code that a model wrote: on this machine, or on an AgentENV or E2B server."""

from megak3.sandbox.e2b import E2B
from megak3.sandbox.interface import Backend, Limits, RequestError, Result, Sandbox, SandboxError
from megak3.sandbox.local import Bubblewrap

__all__ = ["E2B", "Backend", "Bubblewrap", "Limits", "RequestError", "Result", "Sandbox", "SandboxError"]
