"""Rewrites documents through a model's endpoint, and checks each result against its source."""

from megak3.rephrasing.checks import Rejection, check

__all__ = ["Rejection", "check"]
