"""One placement's costs as a scheduling problem: durations, delays and room.

Micro-batches are alike, so only orders that take them in turn at every stage need be considered.
Take any other order, and rename each stage's k-th forward, and its k-th backward, to micro-batch k.
The k-th input still arrives before the k-th start, and memory depends on counts alone, so the
renamed order is as fast and as small.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from pipeloom.simulator.engine.memory import resident_gib
from pipeloom.simulator.engine.step_end import time_closing
from pipeloom.simulator.plan.collectives import closing_steps
from pipeloom.simulator.plan.draft import Draft
from pipeloom.simulator.schedules.jobs import Kind


class StageWork(NamedTuple):
    rank: int
    ms: Mapping[Kind, float]  # How long each job holds the rank, with its send if that blocks.
    forward_delay_ms: float  # From a job's end until the next stage can use its output.
    backward_delay_ms: float
    activation_gib: float
    weight_grad_gib: float
    workspace_gib: Mapping[Kind, float]

    @property
    def least_ms(self) -> tuple[float, float, float]:
        """Times for F, I and W that neither a split nor a whole backward can beat."""
        input_ms = min(self.ms["I"], self.ms["B"])
        return self.ms["F"], input_ms, min(self.ms["W"], self.ms["B"] - input_ms)

    @property
    def least_weight_grad_gib(self) -> float:
        """What a backward holds after its input gradient, whether it is split or whole."""
        return min(self.weight_grad_gib, self.activation_gib)

    @property
    def splits_for_free(self) -> bool:
        """Whether I directly followed by W is at least as good as B in every way."""
        workspace = self.workspace_gib
        return (
            self.ms["I"] + self.ms["W"] <= self.ms["B"] * (1 + 1e-12)
            and workspace["I"] <= workspace["B"]
            and self.weight_grad_gib + workspace["W"] <= self.activation_gib + workspace["B"]
        )


@dataclass(frozen=True)
class Problem:
    stages: tuple[StageWork, ...]
    micro_batches: int
    room_gib: tuple[float, ...]  # Per rank: what is left for activations and workspace.
    closing_ms: tuple[float, ...]  # Per rank: the least time from its last job to the step's end.
    links_queue: bool

    @cached_property
    def stages_on(self) -> list[list[int]]:
        """Each rank's stages, in rising order."""
        stages: list[list[int]] = [[] for _ in self.room_gib]
        for index, stage in enumerate(self.stages):
            stages[stage.rank].append(index)
        return stages

    @property
    def job_count(self) -> int:
        return 3 * len(self.stages) * self.micro_batches

    def safe_room_gib(self, rank: int) -> float:
        """Return what a rank can hold and still go on. An I that lacks workspace can become a B."""
        workspaces = (self.stages[stage].workspace_gib for stage in self.stages_on[rank])
        return self.room_gib[rank] - max(max(gib["F"], gib["B"], gib["W"]) for gib in workspaces)

    def copies(self, room_gib: float, each_gib: float) -> int:
        """Return for how many micro-batches there is room."""
        if each_gib * self.micro_batches <= room_gib or not each_gib:
            return self.micro_batches
        return int(room_gib / each_gib)


def make_problem(draft: Draft, limit_gib: float) -> Problem:
    """Return the problem of ordering a draft's jobs so that no rank peaks above `limit_gib`."""
    costs, ranks = draft.costs, range(draft.setup.pp)
    blocking = not draft.setup.p2p_overlap
    transfer_ms = (0.0, *costs.transfer_ms, 0.0)
    stages = []
    for index, (stage, cost) in enumerate(zip(draft.stages, costs.stages)):
        back_ms, on_ms = transfer_ms[index : index + 2]
        send_ms = {"F": on_ms, "B": back_ms, "I": back_ms} if blocking else {}
        stages.append(
            StageWork(
                stage.rank,
                {kind: job.ms + send_ms.get(kind, 0.0) for kind, job in cost.jobs.items()},
                0.0 if blocking else on_ms,
                0.0 if blocking else back_ms,
                cost.activation_gib,
                cost.weight_grad_gib,
                {kind: job.workspace_gib for kind, job in cost.jobs.items()},
            )
        )
    return Problem(
        tuple(stages),
        draft.setup.micro_batches,
        tuple(limit_gib - resident_gib(draft, rank) for rank in ranks),
        tuple(_closing_ms(draft, rank) for rank in ranks),
        costs.links_queue and not blocking,
    )


def _closing_ms(draft: Draft, rank: int) -> float:
    """The closing only adds and waits, so each rank's end bears on the step's independently."""
    steps, ranks = closing_steps(draft.setup, draft.stages), range(draft.setup.pp)

    def step_ms(late_ms: float) -> float:
        finished_ms = [late_ms if other == rank else 0.0 for other in ranks]
        return max(spans[-1].end_ms for spans in time_closing(steps, draft.costs, finished_ms))

    last_of_all_ms = step_ms(0.0)
    return step_ms(last_of_all_ms) - last_of_all_ms
