"""What workers do. Tasks return finished bytes, so the server only passes them on.

The dashboard's views are imported on first use, since scripts never need them.
"""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from math import isfinite
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeGuard

from pydantic_core import to_json

from pipeloom.api.limits import MAX_TIMELINE_JOBS
from pipeloom.api.machine import Machine
from pipeloom.api.workers.uploads import files_in
from pipeloom.simulator import (
    Plan,
    Scenario,
    Timeline,
    compare,
    diff,
    make_plan,
    simulate,
    simulate_inference,
    size,
)
from pipeloom.simulator.analysis import analyze_uploads
from pipeloom.simulator.base.errors import InputError, LimitError, suggest
from pipeloom.simulator.base.gc_pause import gc_paused
from pipeloom.simulator.engine.timeline_file import timeline_to_dict
from pipeloom.simulator.formats.chrome_trace import chrome_trace
from pipeloom.simulator.formats.targets import TARGETS, export, find_target, read_options
from pipeloom.simulator.plan.plan_file import plan_from_dict, plan_to_dict
from pipeloom.simulator.planning.drafts import draft_jobs
from pipeloom.simulator.planning.lowering import lower
from pipeloom.simulator.planning.memory_warning import draft_warnings, memory_warnings
from pipeloom.simulator.planning.overlap.pairs import add_pairs
from pipeloom.simulator.planning.planner import draft_of, make_draft
from pipeloom.simulator.results.overlap_report import overlap_report
from pipeloom.simulator.results.result import simulate_draft
from pipeloom.simulator.results.run_folder import RunFolder, is_run_folder
from pipeloom.simulator.schedules import AUTO, SCHEDULES
from pipeloom.simulator.searching import search
from pipeloom.simulator.spec.device import device_names, load_device
from pipeloom.simulator.spec.framework import framework_names
from pipeloom.simulator.spec.models.hf_config import model_from_config
from pipeloom.simulator.spec.models.parameters import parameter_count
from pipeloom.simulator.spec.models.presets import preset_model, preset_names
from pipeloom.simulator.spec.resolver import resolve
from pipeloom.simulator.spec.setup import Setup

ScenarioOrPlan = Scenario | bytes  # The bytes are a stored plan's file.
Side = Literal["measured", "predicted"]


class Window(NamedTuple):
    start_ms: float
    end_ms: float

    def given(self) -> dict[str, float]:
        return {edge: ms for edge, ms in self._asdict().items() if isfinite(ms)}


class Download(NamedTuple):
    content: bytes
    file_name: str
    media_type: str
    notes: list[str]


class NewPlan(NamedTuple):
    file: bytes
    summary: bytes  # Its simulated result, without the jobs.


def encode(document: object) -> bytes:
    return json.dumps(document, allow_nan=False, separators=(",", ":")).encode()


def noted_reply(task: Callable[[], bytes], notes: Sequence[str]) -> bytes:
    return encode(_noted(json.loads(task()), notes)) if notes else task()


def _noted(document: dict[str, Any], notes: Sequence[str]) -> dict[str, Any]:
    return document | {"notes": list(dict.fromkeys([*notes, *document.get("notes", ())]))}


def simulation(source: ScenarioOrPlan, jobs: bool) -> bytes:
    if _is_inference(source):
        return encode(simulate_inference(source).to_dict())
    return encode(simulate(_opened(source)).to_dict(jobs))


def sizing(
    scenario: Scenario, gpus: list[int] | None, days: float | None, framework: str | None
) -> bytes:
    return encode(size(scenario, gpus, days=days, framework=framework).to_dict())


def difference(a: ScenarioOrPlan, b: ScenarioOrPlan) -> bytes:
    return encode(diff(_opened(a), _opened(b)).to_dict())


def comparison(scenario: Scenario, schedules: list[str] | None, jobs: bool) -> bytes:
    return encode(compare(scenario, schedules).to_dict(jobs))


def overlap(scenario: Scenario, policy: str, window_us: float) -> bytes:
    return encode(overlap_report(scenario, policy, window_us).to_dict())


def layout_search(scenario: Scenario, gpus: int | None, framework: str | None, top: int) -> bytes:
    return encode(search(scenario, gpus, framework=framework, top=top).to_dict())


def plan_with_lora(plan_file: bytes, keys: Mapping[str, Any]) -> NewPlan:
    """Keep the plan's layout, split and job order."""
    plan = _plan_of(plan_file)
    given = plan.setup
    setup = resolve(
        plan.scenario.replace(**keys),
        model=given.model,
        device=given.device,
        framework=given.framework,
        jobs=plan.jobs,
    )
    return new_plan(lower(add_pairs(draft_jobs(setup, plan.placement, plan.jobs))))


def new_plan(source: ScenarioOrPlan | Plan, notes: Sequence[str] = ()) -> NewPlan:
    result = simulate(source if isinstance(source, Plan) else _opened(source))
    summary = _noted(result.to_dict(jobs=False), notes)
    return NewPlan(encode(plan_to_dict(result.plan)), encode(summary))


def exported(source: ScenarioOrPlan, target: str, options: Mapping[str, Any]) -> Download:
    if target == "plan":
        for key in options:
            raise InputError(f"{key} is for an export to another format, not to plan.", key)
        plan = _plan_of(source)
        notes = draft_warnings(draft_of(plan))  # A plan from an earlier release has none.
        file = encode(plan_to_dict(replace(plan, notes=tuple(notes))))
        return Download(file, "plan.json", "application/json", notes)
    found = find_target(target)
    read_options(found, options)
    if found.name == "trace" and _is_inference(source):
        result = simulate_inference(source)
        notes = memory_warnings(result.setup, result.peak_memory_gib)
        trace = chrome_trace(result.timeline, "Inference", notes=notes)
        return Download(encode(trace), found.file_name, found.media_type, notes)
    text, notes = export(_plan_of(source), target, **options)
    return Download(text.encode(), found.file_name, found.media_type, notes)


def timeline(source: ScenarioOrPlan, window: Window) -> bytes:
    if _is_inference(source):
        return _windowed(simulate_inference(source).timeline, window)
    resolved = resolve(source) if isinstance(source, Scenario) else source
    return _windowed(_predicted(resolved), window)


def run_timeline(folder: Path, plan_file: bytes, side: Side, window: Window) -> bytes:
    shown = _measured(folder) if side == "measured" else _predicted_by_run(folder, plan_file)
    return _windowed(shown, window)


def analysis(
    content_type: str,
    body: bytes,
    view: Mapping[str, Any] | None,
    layout: tuple[int | None, int | None, int | None],
) -> bytes:
    found = analyze_uploads(files_in(content_type, body), *layout)
    if view is None:
        return encode(found.to_dict())
    from pipeloom.web.views import trace_view

    return _encode_view(trace_view(found, view))


def inline_model(config: object) -> bytes:
    model = model_from_config(config)
    table = model.model_dump(mode="json", exclude_defaults=True)
    return encode({"model": table, "parameters": parameter_count(model)})


def presets(machine: Machine, max_file_bytes: int) -> bytes:
    models = {name: preset_model(name).model_dump(mode="json") for name in preset_names()}
    shown = {"memory_gib", "gpus_per_node", "inter_node_gbit_s", "default_dtype"}
    devices = {name: load_device(name).model_dump(include=shown) for name in device_names()}
    offer = {
        "gpus": len(machine.gpus),
        "cores": machine.cores,
        "memory_gib": round(machine.memory_gib, 1),
        "max_cpu_ranks": machine.max_cpu_ranks,
    }
    names = {"schedules": [*SCHEDULES, AUTO], "exports": ["plan", *TARGETS]}
    names["frameworks"] = list(framework_names())
    service = {"machine": offer, "max_file_bytes": max_file_bytes}
    return encode({"models": models, "devices": devices, **names, **service})


@gc_paused()  # A large chart is then freed before the collector walks it.
def dashboard_view(
    name: str, scenario: Scenario, options: Mapping[str, Any], plan_file: bytes | None
) -> bytes:
    from pipeloom.web.views import PLAN_VIEWS, VIEWS

    if name not in (known := VIEWS if plan_file is None else PLAN_VIEWS):
        raise InputError(f"there is no view '{name[:80]}'. {suggest(name, known)}")
    if plan_file is None:
        return _encode_view(VIEWS[name](scenario, options))
    return _encode_view(PLAN_VIEWS[name](scenario, options, _plan_of(plan_file)))


def dashboard_run_view(folder: Path, plan_file: bytes, options: Mapping[str, Any]) -> bytes:
    from pipeloom.web.views import run_view

    return _encode_view(run_view(_predicted_by_run(folder, plan_file), _measured(folder), options))


def _encode_view(view: object) -> bytes:
    """A view holds many numbers, which this writes several times as fast as `json` does."""
    return to_json(view, inf_nan_mode="null")


def _is_inference(source: ScenarioOrPlan) -> TypeGuard[Scenario]:
    return isinstance(source, Scenario) and source.mode == "inference"


def _opened(source: ScenarioOrPlan) -> Scenario | Plan:
    return source if isinstance(source, Scenario) else _plan_of(source)


def _plan_of(source: ScenarioOrPlan) -> Plan:
    return make_plan(source) if isinstance(source, Scenario) else plan_from_dict(json.loads(source))


@functools.lru_cache(maxsize=1)  # A large timeline is asked for window after window.
def _predicted(source: Setup | bytes) -> Timeline:
    if isinstance(source, bytes):
        return simulate(_plan_of(source)).timeline
    return simulate_draft(make_draft(source)).timeline


def _predicted_by_run(folder: Path, plan_file: bytes) -> Timeline:
    """A run prices its plan anew for the device that it finds."""
    if is_run_folder(folder):
        return simulate(RunFolder(folder).plan()).timeline
    return _predicted(plan_file)


def _measured(folder: Path) -> Timeline:
    measured = RunFolder(folder).median_timeline()
    if measured is None:
        raise InputError("this run recorded no timeline.")
    return measured


def _windowed(shown: Timeline, window: Window) -> bytes:
    count = sum(
        span.end_ms >= window.start_ms and span.start_ms <= window.end_ms
        for spans in shown.jobs
        for span in spans
    )
    if count > MAX_TIMELINE_JOBS:
        raise LimitError(
            f"{count:,} jobs are above the limit of {MAX_TIMELINE_JOBS:,} in one reply. Ask for a "
            f"part of the step's {shown.step_ms:g} ms with start_ms and end_ms.",
            "end_ms",
        )
    return encode(timeline_to_dict(shown, *window))
