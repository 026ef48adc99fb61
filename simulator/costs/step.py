"""All that the simulation needs to know about a step, whoever priced it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from pipeloom.simulator.schedules.jobs import Job, Kind


class JobCost(NamedTuple):
    ms: float
    collective_ms: float = 0.0  # The part of `ms` spent waiting for the layers' own collectives.
    recompute_ms: float = 0.0  # The part of `ms` spent computing the forward again.
    workspace_gib: float = 0.0  # Held on top of the saved activations while the job runs.
    expert_ms: float = 0.0  # The part of `collective_ms` that moves tokens to and from experts.
    context_ms: float = 0.0  # The part of `collective_ms` in context-parallel exchanges.
    fsdp_ms: float = 0.0  # The part of `ms`, outside `collective_ms`, spent waiting for FSDP.

    def slowed(self, factor: float) -> "JobCost":
        return JobCost(*(ms * factor for ms in self))._replace(workspace_gib=self.workspace_gib)


class StageCost(NamedTuple):
    jobs: Mapping[Kind, JobCost]
    activation_gib: float  # Held per micro-batch from the start of F to the end of B or I.
    weight_grad_gib: float  # Held per micro-batch from the end of I to the end of W.


class RankCost(NamedTuple):
    optimizer_ms: float
    collective_ms: Mapping[str, float]  # By purpose: what overlap leaves exposed.
    resident_gib: Mapping[str, float]  # Held all step: weights, gradients, optimizer state, ...


class PairCost(NamedTuple):
    """Moments in an overlapped pair, from its start, when no input is late; and its memory."""

    forward_start_ms: float
    backward_end_ms: float
    end_ms: float
    added_gib: float  # What the forward adds to the backward's peak.


@dataclass(frozen=True)
class StepCosts:
    stages: tuple[StageCost, ...]
    ranks: tuple[RankCost, ...]
    transfer_ms: tuple[float, ...]  # One message, either way, over each boundary between stages.
    links_queue: bool  # Whether messages from one rank to another wait for each other.
    reserve_gib: float = 0.0  # Kept free for the runtime; never part of the peak.
    pairs: Mapping[Job, PairCost] = field(default_factory=dict)  # By their backward job.
    measured_ms: Mapping[Job, float] = field(default_factory=dict)  # Overrides single jobs.
    sources: Mapping[str, str] = field(default_factory=dict)  # Which lookup priced each op.

    def job_ms(self, job: Job) -> float:
        """Return the time of a job that runs on its own."""
        return self.measured_ms.get(job, self.stages[job.stage].jobs[job.kind].ms)
