"""A run as clients see it: its row, what its plan is of, and what its folder holds."""

import asyncio
from typing import Any

from pipeloom.api.data_folder import DataFolder
from pipeloom.api.runs.request import MODEL_FOLDER
from pipeloom.api.store.runs import Run
from pipeloom.simulator.results.run_folder import RunFolder
from pipeloom.simulator.spec.mesh import AXES
from pipeloom.simulator.spec.run_options import DEFAULT_REHEARSAL_STEPS, DEFAULT_STEPS

_LAYOUT_KEYS = (*AXES, "ep")
_BATCH_KEYS = ("dp", "micro_batches", "micro_batch_size")


async def run_records(folder: DataFolder, *runs: Run) -> list[dict[str, Any]]:
    """Return a `schemas.stored.RunReply` for each run."""
    return await asyncio.to_thread(lambda: [_record(folder, run) for run in runs])


def has_model(folder: DataFolder, run: Run) -> bool:
    return run.status == "succeeded" and (folder.run_dir(run.id) / MODEL_FOLDER).is_dir()


def expectation(request: dict[str, Any], step_ms: float) -> dict[str, Any]:
    """Return the step to reach, unless data or an earlier run decides, and a rehearsal's time."""
    if request.get("rehearse"):
        steps = request.get("steps", DEFAULT_REHEARSAL_STEPS)
        return {"steps": steps, "expected_s": steps * step_ms / 1000}
    is_open = "resume" in request or "eval" in request
    return {"steps": request.get("steps", None if is_open else DEFAULT_STEPS), "expected_s": None}


def _record(folder: DataFolder, run: Run) -> dict[str, Any]:
    record, scenario = run._asdict(), run.scenario
    record |= expectation(run.request, record.pop("plan_step_ms"))
    model = scenario.get("model")
    dp, micro_batches, micro_batch_size = (scenario.get(key, 1) for key in _BATCH_KEYS)
    return record | {
        "name": run.request.get("name"),
        "model": "inline" if isinstance(model, dict) else model,
        "layout": {key: scenario.get(key, 1) for key in _LAYOUT_KEYS},
        "global_batch_size": dp * micro_batches * micro_batch_size,
        "steps": run.result["steps"] if run.result else record["steps"],
        "has_checkpoint": bool(RunFolder(folder.run_dir(run.id)).checkpoints()),
        "has_model": has_model(folder, run),
    }
