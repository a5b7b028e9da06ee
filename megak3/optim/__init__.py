"""The update: per-head Muon with AdamW, QK-clip, Quantile Balancing and the learning-rate schedule."""

from megak3.optim.config import OptimizerConfig

__all__ = ["OptimizerConfig"]
