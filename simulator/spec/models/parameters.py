"""Counts a model's parameters: all of them, those that a token uses, or those that a GPU holds."""

from collections import Counter
from functools import lru_cache
from typing import Literal

from pipeloom.simulator.spec.models.layers import LayerSpec
from pipeloom.simulator.spec.models.model import Model
from pipeloom.simulator.spec.models.modules import (
    TENSOR_PARALLEL,
    Module,
    Sharding,
    active_modules,
    held_parameters,
)
from pipeloom.simulator.spec.models.mtp import mtp_modules, without_mtp

# A stage is made of blocks: the embedding, layers and the head.
BlockSpec = Literal["embedding", "head"] | LayerSpec


@lru_cache(maxsize=64)
def parameter_count(model: Model) -> int:
    """Return the published count: a tied embedding once, no padding, and no MTP modules."""
    model = without_mtp(model)
    blocks: list[tuple[BlockSpec, int]] = [("embedding", 1), ("head", 1)]
    blocks += model.layer_specs.counts()
    tied = vocab_parameters(model) if model.tied_embeddings else 0
    listed = sum(block_parameters(model, block).total() * count for block, count in blocks)
    return listed - tied + (model.extra_parameters or 0)


@lru_cache(maxsize=64)
def active_parameter_count(model: Model) -> int:
    """Return `parameter_count` without the experts that a token is not routed to."""
    idle = 0
    for layer, count in model.layer_specs.counts():
        modules = layer.modules(model.hidden)
        used = held_parameters(active_modules(modules)).total()
        idle += count * (held_parameters(modules).total() - used)
    return parameter_count(model) - idle


def block_parameters(
    model: Model, block: BlockSpec, tp: int = 1, ep: int = 1, expert_tp: int | None = None
) -> Counter[Sharding]:
    return held_parameters(block_modules(model, block, tp), tp, ep, expert_tp)


def block_modules(model: Model, block: BlockSpec, tp: int = 1) -> list[Module]:
    """Return a block's weights, with the vocabulary padded for `tp`. A tied head has its own."""
    if isinstance(block, LayerSpec):
        return block.modules(model.hidden)
    rows = vocab_shard(model, tp) * tp
    vocab = Module("embedding", "embedding", (rows,), model.hidden, sharding=TENSOR_PARALLEL)
    if block == "head":
        head = [model.norm.module("final_norm", model.hidden), vocab._replace(name="lm_head")]
        # MTP modules look tokens up too: in a tied head's matrix, or in a copy of the embedding.
        copy = [vocab] if model.mtp_layers and not model.tied_embeddings else []
        return head + copy + mtp_modules(model)
    positions = Module("positions", "embedding", (model.context,), model.hidden)
    return [vocab, positions] if model.learned_positions else [vocab]


@lru_cache(maxsize=64)
def matrix_parameters(layer: LayerSpec, hidden: int) -> int:
    """Count the weights of a layer's matmuls that one token passes through."""
    matrices = [module for module in layer.modules(hidden) if module.kind != "norm"]
    return sum(module.active_copies * module.rows * module.columns for module in matrices)


def vocab_parameters(model: Model, tp: int = 1) -> int:
    """Return the size of the embedding's matrix, which is the head's too."""
    return vocab_shard(model, tp) * model.hidden


def shared_parameters(model: Model, tp: int = 1) -> int:
    """Count the embedding's parameters of which the head's block has a copy."""
    return vocab_parameters(model, tp) if model.tied_embeddings or model.mtp_layers else 0


def vocab_shard(model: Model, tp: int) -> int:
    """Return one peer's tokens, with the vocabulary padded to a multiple of `tp`."""
    return -(-model.vocab // tp)
