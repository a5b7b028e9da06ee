"""Expert parallelism: the routed experts, wherever they live."""

from megak3.parallel.expert.routed import check_dispatch, routed_experts

__all__ = ["check_dispatch", "routed_experts"]
