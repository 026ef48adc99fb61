"""The priced op lists of a backward and a forward, which the overlap planner cuts."""

from collections.abc import Iterator, Sequence
from functools import cache

from pipeloom.simulator.costs.op_times import (
    TimedOp,
    hardware_of,
    host_us,
    overlapped_us,
    timed_stage_ops,
)
from pipeloom.simulator.costs.ops import Traffic, traffic_of
from pipeloom.simulator.plan.cuts import as_paired
from pipeloom.simulator.planning.overlap.streams import OpLists, StreamOp
from pipeloom.simulator.schedules.jobs import Kind
from pipeloom.simulator.schedules.stages import Stage
from pipeloom.simulator.spec.device import Device
from pipeloom.simulator.spec.setup import Setup

# The collectives that a pair may hide. It waits for any other at once, as for a compute op.
Hidden = frozenset[Traffic]
EXPERT_TRAFFIC: Hidden = frozenset({"expert"})
OTHER_TRAFFIC: Hidden = frozenset({"tensor", "context"})
ALL_TRAFFIC = EXPERT_TRAFFIC | OTHER_TRAFFIC


def pairs_for_tp(setup: Setup) -> bool:
    return setup.tp > 1 and setup.tp_overlap in ("paddle", "best")


def ways_to_hide(setup: Setup) -> list[Hidden]:
    """Both kinds together share one stream, so a pair may do better to hide only one of them."""
    if not setup.ep_overlap:
        return [OTHER_TRAFFIC]
    return [ALL_TRAFFIC, EXPERT_TRAFFIC, OTHER_TRAFFIC] if pairs_for_tp(setup) else [EXPERT_TRAFFIC]


def stage_lists(
    setup: Setup, backward: Stage, kind: Kind, forward: Stage, hidden: Hidden = OTHER_TRAFFIC
) -> OpLists:
    paired = as_paired(setup)
    shared = cache(StreamOp)  # Layers repeat their ops, and the planner's caches keep the lists.
    timed = timed_stage_ops(paired, backward, kind), timed_stage_ops(paired, forward, "F")
    backward_ops, forward_ops = (
        tuple(shared(*op) for op in _on_streams(listed, hidden, setup.device)) for listed in timed
    )
    slowdown, issuing_us = setup.device.overlap_slowdown, 0.0
    if "expert" in hidden:
        slowdown = max(slowdown, setup.framework.all_to_all_slowdown)
    if setup.model and setup.model.experts:  # Routing keeps the host busy.
        issuing_us = sum(host_us(listed, hardware_of(setup).device) for listed in timed)
    return OpLists(backward_ops, forward_ops, slowdown, issuing_us)


def _on_streams(
    timed: Sequence[TimedOp], hidden: Hidden, device: Device
) -> Iterator[tuple[str, float, bool]]:
    """A collective that runs under its own weight gradient stays there."""
    awaited_us = 0.0  # Of the op before, if that is a collective which the pair does not hide.
    for index, (op, us, _) in enumerate(timed):
        if op.under_collective and awaited_us:
            us = overlapped_us(us, awaited_us, device) - awaited_us
        covered = any(
            after.op.under_collective and after.op.name.endswith("_weight_grad")
            for after in timed[index + 1 : index + 2]
        )
        hides = op.collective is not None and traffic_of(op.collective) in hidden and not covered
        awaited_us = us if op.collective and not hides else 0.0
        yield op.name, us, hides
