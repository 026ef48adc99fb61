"""The formats that a plan can be exported to, and what each would lose."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from pipeloom.simulator.base.errors import InputError, suggest
from pipeloom.simulator.base.schema import normal_key
from pipeloom.simulator.base.wording import duration, setting
from pipeloom.simulator.engine.scorer import score
from pipeloom.simulator.formats.chrome_trace import chrome_trace
from pipeloom.simulator.formats.comments import comments
from pipeloom.simulator.formats.export_options import ExportOptions
from pipeloom.simulator.formats.kubernetes import kubernetes_manifests, kubernetes_notes
from pipeloom.simulator.formats.megatron_export import megatron_flags, megatron_notes
from pipeloom.simulator.formats.paddle import paddle_notes, paddle_settings
from pipeloom.simulator.formats.slurm import slurm_refusal, slurm_script
from pipeloom.simulator.formats.torchtitan_export import (
    torchtitan_config,
    torchtitan_notes,
    torchtitan_refusal,
)
from pipeloom.simulator.plan.plan import Plan
from pipeloom.simulator.planning.memory_warning import draft_warnings
from pipeloom.simulator.planning.planner import draft_of
from pipeloom.simulator.results.result import simulate
from pipeloom.simulator.schedules.torch_csv import format_csv, order_refusal
from pipeloom.simulator.spec.framework import Framework
from pipeloom.simulator.spec.framework_limits import MEGATRON, PADDLE, TORCH, TORCHTITAN, Limits
from pipeloom.simulator.spec.paddle_limits import listed, settings_beyond_layout


class Export(NamedTuple):
    text: str
    notes: list[str]  # What the user must know. The text holds them too, if its format can.


class Target(NamedTuple):
    name: str
    file_name: str
    media_type: str
    summary: str
    write: Callable[[Plan, Sequence[str], ExportOptions], str]  # Takes the notes.
    framework: Limits | None = None
    refusal: Callable[[Plan], str | None] = lambda _: None  # Beyond the framework's.
    notes: Callable[[Plan], list[str]] = lambda _: []
    options: tuple[str, ...] = ()  # The `ExportOptions` that it reads.


def _csv_notes(plan: Plan) -> list[str]:
    notes = []
    if plan.setup.model is not None and len(plan.stages) > 1:
        notes.append(
            "The CSV holds the job order alone. Build the stages with these numbers of layers: "
            f"{', '.join(map(str, plan.layer_split))}."
        )
    if plan.setup.compile:
        notes.append("The plan has compile: true. Wrap each stage's layers in torch.compile.")
    if settings := listed(settings_beyond_layout(plan.setup)):
        notes.append(f"The CSV cannot hold {settings}. Set the same in the framework.")
    return notes


def _csv_refusal(plan: Plan) -> str | None:
    if plan.setup.ep_overlap:
        return "the CSV cannot hold the cuts of ep_overlap: true. Remove it."
    return order_refusal(plan.jobs)


def _trace(plan: Plan, notes: Sequence[str], _: ExportOptions) -> str:
    result = simulate(plan)
    trace = chrome_trace(result.timeline, result.schedule, result.draft.costs, notes)
    return json.dumps(trace) + "\n"


def _slurm(plan: Plan, notes: Sequence[str], _: ExportOptions) -> str:
    """The notes follow the first line, which names the shell."""
    first, rest = slurm_script(plan).split("\n", 1)
    return "\n".join([first, *comments(notes), rest])


TARGETS = {
    target.name: target
    for target in (
        Target(
            "torch-csv",
            "schedule.csv",
            "text/csv",
            "The job order, for torch.distributed.pipelining and torchtitan",
            lambda plan, *_: format_csv(plan.jobs),
            TORCH,
            refusal=_csv_refusal,
            notes=_csv_notes,
        ),
        Target(
            "megatron",
            "megatron.sh",
            "text/x-shellscript",
            "Megatron-LM flags, with the layout string",
            lambda plan, notes, _: megatron_flags(plan, notes),
            MEGATRON,
            notes=megatron_notes,
        ),
        Target(
            "torchtitan",
            "pipeloom_plan.py",
            "text/x-python",
            "A torchtitan config, with the job order and each stage's layers",
            lambda plan, notes, _: torchtitan_config(plan, notes),
            TORCHTITAN,
            refusal=torchtitan_refusal,
            notes=torchtitan_notes,
        ),
        Target(
            "paddle",
            "paddle.json",
            "application/json",
            "Settings for Paddle's Fleet and its auto-parallel scheduler",
            paddle_settings,
            PADDLE,
            notes=paddle_notes,
            options=("paddle_version",),
        ),
        Target(
            "slurm",
            "train.sbatch",
            "text/x-shellscript",
            "A Slurm script that runs the plan under torchrun",
            _slurm,
            refusal=slurm_refusal,
        ),
        Target(
            "kubernetes",
            "job.yaml",
            "application/yaml",
            "An Indexed Job and its Service, which run the plan under torchrun",
            kubernetes_manifests,
            refusal=slurm_refusal,
            notes=kubernetes_notes,
            options=("job_name", "image", "volume_claim", "run_options"),
        ),
        Target("trace", "trace.json", "application/json", "A Chrome trace for Perfetto", _trace),
    )
}


def export(plan: Plan, target: str, **options: object) -> Export:
    """Write `plan` in another tool's format, or raise `InputError` with why that cannot be done."""
    found = find_target(target)
    given = read_options(found, options)
    if given.is_for_older_release and found.framework:
        found = found._replace(framework=found.framework.older)
    if reason := _refusal(plan, found):
        raise InputError(f"cannot export to {found.name}: {reason}")
    notes, warnings = found.notes(plan), draft_warnings(draft_of(plan))
    if limits := found.framework:
        notes = [*_imposed_notes(plan, limits, warnings), *notes]
        if plan.setup.changed(["framework"]) and not _runs_on(plan.setup.framework, limits):
            name = plan.setup.framework_name or "an inline one"
            notes.append(f"The plan was priced for framework: {name}. The export does not set it.")
    notes = warnings + notes
    return Export(found.write(plan, notes, given), notes)


def _runs_on(priced: Framework, limits: Limits) -> bool:
    return priced.runtime == limits.framework.runtime


def read_options(target: Target, options: Mapping[str, object]) -> ExportOptions:
    given = ExportOptions.parse(options)
    for key in sorted(given.model_fields_set - {*target.options}):
        owners = " or ".join(name for name, other in TARGETS.items() if key in other.options)
        raise InputError(f"{key} is for an export to {owners}, not to {target.name}.", key)
    return given


def refusal(plan: Plan, target: str) -> str | None:
    """Return why `target` cannot express `plan`, or None if it can."""
    return _refusal(plan, find_target(target))


def _refusal(plan: Plan, target: Target) -> str | None:
    return (target.framework and target.framework.refusal(plan.setup)) or target.refusal(plan)


def find_target(name: str) -> Target:
    try:
        return TARGETS[normal_key(name).replace("_", "-")]
    except KeyError:
        raise InputError(f"unknown target '{name[:80]}'. {suggest(name, TARGETS)}", "to") from None


def _imposed_notes(plan: Plan, framework: Limits, warnings: Sequence[str]) -> list[str]:
    imposed = framework.imposed(plan.setup)
    if not imposed:
        return []
    as_run = replace(plan.setup, **{key: value for key, value, _ in imposed})
    draft = draft_of(replace(plan, setup=as_run))
    planned_ms, run_ms = score(draft_of(plan)), score(draft)
    notes = [
        f"{framework.title} {reason}, so it runs this plan with {setting(key, value)}."
        for key, value, reason in imposed
    ]
    if duration(run_ms) != duration(planned_ms):
        notes.append(f"Expect {duration(run_ms)} a step there, not {duration(planned_ms)}.")
    return notes + [f"With that: {each}" for each in draft_warnings(draft) if each not in warnings]
