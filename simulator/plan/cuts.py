"""A pair's cuts by name, which stay at their ops when an op list gains or loses others.

In memory a cut is a count of ops. In a file it is the id of the last op before it.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from pipeloom.simulator.base.errors import PlanError, suggest
from pipeloom.simulator.costs.ops import BlockId, stage_ops_by_block
from pipeloom.simulator.schedules.jobs import Kind
from pipeloom.simulator.schedules.stages import Stage
from pipeloom.simulator.spec.setup import Setup


class OpId(NamedTuple):
    layer: BlockId
    name: str
    occurrence: int  # How many ops of that name the job has already run in that layer.


NamedCuts = Sequence[OpId | None]  # None is the cut before the first op.


def op_ids(names_by_layer: Iterable[tuple[BlockId, Iterable[str]]]) -> list[OpId]:
    ids = []
    for layer, names in names_by_layer:
        seen: Counter[str] = Counter()
        for name in names:
            ids.append(OpId(layer, name, seen[name]))
            seen[name] += 1
    return ids


def as_paired(setup: Setup) -> Setup:
    """Return the setup whose op lists a pair runs.

    Each collective is awaited by the next op. Pairs for `ep_overlap` keep what hides
    tensor-parallel collectives within a job.
    """
    if not setup.ep_overlap or setup.tp_overlap == "paddle":
        return replace(setup, tp_overlap="none")
    return replace(setup, tp_overlap="weight_grad") if setup.tp_overlap == "best" else setup


def paired_op_ids(setup: Setup, stage: Stage, kind: Kind) -> list[OpId]:
    blocks = stage_ops_by_block(as_paired(setup), stage, kind)
    return op_ids((block, (op.name for op in ops)) for block, ops in blocks)


def name_cuts(counts: Sequence[int], ops: Sequence[OpId]) -> NamedCuts:
    if (last := max(counts, default=0)) > len(ops):
        raise PlanError(f"there is a cut after op {last}, but the job has {len(ops)} ops.")
    return [ops[count - 1] if count else None for count in counts]


def count_cuts(cuts: NamedCuts, ops: Sequence[OpId]) -> tuple[int, ...]:
    counts = {op: count for count, op in enumerate([None, *ops])}
    for cut in cuts:
        if cut is not None and cut not in counts:
            raise PlanError(f"there is a cut after {_missing(cut, ops)}")
    return tuple(counts[cut] for cut in cuts)


def _missing(cut: OpId, ops: Sequence[OpId]) -> str:
    layer = f"layer {cut.layer}" if isinstance(cut.layer, int) else f"the {cut.layer}"
    names = Counter(op.name for op in ops if op.layer == cut.layer)
    op = f"'{cut.name[:80]}' in {layer}"
    if not names:
        return f"{op}, but the job runs no op there."
    if cut.name not in names:
        return f"{op}, but the job runs no such op there. {suggest(cut.name, names)}"
    return f"occurrence {cut.occurrence} of {op}, but the last one is {names[cut.name] - 1}."
