"""How many GPUs a training needs, and its days and cost on each count."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator

from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.schema import PositiveAmount
from pipeloom.simulator.results.result import Result
from pipeloom.simulator.sizing import Sizing, size
from pipeloom.simulator.sizing.answer import label_of
from pipeloom.simulator.spec.scenario import Scenario
from pipeloom.web.figures.sizes import Point, sizes_figure
from pipeloom.web.figures.style import Json
from pipeloom.web.views.inputs import RunnerOptions, to_panel
from pipeloom.web.views.table import plan_label, plan_switches, result_row

# These describe the panel's one layout, and each count of GPUs gets its own.
_SEARCHED_KEYS = (
    *("pp", "tp", "dp", "cp", "ep", "expert_tp", "ep_overlap", "schedule", "virtual_stages"),
    *("micro_batches", "micro_batch_size", "layer_split", "recompute", "recompute_layers"),
    *("zero", "sequence_parallel", "scatter_gather", "tp_overlap"),
)
_TITLES = {"days": "Days", "cost": "Cost", "gpu_hours": "GPU hours", "tokens_per_s": "Tokens/s"}


def _counts(text: object) -> object:
    words = re.findall(r"[^\s,]+", text) if isinstance(text, str) else ["?"]
    if not all(re.fullmatch(r"[1-9][0-9]{0,17}", word) for word in words):
        raise InputError("GPUs are whole counts such as 64, 128, 1024.", "counts")
    return list(map(int, words)) or None


class _SizeOptions(RunnerOptions):
    counts: Annotated[tuple[int, ...] | None, BeforeValidator(_counts)] = None
    days: PositiveAmount | None = None


def size_view(scenario: Scenario, options: Mapping[str, Any]) -> Json:
    asked = _SizeOptions.parse(options)
    if scenario.model is None or scenario.costs is not None:
        raise InputError("direct costs hold for one layout. Choose a model to size.", "model")
    if asked.days is not None and scenario.tokens is None:
        raise InputError("a deadline needs the training's tokens, such as 2T.", "tokens")
    freed = scenario.replace(**dict.fromkeys(_SEARCHED_KEYS))
    found = size(freed, asked.counts, days=asked.days, framework=asked.runs_on)
    return {
        "verdict": found.verdict,
        "fits": found.best is not None,
        "facts": asked.facts,
        "notes": [f"Skipped {gpus:,}: {reason}" for gpus, reason in found.skipped] + found.notes,
        "rows": [_row(result, found) for result in found.sizes],
        "figures": _figures(found),
    }


def _row(result: Result, found: Sizing) -> Json:
    row = result_row(result, found.sizes[0])
    row["figures"].pop("against_best", None)  # The counts' steps need not be the same work.
    return row | {
        "gpus": f"{result.setup.gpus:,}",
        "batch": f"{result.setup.global_batch_size:,}",
        "label": plan_label(result.setup),
        "switches": plan_switches(result.setup),
        "is_answer": result is found.best,
        "scenario": to_panel(result.setup),
    }


def _figures(found: Sizing) -> list[Json]:
    """Draw the first two of `_TITLES` that the results have."""
    keys = [key for key in _TITLES if found.sizes and getattr(found.sizes[0], key) is not None]
    return [
        sizes_figure(
            _TITLES[key],
            [Point(it.setup.gpus, getattr(it, key), it.fit, label_of(it)) for it in found.sizes],
            found.deadline_days if key == "days" else None,
        )
        for key in keys[:2]
    ]
