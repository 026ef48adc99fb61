"""The op lists that the overlap planner cuts: a stage's, or those of an ops file."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache

from pydantic import Field

from pipeloom.simulator.base.documents import format_of, read_document
from pipeloom.simulator.base.schema import Amount, Index, LongList, Schema, normal_key
from pipeloom.simulator.base.text import StrPath
from pipeloom.simulator.costs.op_times import timed_stage_ops
from pipeloom.simulator.planning.overlap.paddle import WINDOW_US
from pipeloom.simulator.planning.overlap.streams import OpLists, StreamOp
from pipeloom.simulator.schedules.jobs import Kind
from pipeloom.simulator.schedules.stages import Stage
from pipeloom.simulator.spec.setup import Setup

_COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter")
_MAX_OPS = 100_000


def stage_lists(setup: Setup, backward: Stage, kind: Kind, forward: Stage) -> OpLists:
    """In a pair, every collective is awaited by its own list's next op."""
    plain = replace(setup, tp_overlap="none")
    shared = cache(StreamOp)  # Layers repeat their ops, and the planner's caches keep the lists.

    def ops(stage: Stage, kind: Kind) -> tuple[StreamOp, ...]:
        return tuple(
            shared(timed.op.name, timed.us, timed.op.collective is not None)
            for timed in timed_stage_ops(plain, stage, kind)
        )

    return OpLists(ops(backward, kind), ops(forward, "F"), setup.device.overlap_slowdown)


class OpsFile(Schema):
    """Two lists of `[name, cost_us]`. A collective takes `window_us` and slows nothing."""

    name: str = ""
    window_us: Amount = WINDOW_US
    forward: list[tuple[str, Amount]] = Field(max_length=_MAX_OPS)
    backward: list[tuple[str, Amount]] = Field(max_length=_MAX_OPS)
    forward_cuts: LongList[Index] | None = None
    """Cuts that another tool made, to compare with."""
    backward_cuts: LongList[Index] | None = None

    def lists(self) -> OpLists:
        def op(name: str, us: float) -> StreamOp:
            collective = normal_key(name) in _COLLECTIVES
            return StreamOp(name, self.window_us if collective else us, collective)

        return OpLists(
            tuple(op(*entry) for entry in self.backward),
            tuple(op(*entry) for entry in self.forward),
        )


def read_ops_file(path: StrPath) -> OpsFile | None:
    """Return None for a file of another kind, such as a scenario."""
    if format_of(path) is None:
        return None
    document = read_document(path)
    if isinstance(document, Mapping) and {"forward", "backward"} & set(map(normal_key, document)):
        return OpsFile.parse(document, str(path))
    return None
