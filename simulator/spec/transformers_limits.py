"""Which models run as `transformers` implements them, and the settings that those cannot honour."""

from collections.abc import Callable
from typing import Any

from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.wording import setting
from pipeloom.simulator.spec.models.model import Model
from pipeloom.simulator.spec.models.presets import preset_name
from pipeloom.simulator.spec.scenario import Scenario
from pipeloom.simulator.spec.setup import Setup

# {key: whether such a model runs with this value of it}
_RUNS: dict[str, Callable[[Any], bool]] = {
    "tp": lambda value: value == 1,
    "cp": lambda value: value == 1,
    "ep": lambda value: value == 1,
    "expert_tp": lambda value: value in (None, 1),
    "tp_overlap": lambda value: value in ("none", "weight_grad"),
    "recompute": lambda value: value in ("none", "full"),
    "fp8": lambda value: not value,
    "fp32_residual": lambda value: not value,
}


def runs_through_transformers(setup: Setup) -> bool:
    model = setup.model
    return model is not None and _needs_transformers(model, setup.model_name, setup.lora_rank)


def _needs_transformers(model: Model, name: object, lora_rank: int | None) -> bool:
    """LoRA does, and so does a model with a config.json that the built-in one cannot match."""
    if lora_rank or not isinstance(name, str) or preset_name(name):
        return bool(lora_rank)
    try:
        model.check_runnable()
    except InputError:
        return True
    return False


def check_transformers_keys(setup: Setup | Scenario) -> None:
    if setup.model is None:
        raise InputError("this plan has no model. Add `model` to its scenario.", "model")
    found = {key: getattr(setup, key) for key in _RUNS if not _RUNS[key](getattr(setup, key))}
    if found:
        what = "LoRA" if setup.lora_rank else "this model"
        raise InputError(
            f"{what} runs through transformers, and so without "
            f"{', '.join(setting(*each) for each in found.items())}. It runs with pp, dp, zero and "
            "recompute: full.",
            next(iter(found)),
        )


def check_model_runs(model: Model, keys: Setup | Scenario) -> None:
    """Refuse a model that the executor would, as far as that shows without torch."""
    name = keys.model_name if isinstance(keys, Setup) else keys.model
    if _needs_transformers(model, name, keys.lora_rank):
        check_transformers_keys(keys)
    else:
        model.check_runnable()
