"""The released Hugging Face layout, in and out."""

from megak3.hf.weights import Weights, open_weights

__all__ = ["Weights", "open_weights"]
