"""Builds drafts: places the stages, splits the layers and prices the jobs."""

from collections.abc import Sequence
from functools import lru_cache

from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.costs.prices import price
from pipeloom.simulator.plan.draft import Draft
from pipeloom.simulator.planning.fitting import safest_split
from pipeloom.simulator.planning.layer_split import split_layers
from pipeloom.simulator.schedules import SCHEDULES, stages_per_rank
from pipeloom.simulator.schedules.job_checks import check_jobs
from pipeloom.simulator.schedules.jobs import JobLists
from pipeloom.simulator.schedules.shape import Schedule
from pipeloom.simulator.schedules.stages import make_stages
from pipeloom.simulator.spec.given_costs import recut
from pipeloom.simulator.spec.setup import RUN_KEYS, Setup
from pipeloom.simulator.spec.setup_checks import check_setup

_MOST_PASSES_KEPT = 8_192  # Stages × micro-batches.


def draft_schedule(setup: Setup) -> Draft:
    """Return the draft of a named schedule or a schedule file, without overlapped pairs."""
    if setup.own_jobs is not None:
        placement, _ = check_jobs(setup.own_jobs)
        return draft_jobs(setup, placement, setup.own_jobs)
    schedule = SCHEDULES[setup.schedule]
    shape = setup.shape
    small = setup.stage_count * setup.micro_batches <= _MOST_PASSES_KEPT
    jobs = [*map(list, _kept_jobs(schedule, shape))] if small else schedule.jobs(shape)
    return draft_jobs(setup, schedule.placement(shape), jobs)


# The search for a change that fits drafts each schedule under many settings.
_kept_jobs = lru_cache(maxsize=16)(Schedule.jobs)


def draft_jobs(setup: Setup, placement: Sequence[int], jobs: JobLists) -> Draft:
    stages = make_stages(placement, split_layers(setup, placement))
    draft = Draft(setup, stages, jobs, price(setup, stages))
    return safest_split(draft) if setup.layer_split == "fit" and jobs else draft


def with_schedule(setup: Setup, schedule: str, virtual_stages: int | None = None) -> Setup:
    """Return the same work under another schedule, or raise `InputError` if it cannot take it.

    By default the stages per rank stay as they are if the schedule allows that.
    """
    if virtual_stages is None:
        allowed = stages_per_rank(schedule)
        virtual_stages = setup.virtual_stages if setup.virtual_stages in allowed else allowed[0]
    costs = setup.costs
    if costs is not None and virtual_stages != setup.virtual_stages:
        if setup.model is None and (keys := setup.changed(RUN_KEYS)):
            raise InputError(f"changing the number of stages under {keys[0]} needs a model.")
        costs = recut(costs, setup.stage_count, setup.pp * virtual_stages)
    own_jobs = setup.own_jobs if schedule == setup.schedule else None
    changed = setup.replace(
        schedule=schedule, virtual_stages=virtual_stages, costs=costs, own_jobs=own_jobs
    )
    check_setup(changed)
    return changed
