"""From a scenario with `mode: inference` to its stages, one on each rank."""

from dataclasses import replace

from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.inference.costs import decoding_ms, lengths, prompt_ms
from pipeloom.simulator.plan.plan import Plan
from pipeloom.simulator.planning.balance import Loads, balance
from pipeloom.simulator.planning.layer_split import split_layers
from pipeloom.simulator.schedules.stages import make_stages
from pipeloom.simulator.spec.models.model import Model
from pipeloom.simulator.spec.models.per_layer import PerLayer
from pipeloom.simulator.spec.resolver import resolve
from pipeloom.simulator.spec.scenario import Scenario, Use, keys_for
from pipeloom.simulator.spec.setup import Setup

TRAINING_KEYS = keys_for(Use.TRAINING)
_INSTEAD = {"seq_len": "Give prompt_len and new_tokens", "costs": "Give a model in its place"}


def resolve_inference(scenario: Scenario, model: Model | None = None) -> Setup:
    """Return the checked setup. A `model` that is known already is not looked up again."""
    for key in changed_training_keys(scenario):
        fix = _INSTEAD.get(key, "Remove it")
        raise InputError(f"{key} applies to training, not to mode: inference. {fix}.", key)
    if scenario.model is None:
        raise InputError("inference needs a model, such as 'model: llama3-8b'.", "model")
    if isinstance(split := scenario.layer_split, tuple) and len(split) != scenario.pp:
        raise InputError(
            f"layer_split has {len(split)} entries, but inference has one stage on each of the "
            f"{scenario.pp} ranks.",
            "layer_split",
        )
    own = {"prompt_len": scenario.prompt_len, "new_tokens": scenario.new_tokens}
    total = sum(filter(None, own.values())) if all(own.values()) else None
    if model is None and not isinstance(scenario.model, str) and total:
        model = scenario.model.complete(total)
    setup = resolve(scenario.replace(mode="training", **dict.fromkeys(own)), model=model)
    assert setup.model is not None
    if total and setup.model.learned_positions and total > setup.model.context:
        raise InputError(
            f"prompt_len {scenario.prompt_len} and new_tokens {scenario.new_tokens} are more than "
            f"the model's {setup.model.context} positions.",
            "prompt_len",
        )
    return replace(
        setup, mode="inference", prompt_len=scenario.prompt_len, new_tokens=scenario.new_tokens
    )


def changed_training_keys(scenario: Scenario) -> list[str]:
    defaults = {key: Scenario.model_fields[key].default for key in TRAINING_KEYS}
    if scenario.virtual_stages == 1:
        del defaults["virtual_stages"]
    return [key for key, default in defaults.items() if getattr(scenario, key) != default]


def plan_inference(setup: Setup) -> Plan:
    """The programs are empty: which passes run depends on where the sequences end."""
    if setup.layer_split == "fit":
        raise InputError(
            "layer_split: fit is for training. Use balanced, even or a list.", "layer_split"
        )
    placement = tuple(range(setup.pp))
    if setup.model is None or setup.layer_split != "balanced":
        split = split_layers(setup, placement)
    else:
        split = balance(_loads(setup), placement, setup.slow_ranks)
    return Plan(setup, make_stages(placement, split), ((),) * setup.pp)


def _loads(setup: Setup) -> Loads:
    """Return each block's time over a whole generation."""
    prompt_len, new_tokens = lengths(setup)
    prompt, typical = prompt_ms(setup), decoding_ms(setup, keys=prompt_len + new_tokens / 2)

    def whole(first: float, later: float) -> float:
        return first + (new_tokens - 1) * later

    return Loads(
        PerLayer.of(map(whole, prompt.layers, typical.layers)),
        whole(prompt.embedding, typical.embedding),
        whole(prompt.head, typical.head),
        new_tokens * setup.device.job_overhead_us / 1e3,
    )
