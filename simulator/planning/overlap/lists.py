"""The priced op lists of a backward and a forward, which the overlap planner cuts."""

from functools import cache

from pipeloom.simulator.costs.op_times import timed_stage_ops
from pipeloom.simulator.plan.cuts import as_paired
from pipeloom.simulator.planning.overlap.streams import OpLists, StreamOp
from pipeloom.simulator.schedules.jobs import Kind
from pipeloom.simulator.schedules.stages import Stage
from pipeloom.simulator.spec.setup import Setup


def stage_lists(setup: Setup, backward: Stage, kind: Kind, forward: Stage) -> OpLists:
    paired = as_paired(setup)
    shared = cache(StreamOp)  # Layers repeat their ops, and the planner's caches keep the lists.

    def ops(stage: Stage, kind: Kind) -> tuple[StreamOp, ...]:
        return tuple(
            shared(timed.op.name, timed.us, timed.op.collective is not None)
            for timed in timed_stage_ops(paired, stage, kind)
        )

    return OpLists(ops(backward, kind), ops(forward, "F"), setup.device.overlap_slowdown)
