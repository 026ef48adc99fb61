"""The op list of each job. The cost model, the overlap planner and the executor all read these.

A stage is made of blocks: the embedding, its layers and the head.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

from pipeloom.simulator.costs.op import Exchange, Op
from pipeloom.simulator.costs.recompute import end_regions, layer_regions
from pipeloom.simulator.costs.transformer import block_nodes
from pipeloom.simulator.costs.transformer.kernels import as_run
from pipeloom.simulator.costs.workload import Workload, workload_of
from pipeloom.simulator.schedules.jobs import Kind
from pipeloom.simulator.schedules.stages import Stage
from pipeloom.simulator.spec.models.layers import LayerSpec
from pipeloom.simulator.spec.models.model import Model
from pipeloom.simulator.spec.models.parameters import BlockSpec
from pipeloom.simulator.spec.recompute import recomputed_layers
from pipeloom.simulator.spec.setup import Setup

__all__ = ["Op", "block_of", "stage_blocks", "stage_ops", "stage_ops_by_block"]

BlockId = Literal["embedding", "head"] | int  # A layer goes by its number in the whole model.
Traffic = Literal["tensor", "context", "expert"]  # The parallelism that a collective serves.


class Block(NamedTuple):
    ops: Mapping[Kind, tuple[Op, ...]]
    kept_bytes: int  # Held from the end of I to the end of W.
    recomputed_bytes: int  # Held while the backward is in this block.
    widest_bytes: int  # The largest tensor that passes between its ops.


def traffic_of(collective: Exchange) -> Traffic:
    axes = {collective.axes} if isinstance(collective.axes, str) else {*collective.axes}
    if axes & {"ep", "expert_tp"}:
        return "expert"
    return "context" if "cp" in axes else "tensor"


def stage_ops(setup: Setup, stage: Stage, kind: Kind) -> tuple[Op, ...]:
    """Return a job's ops in the order of issue. Under `best`, that is their order in a pair."""
    return tuple(op for _, ops in stage_ops_by_block(setup, stage, kind) for op in ops)


def stage_ops_by_block(
    setup: Setup, stage: Stage, kind: Kind
) -> list[tuple[BlockId, tuple[Op, ...]]]:
    """Return `stage_ops` in parts, each with the block that it belongs to."""
    hides = setup.tp_overlap == "weight_grad"
    blocks = stage_workloads(setup, stage, kind)
    return [(block, block_of(work, spec, hides).ops[kind]) for block, spec, work in blocks]


def stage_workloads(
    setup: Setup, stage: Stage, kind: Kind
) -> list[tuple[BlockId, BlockSpec, Workload]]:
    """Return `stage_blocks`, each with its workload: `recompute_layers` leaves some layers out."""
    work = workload_of(setup)
    plain = work._replace(recompute="none")
    left_out = stage.layers[recomputed_layers(setup.recompute_layers, stage) :]
    blocks = stage_blocks(work.model, stage, kind)
    return [(block, spec, plain if block in left_out else work) for block, spec in blocks]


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
    nodes = [as_run(work, node) for node in block_nodes(work, spec)]
    regions = (
        layer_regions(work, spec, nodes)
        if isinstance(spec, LayerSpec)
        else end_regions(work, nodes)
    )
    forward: list[Op] = []
    backward: list[Op] = []
    for run, saved, redone in regions:
        forward += [
            n.forward._replace(saved_bytes=size) for n, size in zip(run, saved) if n.forward
        ]
        grads = _present(op for node in reversed(run) for op in (node.grad, node.weight_grad))
        backward[:0] = [op._replace(recomputed=True) for op in redone] + grads
    weight_grads = _present(node.weight_grad for node in reversed(nodes))
    return Block(
        ops={
            "F": tuple(forward),
            "B": tuple(_hiding_collectives(backward) if hides_collectives else backward),
            "I": tuple(op for op in backward if op not in weight_grads),
            "W": tuple(weight_grads),
        },
        kept_bytes=sum(node.kept_bytes for node in nodes),
        recomputed_bytes=max(region.recomputed_bytes for region in regions),
        widest_bytes=max(node.output_bytes for node in nodes),
    )


def _present(ops: Iterable[Op | None]) -> list[Op]:
    return [op for op in ops if op is not None]


def _hiding_collectives(backward: Sequence[Op]) -> list[Op]:
    """Issue each sum of input gradients before the weight gradient that precedes it."""
    ops: list[Op] = []
    for op in backward:
        sums = op.name in ("all_reduce", "reduce_scatter") and not op.recomputed
        if sums and ops and ops[-1].name.endswith("_weight_grad"):
            ops[-1:] = [op, ops[-1]._replace(under_collective=True)]
        else:
            ops.append(op)
    return ops
