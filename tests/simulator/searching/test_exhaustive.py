"""The search finds what trying every combination finds, those that it rules out unseen included."""

from contextlib import suppress
from itertools import product

import pytest

from pipeloom.simulator import InputError, Scenario, searching
from pipeloom.simulator.costs.fit import fit_of
from pipeloom.simulator.engine.memory import peak_memory_gib
from pipeloom.simulator.engine.scorer import score
from pipeloom.simulator.planning.planner import make_draft
from pipeloom.simulator.schedules import SCHEDULES
from pipeloom.simulator.searching import best_plan, search, tree
from pipeloom.simulator.searching.offered import lacked_keys
from pipeloom.simulator.searching.space import Space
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
    "zero": [0, 1, 2, 3],
    "cp": [1, 2, 4],
    "cp_exchange": ["ring", "all_to_all"],
    "sequence_parallel": [False, True],
    "scatter_gather": [False, True],
    "p2p_overlap": [False, True],
    "dp_overlap": [False, True],
    "tp_overlap": ["none", "weight_grad", "paddle", "best"],
}
OF_EXPERTS = {"ep": [1, 2, 4], "expert_tp": [1, 2, 4], "ep_overlap": [False, True]}
SWITCHES_ON = {"p2p_overlap": True, "dp_overlap": True, "scatter_gather": True}
NO_CP = {"cp": 1, "cp_exchange": "ring"}
UNPAIRED = SWITCHES_ON | {"tp_overlap": "weight_grad"}
PLAIN = UNPAIRED | NO_CP
ONE_LAYOUT = {"tp": 2, "pp": 2, "micro_batch_size": 2, "layer_split": "even", "zero": 0} | NO_CP
FEW = UNPAIRED | {"micro_batch_size": 1, "layer_split": "even", "sequence_parallel": True}
FEW |= {"recompute": "none"}
EXPERTS = MODEL | {
    "experts": 4,
    "experts_per_token": 2,
    "expert_ffn_hidden": 2048,
    "dense_layers": 1,
}


SMALL_MOE = FEW | {"model": EXPERTS, "ep_overlap": False}
# Calibration may scale the parts of memory either way.
CALIBRATED = {"base": "h100", "state_factor": 0.7, "activation_factor": 0.6, "logit_copies": 2}


@pytest.fixture(autouse=True)
def no_tuning_by_stage(monkeypatch):
    """Other tests cover those many splits and counts, and the last step from zero 2 to 1."""
    monkeypatch.setattr(Space, "may_mend", lambda *_: False)
    monkeypatch.setattr(searching, "with_zero_1", lambda _space, found, _limit: found)


def every_plan(scenario, framework=None):
    """Return (ms, gib, fit, family) for each combination of the open keys, fastest first."""
    fixed = scenario.to_dict()
    options = EVERYTHING | (OF_EXPERTS if "experts" in fixed["model"] else {})
    options = {key: values for key, values in options.items() if key not in fixed}
    base = resolve(Scenario(**{key: fixed[key] for key in ("model", "device") if key in fixed}))
    plans = []
    for values in product(*options.values()):
        keys = fixed | dict(zip(options, values))
        schedule, stages = keys.pop("order")
        dp, left_over = divmod(4, keys["tp"] * keys["pp"] * keys["cp"])
        unsharded = keys["pp"] == 4 or (dp * keys["cp"] == 1 and "ep" not in keys)
        no_effect = (keys["zero"] and unsharded and "zero" not in fixed) or (
            keys["pp"] == 1 and schedule != keys.get("schedule", "1F1B")
        )
        if left_over or no_effect or keys.setdefault("schedule", schedule) != schedule:
            continue
        with suppress(InputError):
            setup = resolve(Scenario(**keys, dp=dp, virtual_stages=stages), device=base.device)
            if framework and (framework.refusal(setup) or framework.imposed(setup)):
                continue
            if framework and lacked_keys(framework, setup):
                continue
            draft = make_draft(setup)
            gib = max(peak_memory_gib(draft))
            plans.append((score(draft), gib, fit_of(setup, gib), (setup.tp, setup.pp, schedule)))
    return sorted(plans)


@pytest.mark.parametrize(
    ("fixed", "framework"),
    [
        (PLAIN | {"memory_gib": 14, "sequence_parallel": True, "layer_split": "balanced"}, None),
        (PLAIN | {"tp": 1, "sequence_parallel": False, "slow_ranks": {1: 1.7}, "zero": 1}, None),
        (ONE_LAYOUT | SWITCHES_ON | {"recompute": "none", "sequence_parallel": True}, None),
        (ONE_LAYOUT | {"schedule": "ZBH1", "flash_attention": False, "gpus_per_node": 2}, None),
        (
            {"tp": 1, "pp": 2, "schedule": "1F1B", "tp_overlap": "none", "micro_batch_size": 1}
            | NO_CP,
            None,
        ),
        (
            {"tp": 2, "dp_overlap": True, "recompute": "none", "micro_batch_size": 1} | NO_CP,
            "megatron",
        ),
        (ONE_LAYOUT | {"dp_overlap": True, "recompute": "none"}, "paddle"),
        (ONE_LAYOUT | {"dp_overlap": True, "sequence_parallel": False}, "torch"),
        (FEW | {"cp": 2, "zero": 3, "fp8": True}, None),
        (FEW | {"schedule": "1F1B", "seq_len": 16384, "memory_gib": 24, "gpus_per_node": 2}, None),
        (FEW | {"schedule": "ZBH1", "device": CALIBRATED, "memory_gib": 9}, None),
        (FEW | {"schedule": "1F1B", "tp_overlap": None, "seq_len": 8192}, "torch"),
        (
            SMALL_MOE | NO_CP | {"ep": 2, "recompute": "full", "recompute_layers": 1, "zero": 1},
            None,
        ),
        (SMALL_MOE | NO_CP | {"ep": 2, "tp": 1, "pp": 2, "zero": 1, "ep_overlap": True}, None),
        (SMALL_MOE | {"schedule": "1F1B", "sequence_parallel": None, "memory_gib": 12}, None),
        (SMALL_MOE | NO_CP | {"pp": 1, "zero": 1, "ep_overlap": None, "tp_overlap": None}, None),
        (SMALL_MOE | NO_CP | {"schedule": "1F1B", "ep_overlap": None, "tp": 1}, "megatron"),
    ],
)
def test_the_best_plans_and_the_frontier_are_those_of_exhaustive_search(
    fixed, framework, monkeypatch
):
    scenario = Scenario(**{"model": MODEL, "global_batch_size": 8} | fixed)
    priced = scenario.replace(framework=framework and FRAMEWORKS[framework].framework.name)
    plans = every_plan(priced, FRAMEWORKS.get(framework))
    safe = [plan for plan in plans if plan[2] == "safe"]
    near = [plan for plan in safe if plan[0] <= 1.01 * safe[0][0]]
    winner = min(near, key=lambda plan: round(plan[1], 6))
    best_by_family, frontier = {}, [winner[:2]]
    for ms, gib, _, family in [winner, *safe]:
        best_by_family.setdefault(family, ms)
        if gib <= 0.9 * frontier[-1][1]:
            frontier.append((ms, gib))
    tight = [ms for ms, _, fit, _ in plans if fit == "tight" and ms < winner[0]]

    def check(frontier, rel):
        found = search(scenario, 4, framework=framework, top=min(6, len(best_by_family)))
        assert [result.step_ms for result in found.results] == pytest.approx(
            [*best_by_family.values()][:6], rel
        )
        assert [(result.step_ms, max(result.peak_memory_gib)) for result in found.frontier] == [
            pytest.approx(point, rel) for point in frontier
        ]
        assert (found.faster_tight and found.faster_tight.step_ms) == (
            pytest.approx(tight[0], rel) if tight else None
        )
        return found

    assert check(frontier, 1e-6).proved
    assert best_plan(scenario, 4, framework=framework).step_ms == pytest.approx(winner[0])

    # The estimates of a large search find the same winner, and the rest to within 1%.
    monkeypatch.setattr(tree, "_FEW_CANDIDATES", 0)
    monkeypatch.setattr(tree, "_MANY_CANDIDATES", 0)
    estimated = check([point for point in frontier if point[0] <= 1.5 * safe[0][0]], 0.01)
    assert estimated.results[0].step_ms == pytest.approx(winner[0])
    assert not estimated.proved and any("Estimates" in note for note in estimated.notes)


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
    assert "fixes cp, recompute" in found.notes[-1]
    gpus = found.to_dict()["results"][0]["remedy"]["gpus"]
    assert gpus > 4 and found.verdict.endswith(f"That takes {gpus} GPUs.")
