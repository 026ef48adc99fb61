"""A draft in four bytes a job, for holding many large results at once."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import replace

from pipeloom.simulator.base.gc_pause import gc_paused
from pipeloom.simulator.base.limits import MAX_MICRO_BATCHES
from pipeloom.simulator.costs.step import PairCost
from pipeloom.simulator.plan.draft import Draft
from pipeloom.simulator.schedules.jobs import KINDS, Cuts, Job, Pair, make_job
from pipeloom.simulator.spec.setup import Setup

_MANY_PASSES = 32_768  # Stages × micro-batches whose timeline takes the engine about a second.
# A job's code is its stage and kind in the high bits, and its micro-batch in the low ones.
_SHIFT = (MAX_MICRO_BATCHES - 1).bit_length()
_MASK = (1 << _SHIFT) - 1


class PackedDraft:
    def __init__(self, draft: Draft) -> None:
        # All of the draft that does not grow with the micro-batches.
        self.outline = replace(draft, jobs=(), pairs={}, costs=replace(draft.costs, pairs={}))
        self._passes = [(stage, kind) for stage in range(len(draft.stages)) for kind in KINDS]
        self._jobs = [self._encode(listed) for listed in draft.jobs]
        pairs = draft.pairs.values()
        self._backwards = self._encode(pair.backward for pair in pairs)
        self._forwards = self._encode(pair.forward for pair in pairs)
        self._cuts: list[Cuts] = [pair.cuts for pair in pairs]
        self._pair_costs: list[PairCost] = [draft.costs.pairs[job] for job in draft.pairs]

    @property
    def has_pairs(self) -> bool:
        return bool(self._cuts)

    @gc_paused()
    def unpack(self) -> Draft:
        backwards = self._decode(self._backwards)
        pairs = map(Pair, backwards, self._decode(self._forwards), self._cuts)
        return replace(
            self.outline,
            jobs=[self._decode(codes) for codes in self._jobs],
            pairs=dict(zip(backwards, pairs)),
            costs=replace(self.outline.costs, pairs=dict(zip(backwards, self._pair_costs))),
        )

    def job_names(self) -> list[list[str]]:
        """Return `str` of each rank's jobs, without making the jobs."""
        passes = [f"{stage}{kind}" for stage, kind in self._passes]
        numbers = list(map(str, range(self.outline.setup.micro_batches)))
        return [
            [passes[code >> _SHIFT] + numbers[code & _MASK] for code in codes]
            for codes in self._jobs
        ]

    def _encode(self, jobs: Iterable[Job]) -> Sequence[int]:
        width, offsets = len(KINDS) << _SHIFT, {kind: i << _SHIFT for i, kind in enumerate(KINDS)}
        return array("I", [stage * width + offsets[kind] + number for stage, kind, number in jobs])

    def _decode(self, codes: Sequence[int]) -> list[Job]:
        passes = self._passes
        return [make_job((*passes[code >> _SHIFT], code & _MASK)) for code in codes]


def is_large(setup: Setup) -> bool:
    return setup.stage_count * setup.micro_batches > _MANY_PASSES


def packed_if_large(draft: Draft) -> Draft | PackedDraft:
    return PackedDraft(draft) if is_large(draft.setup) else draft
