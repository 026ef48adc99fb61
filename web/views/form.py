"""What the side panel shows: its fields, and for a scenario their defaults and mistakes."""

from collections.abc import Mapping
from math import gcd
from typing import Any

from pydantic import Field

from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.schema import Schema
from pipeloom.simulator.formats.targets import TARGETS
from pipeloom.simulator.inference.stages import resolve_inference
from pipeloom.simulator.spec.framework_limits import FRAMEWORKS
from pipeloom.simulator.spec.resolver import resolve
from pipeloom.simulator.spec.scenario import Name, Scenario
from pipeloom.simulator.spec.setup import Setup
from pipeloom.web.figures.progress import progress_figures
from pipeloom.web.figures.style import Json
from pipeloom.web.typed_keys import Keys, without_mistakes
from pipeloom.web.views.fields import sections
from pipeloom.web.views.inputs import RunnerOptions, from_panel

EXAMPLE: Json = {
    "model": "llama3-70b",
    "device": "h100",
    "pp": 4,
    "tp": 8,
    "dp": 2,
    "micro_batches": 12,
    "seq_len": 8192,
    "sequence_parallel": True,
    "zero": 1,
}
# The keys of the example that follow the model, until the user types them.
SUGGESTED = ("pp", "tp", "ep", "expert_tp", "seq_len")
EXAMPLE_COSTS = {
    "forward_ms": 10,
    "backward_input_ms": 11,
    "backward_weight_ms": 9,
    "p2p_ms": 2,
    "optimizer_ms": 8,
    "activation_gib": 8,
}
_SUGGESTED_EP = 8  # One node's GPUs.


class _FormOptions(RunnerOptions):
    suggested: tuple[Name, ...] = ()
    problems: dict[str, str] = Field(default_factory=dict)
    """About the keys that had to be left out to make a scenario."""


def choices_view(_: Scenario, options: Mapping[str, Any]) -> Json:
    """What the page needs before it has a scenario."""
    Schema.parse(options)
    return {
        "example": EXAMPLE,
        "suggested": SUGGESTED,
        # What each kind of scenario starts with.
        "starts": {
            "model": {"model": EXAMPLE["model"]},
            "costs": {"costs": EXAMPLE_COSTS},
            "inference": {"model": EXAMPLE["model"], "prompt_len": 1024, "new_tokens": 128},
        },
        "sections": [
            {"title": title, "fields": [field.to_dict() for field in fields]}
            for title, fields in sections().items()
        ],
        "frameworks": {name: limits.title for name, limits in FRAMEWORKS.items()},
        "run_figures": progress_figures(),
        "exports": [
            {"name": target.name, "file_name": target.file_name, "summary": target.summary}
            for target in TARGETS.values()
        ],
    }


def form_view(scenario: Scenario, options: Mapping[str, Any]) -> Json:
    """Never refuses the scenario: it lists its mistakes, and describes what is left of it."""
    asked = _FormOptions.parse(options)
    suggestions = _suggestions(scenario, asked.suggested)

    def read(keys: Keys) -> Setup:
        given = Scenario.parse(keys)
        if given.mode == "inference":
            return resolve_inference(given)
        return resolve(asked.priced(from_panel(given)))

    setup, problems = without_mistakes(scenario.to_dict() | suggestions, read, asked.problems)
    reply: Json = {"suggestions": suggestions, "problems": problems}
    if setup is None:
        return reply
    fields = [field for listed in sections().values() for field in listed]
    if asked.limits and not asked.limits.refusal(setup):
        # The keys with which the scenario's own plan is the one that this framework would run.
        reply["as_run"] = {key: value for key, value, _ in asked.limits.imposed(setup)}
        if setup.costs is None and "framework" not in scenario.model_fields_set:
            reply["as_run"]["framework"] = setup.framework_name
    return reply | {
        "defaults": _defaults(setup),
        "applying": [field.key for field in fields if field.when and field.when(setup)],
    }


def _defaults(setup: Setup) -> Json:
    values = setup.to_scenario().to_dict()
    if setup.costs is not None:
        values["costs"] = setup.costs.model_dump(mode="json")
    return values | {
        "global_batch_size": setup.global_batch_size,
        "framework": setup.framework.name,
        "expert_tp": setup.tp,
        "lora_alpha": setup.lora_rank,
    }


def _suggestions(scenario: Scenario, keys: tuple[str, ...]) -> Json:
    """Return the example's values for `keys`, cut down to what the model allows."""
    try:
        model = resolve(Scenario(model=scenario.model)).model if keys else None
    except InputError:
        return {}
    if model is None:
        return {}
    sizes = [size for layer in model.layer_specs.distinct for size in layer.sharded_sizes.values()]
    values: Json = {
        "pp": min(EXAMPLE["pp"], model.layers),
        "tp": gcd(EXAMPLE["tp"], *sizes),
        "seq_len": min(EXAMPLE["seq_len"], model.context) if scenario.mode == "training" else None,
        "expert_tp": 1 if model.experts else None,
    }
    layout = dict(scenario) | {key: values[key] for key in values.keys() & keys}
    groups = layout["tp"] * scenario.cp * scenario.dp // (layout["expert_tp"] or layout["tp"])
    values["ep"] = gcd(_SUGGESTED_EP, model.experts, groups) if model.experts else None
    return {key: value for key, value in values.items() if key in keys}
