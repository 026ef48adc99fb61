"""Checks that job lists hold every job of a step once, each after the jobs of its own stage."""

from pipeloom.simulator.base.errors import LimitError, PlanError
from pipeloom.simulator.base.limits import MAX_MICRO_BATCHES, MAX_RANKS, MAX_STAGES
from pipeloom.simulator.schedules.jobs import Job, JobLists, Kind

_FOLLOWS: dict[Kind, Kind] = {"B": "F", "I": "F", "W": "I"}


def check_jobs(jobs: JobLists) -> tuple[tuple[int, ...], int]:
    """Return each stage's rank and the number of micro-batches, or raise `PlanError`."""
    if not jobs:
        raise PlanError("the schedule has no jobs.")
    for rank, listed in enumerate(jobs):
        if not listed:
            raise PlanError(f"rank {rank} has no jobs.")
    stages = 1 + max(job.stage for listed in jobs for job in listed)
    micro_batches = 1 + max(job.micro_batch for listed in jobs for job in listed)
    for what, count, limit in (
        ("ranks", len(jobs), MAX_RANKS),
        ("stages", stages, MAX_STAGES),
        ("micro-batches", micro_batches, MAX_MICRO_BATCHES),
    ):
        if count > limit:
            raise LimitError(f"{count:,} {what} are above the limit of {limit:,}.")
    placement = _placement(jobs, stages)
    for rank, listed in enumerate(jobs):
        position = {job: index for index, job in enumerate(listed)}
        if len(position) < len(listed):
            twice = next(job for index, job in enumerate(listed) if position[job] != index)
            raise PlanError(f"rank {rank} runs {twice} twice.")
        for stage in (stage for stage, owner in enumerate(placement) if owner == rank):
            for micro_batch in range(micro_batches):
                _check_passes(position, rank, stage, micro_batch)
    if stages != len(jobs) * max(map(placement.count, range(len(jobs)))):
        counts = [placement.count(rank) for rank in range(len(jobs))]
        raise PlanError(f"every rank needs the same number of stages, but they have {counts}.")
    return placement, micro_batches


def _placement(jobs: JobLists, stages: int) -> tuple[int, ...]:
    ranks: dict[int, int] = {}
    for rank, listed in enumerate(jobs):
        for stage in {job.stage for job in listed}:
            if ranks.setdefault(stage, rank) != rank:
                raise PlanError(f"stage {stage} is on both rank {ranks[stage]} and rank {rank}.")
    for stage in range(stages):
        if stage not in ranks:
            raise PlanError(f"job {Job(stage, 'F', 0)} is missing: no rank runs stage {stage}.")
    return tuple(ranks[stage] for stage in range(stages))


def _check_passes(position: dict[Job, int], rank: int, stage: int, micro_batch: int) -> None:
    def job(kind: Kind) -> Job:
        return Job(stage, kind, micro_batch)

    halves = [half for half in (job("I"), job("W")) if half in position]
    if halves and job("B") in position:
        raise PlanError(f"rank {rank} runs both {job('B')} and its half {halves[0]}.")
    needed: tuple[Kind, ...] = ("F", "I", "W") if halves else ("F", "B")
    for kind in needed:
        if job(kind) not in position:
            raise PlanError(f"job {job(kind)} is missing from rank {rank}.")
        if kind in _FOLLOWS and position[job(kind)] < position[job(_FOLLOWS[kind])]:
            raise PlanError(f"rank {rank} runs {job(kind)} before {job(_FOLLOWS[kind])}.")
