"""FSDP's actions: a gather before a job that needs weights, a reduction after their gradients.

One action stands for the collectives of all the job's blocks. The job's time includes theirs.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import get_args

from pipeloom.simulator.base.errors import PlanError
from pipeloom.simulator.plan.actions import Action
from pipeloom.simulator.plan.collectives import (
    EXPERT_REPLICAS,
    Collective,
    FsdpPurpose,
    stages_with_own_experts,
)
from pipeloom.simulator.plan.plan import Plan
from pipeloom.simulator.schedules.jobs import Job
from pipeloom.simulator.schedules.stages import Stage
from pipeloom.simulator.spec.mesh import REPLICA_AXES
from pipeloom.simulator.spec.setup import Setup
from pipeloom.simulator.spec.zero import zero_of

_PURPOSES = get_args(FsdpPurpose)


def with_fsdp_actions(
    setup: Setup, stages: Sequence[Stage], programs: Sequence[Sequence[Action]]
) -> Sequence[Iterable[Action]]:
    """Return the programs with those actions beside their jobs."""
    zero = zero_of(setup)
    if not zero.gradients:
        return programs
    dense = [setup.mesh.listed(REPLICA_AXES)] * (setup.mesh.size(REPLICA_AXES) > 1)
    with_experts = set(stages_with_own_experts(setup, stages))
    groups = [dense + [EXPERT_REPLICAS] * (stage in with_experts) for stage in stages]
    gathers = [[Collective("unshard", "all_gather", axes) for axes in own] for own in groups]
    sums = [[Collective("reduce_grad", "reduce_scatter", axes) for axes in own] for own in groups]

    def expanded(program: Sequence[Action]) -> Iterator[Action]:
        for action in program:
            if isinstance(action, Job) and zero.gathers_in(action.kind):
                yield from gathers[action.stage]
            yield action
            if isinstance(action, Job) and zero.reduces_in(action.kind):
                yield from sums[action.stage]

    return [expanded(program) for program in programs]


def check_fsdp_actions(plan: Plan) -> None:
    """Raise `PlanError` if one is missing, left over or beside the wrong job."""
    for rank, expected in enumerate(with_fsdp_actions(plan.setup, plan.stages, plan.jobs)):
        listed = (
            action
            for action in plan.programs[rank]
            if isinstance(action, Job)
            or (isinstance(action, Collective) and action.purpose in _PURPOSES)
        )
        place = "at its start"
        for found, due in zip_longest(listed, expected):
            if found != due:
                raise PlanError(
                    f"rank {rank} runs {found or 'nothing'} {place}, where zero "
                    f"{plan.setup.zero} has {due or 'nothing'}."
                )
            if isinstance(found, Job):
                place = f"after {found}"
