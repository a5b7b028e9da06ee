"""DeepSeek Sparse Attention: an indexer scores the keys, and each query attends to its best ones."""

from megak3.kernels.sparse.attention import sparse_attention
from megak3.kernels.sparse.indexer import Index, indexer_loss, kept_mass, select_keys
from megak3.kernels.sparse.paged import paged_sparse_attention
from megak3.kernels.sparse.selection import Selection

__all__ = [
    "Index",
    "Selection",
    "indexer_loss",
    "kept_mass",
    "paged_sparse_attention",
    "select_keys",
    "sparse_attention",
]
