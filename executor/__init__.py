"""Runs plans on torch.distributed.

The names exported here are the public interface. The modules behind them are not.
"""

from pipeloom.executor.base.packed import PackedTokens
from pipeloom.executor.inference import Generation, InferencePipeline, KeyValueCache
from pipeloom.executor.models.hf import transformers_model
from pipeloom.executor.parallel.tensor import (
    ColumnParallelLinear,
    RowParallelLinear,
    VocabParallelEmbedding,
    p_norm,
    parallelize,
    sum_replicated_gradients,
    vocab_parallel_cross_entropy,
)
from pipeloom.executor.profiling.job_labels import label_jobs
from pipeloom.executor.runtime.pipeline import Pipeline

__all__ = [
    "ColumnParallelLinear",
    "Generation",
    "InferencePipeline",
    "KeyValueCache",
    "PackedTokens",
    "Pipeline",
    "RowParallelLinear",
    "VocabParallelEmbedding",
    "label_jobs",
    "p_norm",
    "parallelize",
    "sum_replicated_gradients",
    "transformers_model",
    "vocab_parallel_cross_entropy",
]
