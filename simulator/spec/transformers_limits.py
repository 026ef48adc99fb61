"""Which models run as `transformers` implements them, and the settings that those cannot honour."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.wording import setting
from pipeloom.simulator.spec.models.model import Model
from pipeloom.simulator.spec.models.mtp import without_mtp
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
MTP_NOTE = (
    "The config's multi-token prediction layers are left out, as transformers leaves them out."
)


def model_as_run(model: Model, name: object) -> Model:
    """A config.json's multi-token prediction is not run. That of other models is refused."""
    if not (model.mtp_layers and _has_config(name)):
        return model
    return without_mtp(model).model_copy(update={"notes": (*(model.notes or ()), MTP_NOTE)})


def setup_as_run(setup: Setup) -> Setup:
    model = setup.model and model_as_run(setup.model, setup.model_name)
    return setup if model is setup.model else replace(setup, model=model)


def _has_config(name: object) -> bool:
    return isinstance(name, str) and not preset_name(name)


def runs_through_transformers(setup: Setup) -> bool:
    model = setup.model
    return model is not None and _needs_transformers(model, setup.model_name, setup.lora_rank)


def _needs_transformers(model: Model, name: object, lora_rank: int | None) -> bool:
    """LoRA does, and so does a model with a config.json that the built-in one cannot match."""
    if lora_rank or not _has_config(name):
        return bool(lora_rank)
    try:
        without_mtp(model).check_runnable()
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
        model_as_run(model, name).check_runnable()
