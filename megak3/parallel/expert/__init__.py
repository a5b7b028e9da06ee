"""Expert parallelism: the routed experts, wherever they live."""

from megak3.parallel.expert.routed import routed_experts

__all__ = ["routed_experts"]
