"""Generation, on the trainer's own weights and layers."""

from megak3.inference.engine import Engine
from megak3.inference.generation import Sample, generate
from megak3.inference.request import Output, Request
from megak3.inference.sampling import Sampling

__all__ = ["Engine", "Output", "Request", "Sample", "Sampling", "generate"]
