"""The memory of a pair, whose backward frees layers while its forward fills others."""

from pipeloom.simulator.costs.blocks import block_costs
from pipeloom.simulator.costs.ops import stage_ops_by_block
from pipeloom.simulator.plan.cuts import as_paired
from pipeloom.simulator.schedules.jobs import Cuts, Kind
from pipeloom.simulator.schedules.stages import Stage
from pipeloom.simulator.spec.setup import Setup


def levels_gib(setup: Setup, stage: Stage, kind: Kind) -> list[float]:
    """Return the most that a job holds at each of its ops, over what was held at its start."""
    blocks = block_costs(setup)
    runs = blocks.held(blocks.indexes(stage), stage.has_embedding, stage.has_head)
    costs = [block for block, count in runs for _ in range(count)]
    listed = stage_ops_by_block(as_paired(setup), stage, kind)
    levels: list[float] = []
    held_gib = 0.0
    for block, (_, ops) in zip(costs if kind == "F" else costs[::-1], listed, strict=True):
        held_gib += block.activation_gib if kind == "F" else 0.0
        levels += [held_gib + block.jobs[kind].workspace_gib] * len(ops)
        if kind != "F":
            held_gib += (block.weight_grad_gib if kind == "I" else 0.0) - block.activation_gib
    return levels


def added_gib(backward: list[float], forward: list[float], cuts: Cuts) -> float:
    """Return by how much the pair's peak exceeds its backward's, given both jobs' levels."""
    peak_gib = alone_gib = max(backward)
    ends, starts = (*cuts.backward[1:], len(backward)), (0, *cuts.forward)
    for start, end, forward_start, forward_end in zip(cuts.backward, ends, starts, cuts.forward):
        made_gib = max(forward[max(0, forward_start - 1) : forward_end], default=0.0)
        peak_gib = max(peak_gib, made_gib + max(backward[start - 1 : end]))
    return peak_gib - alone_gib
