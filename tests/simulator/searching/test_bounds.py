"""No bound may exceed the true time or memory of a plan that it stands for."""

import random

import pytest

from pipeloom.simulator import InputError, Scenario
from pipeloom.simulator.engine.memory import peak_memory_gib
from pipeloom.simulator.engine.scorer import score
from pipeloom.simulator.planning.overlap.pairs import may_pair
from pipeloom.simulator.planning.planner import make_draft
from pipeloom.simulator.schedules import SCHEDULES
from pipeloom.simulator.searching.bounds import Priced
from pipeloom.simulator.searching.pairs import savings_ms
from pipeloom.simulator.searching.sheet import layout_bound
from pipeloom.simulator.spec.resolver import resolve
from tests.mixed_models import mixed_setup
from tests.random_scenarios import random_scenario


def random_setup(rng, schedule):
    pp, stages = rng.randint(1, 5), rng.choice(SCHEDULES[schedule].virtual_stages[:3])
    keys = {
        "schedule": schedule,
        "pp": pp,
        "virtual_stages": stages,
        "micro_batches": rng.choice([1, 2, 3, 5, 8, 13, 19]),
        "p2p_overlap": rng.random() < 0.7,
        "slow_ranks": {rng.randrange(pp): rng.choice([0.5, 1, 1, 3])},
        "slow_links": {rng.randrange(pp): rng.choice([0.1, 1, 20])},
    }
    if rng.random() < 0.4:
        names = ("forward_ms", "backward_input_ms", "backward_weight_ms", "optimizer_ms")
        costs = {
            name: [rng.choice([0, 1, 1, 2.5, 7]) for _ in range(pp * stages)]
            for name in (*names, "activation_gib")
        }
        return resolve(Scenario(**keys, costs=costs | {"p2p_ms": rng.choice([0, 0.5, 4])}))
    model = {
        "layers": max(1, pp * stages + rng.randint(-2, 3)),
        "hidden": rng.choice([256, 4096]),
        "heads": 8,
        "vocab": rng.choice([100, 128_000]),
        "gated_mlp": rng.random() < 0.5,
        "tied_embeddings": rng.random() < 0.5,
    }
    choices = {
        "tp": [1, 2, 8],
        "dp": [1, 2, 16],
        "zero": [0, 1],
        "micro_batch_size": [1, 4],
        "layer_split": ["balanced", "even"],
        "recompute": ["none", "selective", "full"],
        "tp_overlap": ["none", "weight_grad", "weight_grad", "paddle", "paddle", "best"],
        **dict.fromkeys(("sequence_parallel", "flash_attention", "dp_overlap"), (False, True)),
    }
    keys |= {key: rng.choice(values) for key, values in choices.items()}
    if keys["tp_overlap"] == "best":  # Its planner is slow on many jobs.
        keys["micro_batches"] = min(keys["micro_batches"], 3)
    if rng.random() < 0.5:
        return mixed_setup(model, rng.choices(range(4), k=model["layers"]), **keys)
    return resolve(Scenario(**keys, model=model))


def bounds_of(draft):
    setup = draft.setup
    savings = savings_ms(setup, draft.stages) if may_pair(setup) else None
    priced = Priced(setup, draft.stages, draft.costs, savings)
    return [
        layout_bound(setup),
        priced.bound,
        priced.warm_up_bound(setup.schedule),
        priced.schedule_bound(setup.schedule),
    ]


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_bounds_never_exceed_the_truth(schedule):
    for seed in range(60):
        draft = make_draft(random_setup(random.Random(f"{schedule}{seed}"), schedule))
        step_ms, peak_gib = score(draft), max(peak_memory_gib(draft))
        for level, bound in enumerate(bounds_of(draft)):
            # This is infinite if the bound's memory is above the true peak.
            assert bound.ms_within(peak_gib + 1e-9) <= step_ms, (seed, level)


def test_bounds_hold_with_experts_context_parallelism_and_fsdp():
    checked = 0
    for seed in range(120):
        try:
            draft = make_draft(resolve(random_scenario(seed)))
        except InputError:
            continue
        checked += 1
        step_ms, peak_gib = score(draft), max(peak_memory_gib(draft))
        for level, bound in enumerate(bounds_of(draft)):
            assert bound.ms_within(peak_gib + 1e-9) <= step_ms, (seed, level)
    assert checked > 60


@pytest.mark.parametrize("schedule", ["FThenB", "1F1B", "Eager1F1B", "Interleaved1F1B", "ZBH1"])
def test_the_last_bound_is_exact_for_even_stages(schedule):
    scenario = Scenario(pp=4, micro_batches=8, schedule=schedule, costs={"activation_gib": 1})
    draft = make_draft(resolve(scenario))
    assert bounds_of(draft)[-1][:2] == pytest.approx((score(draft), max(peak_memory_gib(draft))))
