"""Runs plans on torch.distributed.

The names exported here are the public interface. The modules behind them are not.
"""

from pipeloom.executor.parallel import (
    ColumnParallelLinear,
    RowParallelLinear,
    VocabParallelEmbedding,
    p_norm,
    parallelize,
    vocab_parallel_cross_entropy,
)
from pipeloom.executor.pipeline import Pipeline

__all__ = [
    "ColumnParallelLinear",
    "Pipeline",
    "RowParallelLinear",
    "VocabParallelEmbedding",
    "p_norm",
    "parallelize",
    "vocab_parallel_cross_entropy",
]
