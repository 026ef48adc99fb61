"""Plans as versioned JSON. A plan holds its model, device and framework: it opens anywhere."""

from dataclasses import replace
from typing import Any, Generic, TypeVar

from pydantic import Field

from pipeloom.simulator.base.documents import read_document
from pipeloom.simulator.base.errors import LimitError, PlanError
from pipeloom.simulator.base.gc_pause import gc_paused
from pipeloom.simulator.base.limits import MAX_JOBS, MAX_PLAN_JSON, MAX_RANKS, MAX_STAGES
from pipeloom.simulator.base.schema import Amount, Index, LongList, Schema, input_errors
from pipeloom.simulator.base.storage import check_format_version, write_json
from pipeloom.simulator.base.text import StrPath
from pipeloom.simulator.plan.actions import parse_action
from pipeloom.simulator.plan.checker import check_plan
from pipeloom.simulator.plan.plan import Bound, Plan
from pipeloom.simulator.plan.stored_pairs import Format1Overlap, Overlap, read_pairs, write_pairs
from pipeloom.simulator.schedules.jobs import Job
from pipeloom.simulator.schedules.stages import make_stages
from pipeloom.simulator.spec.device import device_to_dict, load_device
from pipeloom.simulator.spec.framework import DEFAULT_FRAMEWORK, framework_to_dict, load_framework
from pipeloom.simulator.spec.models.model import Model
from pipeloom.simulator.spec.resolver import resolve
from pipeloom.simulator.spec.scenario import Scenario
from pipeloom.simulator.spec.setup_checks import check_setup

FORMAT_VERSION = 2
_ACTIONS_PER_PASS = 7  # F, I and W, and a receive and a send in each direction.
_FSDP_ACTIONS_PER_PASS = 6  # Two gathers and a reduction, for dense weights and for experts.
_SPARE_ACTIONS = 100_000  # The closing ones, and room for mistakes that the checker will name.

_Overlap = TypeVar("_Overlap", Format1Overlap, Overlap)  # All that the two formats differ in.


class _StoredStage(Schema):
    rank: Index
    layers: Index


class _StoredBound(Schema):
    lower_bound_ms: Amount
    holds_for: str


class _StoredPlan(Schema, Generic[_Overlap]):
    format_version: int
    notes: tuple[str, ...] = Field(default=(), max_length=100)
    scenario: Scenario
    model: Model | None = None
    device: dict[str, Any]
    framework: dict[str, Any] | None = None  # A plan without one was priced for Megatron.
    mesh: LongList[tuple[str, int]]
    stages: list[_StoredStage] = Field(min_length=1, max_length=MAX_STAGES)
    programs: list[LongList[str]] = Field(max_length=MAX_RANKS)
    overlaps: LongList[_Overlap] = Field(default_factory=list)
    bound: _StoredBound | None = None


def save_plan(plan: Plan, path: StrPath) -> None:
    """Write a plan as JSON. An earlier file stays whole if that fails."""
    write_json(path, plan_to_dict(plan))


def load_plan(path: StrPath) -> Plan:
    """Read and check a plan that this or an earlier version saved."""
    with input_errors(str(path)):
        return plan_from_dict(read_document(path, MAX_PLAN_JSON))


def plan_to_dict(plan: Plan) -> dict[str, Any]:
    setup = plan.setup
    return {
        "format_version": FORMAT_VERSION,
        **({"notes": list(plan.notes)} if plan.notes else {}),
        "scenario": plan.scenario.to_dict(),
        "model": setup.model and setup.model.model_dump(mode="json"),
        "device": device_to_dict(setup.device),
        "framework": framework_to_dict(setup.framework),
        "mesh": [list(axis) for axis in setup.mesh],
        "stages": [{"rank": stage.rank, "layers": len(stage.layers)} for stage in plan.stages],
        "programs": [[str(action) for action in program] for program in plan.programs],
        "overlaps": write_pairs(plan),
        "bound": plan.bound and plan.bound._asdict(),
    }


@gc_paused()
def plan_from_dict(document: object) -> Plan:
    version = check_format_version(document, FORMAT_VERSION, "plan")
    schema = _StoredPlan[Format1Overlap] if version == 1 else _StoredPlan[Overlap]
    stored: _StoredPlan[Any] = schema.parse(document)
    _check_length(stored)
    placement = [stage.rank for stage in stored.stages]
    split = tuple(stage.layers for stage in stored.stages)
    programs = tuple(
        tuple(parse_action(text, placement) for text in program) for program in stored.programs
    )
    jobs = [[action for action in program if isinstance(action, Job)] for program in programs]
    setup = resolve(
        stored.scenario,
        model=stored.model,
        device=load_device(stored.device),
        framework=load_framework(stored.framework or DEFAULT_FRAMEWORK),
        jobs=jobs,
    )
    if not setup.mesh.matches(stored.mesh) or len(placement) != setup.stage_count:
        raise PlanError("its mesh or stages differ from its scenario's. Make the plan again.")
    if setup.model is not None:
        if isinstance(setup.layer_split, tuple) and setup.layer_split != split:
            raise PlanError("its stages differ from its scenario's layer_split.")
        check_setup(replace(setup, layer_split=split))
    bound = Bound(**dict(stored.bound)) if stored.bound else None
    stages = make_stages(placement, split)
    pairs = read_pairs(stored.overlaps, setup, stages)
    plan = Plan(setup, stages, programs, pairs, bound, stored.notes)
    check_plan(plan)
    return plan


def _check_length(stored: "_StoredPlan[Any]") -> None:
    """Count before parsing, which takes seconds for each million actions."""
    actions = sum(len(program) + "".join(program).count("+") for program in stored.programs)
    if actions > 3 * MAX_JOBS:
        raise LimitError(f"more actions than the limit of {MAX_JOBS:,} jobs allows.")
    passes = len(stored.stages) * (stored.scenario.micro_batches or MAX_JOBS)
    each = _ACTIONS_PER_PASS + (_FSDP_ACTIONS_PER_PASS if stored.scenario.zero > 1 else 0)
    if actions > each * passes + _SPARE_ACTIONS:
        raise PlanError(f"{actions:,} actions are more than its stages and micro-batches can have.")
