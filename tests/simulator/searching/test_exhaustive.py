"""The search finds what trying every combination finds, those that it rules out unseen included."""

from contextlib import suppress
from itertools import product

import pytest

from pipeloom.simulator import InputError, Scenario
from pipeloom.simulator.engine.memory import peak_memory_gib, usable_gib
from pipeloom.simulator.engine.scorer import score
from pipeloom.simulator.planning.planner import make_draft
from pipeloom.simulator.schedules import SCHEDULES
from pipeloom.simulator.searching import search
from pipeloom.simulator.spec.framework_limits import FRAMEWORKS
from pipeloom.simulator.spec.resolver import resolve

MODEL = {"layers": 6, "hidden": 4096, "heads": 32, "vocab": 32_000, "gated_mlp": True}
EVERYTHING = {
    "tp": [1, 2, 4],
    "pp": [1, 2, 4],
    "micro_batch_size": [1, 2, 4, 8],
    "order": [(name, n) for name, each in SCHEDULES.items() for n in each.virtual_stages[:3]],
    "layer_split": ["balanced", "even"],
    "recompute": ["none", "selective", "full"],
    "zero": [0, 1],
    "sequence_parallel": [False, True],
    "scatter_gather": [False, True],
    "p2p_overlap": [False, True],
    "dp_overlap": [False, True],
    "tp_overlap": ["none", "weight_grad", "paddle", "best"],
}
SWITCHES_ON = {"p2p_overlap": True, "dp_overlap": True, "scatter_gather": True}
PLAIN = SWITCHES_ON | {"tp_overlap": "weight_grad"}
ONE_LAYOUT = {"tp": 2, "pp": 2, "micro_batch_size": 2, "layer_split": "even", "zero": 0}
FEW = PLAIN | {"micro_batch_size": 1, "layer_split": "even", "sequence_parallel": True}
FEW |= {"recompute": "none"}
EXPERTS = MODEL | {
    "experts": 4,
    "experts_per_token": 2,
    "expert_ffn_hidden": 2048,
    "dense_layers": 1,
}


def every_plan(scenario, framework=None):
    """Return (ms, gib, fits, family) for each combination of the open keys, fastest first."""
    options = {key: values for key, values in EVERYTHING.items() if key not in scenario.to_dict()}
    plans = []
    for values in product(*options.values()):
        keys = scenario.to_dict() | dict(zip(options, values))
        schedule, stages = keys.pop("order")
        dp, left_over = divmod(4, keys["tp"] * keys["pp"] * keys.get("cp", 1))
        no_effect = (keys["zero"] and dp * keys.get("cp", 1) == 1) or (
            keys["pp"] == 1 and schedule != "1F1B"
        )
        if left_over or no_effect or keys.setdefault("schedule", schedule) != schedule:
            continue
        with suppress(InputError):
            setup = resolve(Scenario(**keys, dp=dp, virtual_stages=stages))
            if framework and (framework.refusal(setup) or framework.imposed(setup)):
                continue
            draft = make_draft(setup)
            gib = max(peak_memory_gib(draft))
            family = (setup.tp, setup.pp, schedule)
            plans.append((score(draft), gib, gib <= usable_gib(draft), family))
    return sorted(plans)


@pytest.mark.parametrize(
    ("fixed", "framework"),
    [
        (PLAIN | {"memory_gib": 14, "sequence_parallel": True}, None),
        (PLAIN | {"tp": 1, "sequence_parallel": False, "slow_ranks": {1: 1.7}}, None),
        (ONE_LAYOUT | SWITCHES_ON | {"recompute": "none", "sequence_parallel": True}, None),
        (ONE_LAYOUT | {"schedule": "ZBH1", "flash_attention": False, "gpus_per_node": 2}, None),
        ({"tp": 1, "pp": 2, "schedule": "1F1B", "tp_overlap": "none", "micro_batch_size": 1}, None),
        ({"tp": 2, "dp_overlap": True, "recompute": "none", "micro_batch_size": 1}, "megatron"),
        (ONE_LAYOUT | {"dp_overlap": True, "recompute": "none"}, "paddle"),
        (ONE_LAYOUT | {"dp_overlap": True, "sequence_parallel": False}, "torch"),
        (FEW | {"cp": 2, "zero": 3, "fp8": True}, None),
        (FEW | {"model": EXPERTS, "ep": 2, "recompute": "full", "recompute_layers": 1}, None),
        (FEW | {"model": EXPERTS, "ep": 2, "tp": 1, "pp": 2, "zero": 1, "ep_overlap": True}, None),
    ],
)
def test_the_best_plans_and_the_frontier_are_those_of_exhaustive_search(fixed, framework):
    scenario = Scenario(**{"model": MODEL, "global_batch_size": 8} | fixed)
    priced = scenario.replace(framework=framework and FRAMEWORKS[framework].framework.name)
    best_by_family, frontier = {}, []
    for ms, gib, fits, family in every_plan(priced, FRAMEWORKS.get(framework)):
        if fits:
            best_by_family.setdefault(family, ms)
        if fits and (not frontier or gib <= 0.9 * frontier[-1][1]):
            frontier.append((ms, gib))
    found = search(scenario, 4, framework=framework, top=min(6, len(best_by_family)))
    assert [result.step_ms for result in found.results] == pytest.approx(
        [*best_by_family.values()][:6]
    )
    assert [(result.step_ms, max(result.peak_memory_gib)) for result in found.frontier] == [
        pytest.approx(point) for point in frontier
    ]


def test_when_nothing_fits_the_leanest_plan_is_shown_with_what_to_change():
    fixed = PLAIN | {"recompute": "none", "sequence_parallel": True, "layer_split": "even"}
    scenario = Scenario(model=MODEL, global_batch_size=8, memory_gib=6, **fixed)
    found = search(scenario, 4)
    (result,) = found.results
    assert max(result.peak_memory_gib) == pytest.approx(
        min(plan[1] for plan in every_plan(scenario))
    )
    assert not result.fits and found.frontier == []
    assert found.verdict.startswith("Nothing fits on 4 GPUs") and "it fits" in found.verdict
    assert "fixes recompute" in found.notes[-1]
    gpus = found.to_dict()["results"][0]["remedy"]["gpus"]
    assert gpus > 4 and found.verdict.endswith(f"That takes {gpus} GPUs.")
