"""Tensor and sequence parallelism: sharded layers, their loss, and norms of sharded tensors."""

from pipeloom.executor.parallel.tensor.conversion import parallelize, sum_replicated_gradients
from pipeloom.executor.parallel.tensor.linear import ColumnParallelLinear, RowParallelLinear
from pipeloom.executor.parallel.tensor.norm import p_norm
from pipeloom.executor.parallel.tensor.sharding import (
    Block,
    Sharding,
    has_partial_grad,
    sharding_of,
    whole_of,
)
from pipeloom.executor.parallel.tensor.vocab import (
    VocabParallelEmbedding,
    vocab_parallel_cross_entropy,
)

__all__ = [
    "Block",
    "ColumnParallelLinear",
    "RowParallelLinear",
    "Sharding",
    "VocabParallelEmbedding",
    "has_partial_grad",
    "p_norm",
    "parallelize",
    "sharding_of",
    "sum_replicated_gradients",
    "vocab_parallel_cross_entropy",
    "whole_of",
]
