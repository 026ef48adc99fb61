"""Counts a model's parameters: all of them, or those that one tensor-parallel peer holds."""

from collections import Counter
from functools import lru_cache
from typing import Literal

from pipeloom.simulator.spec.models.layers import LayerSpec
from pipeloom.simulator.spec.models.model import Model
from pipeloom.simulator.spec.models.modules import (
    TENSOR_PARALLEL,
    Module,
    Sharding,
    held_parameters,
)

# A stage is made of blocks: the embedding, layers and the head.
BlockSpec = Literal["embedding", "head"] | LayerSpec


@lru_cache(maxsize=64)
def parameter_count(model: Model) -> int:
    """Return the published count: a tied embedding once, and the vocabulary unpadded."""
    blocks: list[tuple[BlockSpec, int]] = [("embedding", 1), ("head", 1)]
    blocks += model.layer_specs.counts()
    tied = vocab_parameters(model) if model.tied_embeddings else 0
    return sum(block_parameters(model, block).total() * count for block, count in blocks) - tied


def block_parameters(model: Model, block: BlockSpec, tp: int = 1) -> Counter[Sharding]:
    return held_parameters(block_modules(model, block, tp), tp)


def block_modules(model: Model, block: BlockSpec, tp: int = 1) -> list[Module]:
    """Return a block's weights, with the vocabulary padded for `tp`. A tied head has its own."""
    if isinstance(block, LayerSpec):
        return block.modules(model.hidden)
    rows = vocab_shard(model, tp) * tp
    vocab = Module("embedding", "embedding", (rows,), model.hidden, sharding=TENSOR_PARALLEL)
    if block == "head":
        return [model.norm.module("final_norm", model.hidden), vocab._replace(name="lm_head")]
    positions = Module("positions", "embedding", (model.context,), model.hidden)
    return [vocab, positions] if model.learned_positions else [vocab]


@lru_cache(maxsize=64)
def matrix_parameters(layer: LayerSpec, hidden: int) -> int:
    """Count a layer's weights that are in matmuls."""
    modules = layer.modules(hidden)
    return sum(module.rows * module.columns for module in modules if module.kind != "norm")


def vocab_parameters(model: Model, tp: int = 1) -> int:
    """Return the size of the embedding's matrix, which is the head's too."""
    return vocab_shard(model, tp) * model.hidden


def vocab_shard(model: Model, tp: int) -> int:
    """Return one peer's tokens, with the vocabulary padded to a multiple of `tp`."""
    return -(-model.vocab // tp)
