"""A plan file's `overlaps`: each set of cuts, with the pairs that use it."""

from collections.abc import Sequence
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Tag

from pipeloom.simulator.base.errors import PlanError
from pipeloom.simulator.base.schema import Index, LongList, LongTuple, Schema
from pipeloom.simulator.plan.cuts import NamedCuts, OpId, count_cuts, name_cuts, paired_op_ids
from pipeloom.simulator.plan.format_1 import format_1_op_ids
from pipeloom.simulator.plan.plan import Plan
from pipeloom.simulator.schedules.jobs import Cuts, Job, Kind, Pair
from pipeloom.simulator.schedules.stages import Stage
from pipeloom.simulator.spec.setup import Setup

_StoredLayer = Annotated[
    Annotated[Index, Tag("<number>")] | Annotated[Literal["embedding", "head"], Tag("<name>")],
    Discriminator(lambda layer: "<name>" if isinstance(layer, str) else "<number>"),
]
_StoredCut = tuple[_StoredLayer, str, Index] | None


class Format1Overlap(Schema):
    backward_cuts: LongTuple[Index]
    forward_cuts: LongTuple[Index]
    pairs: LongList[tuple[str, str]]

    def named_cuts(self, setup: Setup, stage: Stage, kind: Kind) -> NamedCuts:
        counts = self.forward_cuts if kind == "F" else self.backward_cuts
        return name_cuts(counts, format_1_op_ids(setup, stage, kind))


class Overlap(Schema):
    # Written for other programs, and never read: they count into the writer's op lists.
    backward_cuts: LongTuple[Index] = ()
    forward_cuts: LongTuple[Index] = ()
    backward_cuts_after: LongList[_StoredCut]
    forward_cuts_after: LongList[_StoredCut]
    pairs: LongList[tuple[str, str]]

    def named_cuts(self, setup: Setup, stage: Stage, kind: Kind) -> NamedCuts:
        stored = self.forward_cuts_after if kind == "F" else self.backward_cuts_after
        return [cut and OpId(*cut) for cut in stored]


def write_pairs(plan: Plan) -> list[dict[str, Any]]:
    def after(job: Job, counts: Sequence[int]) -> list[list[Any] | None]:
        ops = paired_op_ids(plan.setup, plan.stages[job.stage], job.kind)
        return [cut and [*cut] for cut in name_cuts(counts, ops)]

    overlaps: dict[object, dict[str, Any]] = {}
    for backward, forward, cuts in plan.pairs.values():
        if (key := (backward.stage, backward.kind, forward.stage, cuts)) not in overlaps:
            overlaps[key] = {
                "backward_cuts": [*cuts.backward],
                "forward_cuts": [*cuts.forward],
                "backward_cuts_after": after(backward, cuts.backward),
                "forward_cuts_after": after(forward, cuts.forward),
                "pairs": [],
            }
        overlaps[key]["pairs"].append([str(backward), str(forward)])
    return [*overlaps.values()]


def read_pairs(
    overlaps: Sequence[Format1Overlap | Overlap], setup: Setup, stages: Sequence[Stage]
) -> dict[Job, Pair]:
    """Return the pairs by their backward job, with their cuts counted into today's op lists."""

    @cache
    def ops(stage: int, kind: Kind) -> list[OpId]:
        return paired_op_ids(setup, stages[stage], kind)

    @cache
    def counts(overlap: int, stage: int, kind: Kind) -> tuple[int, ...]:
        named = overlaps[overlap].named_cuts(setup, stages[stage], kind)
        return count_cuts(named, ops(stage, kind))

    def cuts_of(job: Job, overlap: int) -> tuple[int, ...]:
        try:
            if setup.model is None:
                raise PlanError("cuts name a model's ops, and the plan has no model.")
            if job.stage >= len(stages):
                raise PlanError(f"the stages are 0 to {len(stages) - 1}.")
            return counts(overlap, job.stage, job.kind)
        except PlanError as error:
            raise PlanError(f"{job} cannot overlap: {error}") from None

    pairs = {}
    for index, overlap in enumerate(overlaps):
        for texts in overlap.pairs:
            backward, forward = map(Job.parse, texts)
            cuts = Cuts(cuts_of(backward, index), cuts_of(forward, index))
            pairs[backward] = Pair(backward, forward, cuts)
    return pairs
