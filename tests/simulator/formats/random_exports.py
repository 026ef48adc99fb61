"""Seeded plans over every switch, of which each target takes its share."""

import random
from contextlib import suppress

from pipeloom.simulator import InputError, Scenario, make_plan
from pipeloom.simulator.formats.targets import refusal
from pipeloom.simulator.spec.resolver import resolve

SWITCHES = {
    "pp": (1, 2, 3, 4),
    "tp": (1, 2),
    "dp": (1, 2, 3, 4),
    "cp": (1, 1, 2),
    "micro_batch_size": (1, 3),
    "zero": (0, 1, 2, 3),
    "dtype": ("bf16", "bf16", "bf16", "fp16", "fp32"),
    "recompute": ("none", "selective", "full"),
    "sequence_parallel": (True, True, False),
    "tp_overlap": ("weight_grad", "none", "pipelined"),
    "grad_dtype": ("fp32", "fp32", "bf16"),
    **dict.fromkeys(("fp8", "fp32_residual"), (False, False, False, True)),
    **dict.fromkeys(("flash_attention", "p2p_overlap", "dp_overlap"), (True, True, True, False)),
}
EXPERT_SWITCHES = {"ep": (1, 2, 2, 4), "expert_tp": (None, 1, 2), "ep_overlap": (False, True)}


def random_plans(target, limits, models, each, **choices):
    """Return `each` plans of each model that `target` accepts."""
    dice, plans = random.Random(19), []
    for count, model in enumerate(models, 1):
        has_experts = resolve(Scenario(model=model)).model.experts
        switches = SWITCHES | (EXPERT_SWITCHES if has_experts else {}) | choices
        for _ in range(5000):
            keys = {key: dice.choice(values) for key, values in switches.items()}
            keys["micro_batches"] = keys["pp"] * dice.randint(1, 3)
            if keys["cp"] > 1:
                keys["cp_exchange"] = dice.choice(("ring", "all_to_all"))
            if keys["recompute"] == "full":
                keys["recompute_layers"] = dice.choice((None, 1, 2))
            with suppress(InputError):
                scenario = Scenario(model=model, layer_split="even", seq_len=96, **keys)
                if not limits.refusal(resolve(scenario)):
                    plans.append(make_plan(scenario))
                    assert refusal(plans[-1], target) is None
            if len(plans) == count * each:
                break
        assert len(plans) == count * each, f"{target} takes too few plans of {model}"
    return plans
