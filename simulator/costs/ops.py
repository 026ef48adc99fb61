"""The op list of each job. The cost model, the overlap planner and the executor all read these.

A stage is made of blocks: the embedding, its layers and the head.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import groupby
from math import prod
from typing import Literal, NamedTuple

from pipeloom.simulator.costs.op import Op
from pipeloom.simulator.costs.transformer import block_nodes
from pipeloom.simulator.costs.transformer.node import Node
from pipeloom.simulator.costs.workload import Workload, workload_of
from pipeloom.simulator.schedules.jobs import Kind
from pipeloom.simulator.schedules.stages import Stage
from pipeloom.simulator.spec.models.model import Model
from pipeloom.simulator.spec.models.parameters import BlockSpec
from pipeloom.simulator.spec.setup import Setup

__all__ = ["Op", "block_of", "stage_blocks", "stage_ops", "stage_ops_by_block"]

BlockId = Literal["embedding", "head"] | int  # A layer goes by its number in the whole model.


class Block(NamedTuple):
    ops: Mapping[Kind, tuple[Op, ...]]
    kept_bytes: int  # Held from the end of I to the end of W.
    recomputed_bytes: int  # Held while the backward is in this block.
    widest_bytes: int  # The largest tensor that passes between its ops.


def stage_ops(setup: Setup, stage: Stage, kind: Kind) -> tuple[Op, ...]:
    """Return a job's ops in the order of issue. Under `best`, that is their order in a pair."""
    return tuple(op for _, ops in stage_ops_by_block(setup, stage, kind) for op in ops)


def stage_ops_by_block(
    setup: Setup, stage: Stage, kind: Kind
) -> list[tuple[BlockId, tuple[Op, ...]]]:
    """Return `stage_ops` in parts, each with the block that it belongs to."""
    work, hides = workload_of(setup), setup.tp_overlap == "weight_grad"
    blocks = stage_blocks(work.model, stage, kind)
    return [(block, block_of(work, spec, hides).ops[kind]) for block, spec in blocks]


def stage_blocks(model: Model, stage: Stage, kind: Kind) -> list[tuple[BlockId, BlockSpec]]:
    """Return a stage's blocks, in the order in which a job passes through them."""
    specs = model.layer_specs
    blocks: list[tuple[BlockId, BlockSpec]] = [(number, specs[number]) for number in stage.layers]
    if stage.has_embedding:
        blocks.insert(0, ("embedding", "embedding"))
    if stage.has_head:
        blocks.append(("head", "head"))
    return blocks if kind == "F" else blocks[::-1]


@lru_cache(maxsize=128)
def block_of(work: Workload, spec: BlockSpec, hides_collectives: bool) -> Block:
    """With `hides_collectives`, B runs an input gradient's collective under the weight gradient."""
    nodes = block_nodes(work, spec)
    recompute = "none" if spec in ("embedding", "head") else work.recompute

    def is_recomputed(node: Node) -> bool:
        return recompute == "full" or (recompute == "selective" and node.part == "attention_core")

    forward: list[Op] = []
    backward: list[Op] = []
    for recomputed, group in groupby(nodes, is_recomputed):
        run = list(group)
        ops = _present(node.forward for node in run)
        grads = _present(op for node in reversed(run) for op in (node.grad, node.weight_grad))
        forward += _checkpointed(work, run) if recomputed else ops
        backward[:0] = [op._replace(recomputed=True) for op in ops if recomputed] + grads
    weight_grads = _present(node.weight_grad for node in reversed(nodes))
    all_saved = sum(node.forward.saved_bytes for node in nodes if node.forward)
    return Block(
        ops={
            "F": tuple(forward),
            "B": tuple(_hiding_collectives(backward) if hides_collectives else backward),
            "I": tuple(op for op in backward if op not in weight_grads),
            "W": tuple(weight_grads),
        },
        kept_bytes=sum(node.kept_bytes for node in nodes),
        recomputed_bytes=all_saved - sum(op.saved_bytes for op in forward),
        widest_bytes=max(node.output_bytes for node in nodes),
    )


def _present(ops: Iterable[Op | None]) -> list[Op]:
    return [op for op in ops if op is not None]


def _checkpointed(work: Workload, nodes: Sequence[Node]) -> list[Op]:
    """Return the forward ops of nodes that will be recomputed, and so save only their inputs."""
    if work.recompute == "full":
        saved = [prod(work.residual_shape) * work.residual_bytes] + [0] * (len(nodes) - 1)
    else:
        saved = [node.checkpoint_bytes for node in nodes]
    return [
        node.forward._replace(saved_bytes=size) for node, size in zip(nodes, saved) if node.forward
    ]


def _hiding_collectives(backward: Sequence[Op]) -> list[Op]:
    """Issue each sum of input gradients before the weight gradient that precedes it."""
    ops: list[Op] = []
    for op in backward:
        if op.name in ("all_reduce", "reduce_scatter") and not op.recomputed:
            ops[-1:] = [op, ops[-1]._replace(under_collective=True)]
        else:
            ops.append(op)
    return ops
