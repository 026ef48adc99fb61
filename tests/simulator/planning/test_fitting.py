from dataclasses import replace
from itertools import product

import pytest

from pipeloom.simulator import InputError, Scenario, simulate, simulate_inference
from pipeloom.simulator.engine.memory import draft_fit, peak_memory_gib, without_repeats
from pipeloom.simulator.engine.scorer import score
from pipeloom.simulator.planning.drafts import draft_schedule
from pipeloom.simulator.planning.fitting import fit_recompute, fit_split
from pipeloom.simulator.results.result import scored
from pipeloom.simulator.schedules import SCHEDULES
from pipeloom.simulator.spec.resolver import resolve
from tests.random_plans import random_draft

LLAMA_ON_128 = Scenario(
    model="llama3-70b",
    tp=4,
    pp=4,
    dp=8,
    seq_len=8192,
    global_batch_size=1024,
    zero=1,
    sequence_parallel=True,
)
DENSE = {"layers": 11, "hidden": 2048, "heads": 16, "vocab": 16000, "gated_mlp": True}
MIXED = DENSE | {"experts": 4, "experts_per_token": 2, "expert_ffn_hidden": 2048, "dense_layers": 3}


def draft(scenario, **changes):
    return draft_schedule(resolve(scenario.replace(**changes)))


def with_safe_limit(scenario, gib):
    device = {"base": "h100", "reserve_share": 0, "memory_error": 0.25, "memory_gib": 1.25 * gib}
    return scenario.replace(device=device)


def test_one_layer_less_on_the_first_rank_makes_llama_safe_for_a_thousandth_of_the_time():
    plain, fitted = simulate(LLAMA_ON_128), simulate(LLAMA_ON_128.replace(layer_split="fit"))
    assert (plain.fit, plain.rank_fit) == ("tight", ["tight", "safe", "safe", "safe"])
    assert (round(plain.headroom_gib, 1), round(fitted.headroom_gib, 1)) == (0.9, 4.5)
    assert fitted.fit == "safe"
    assert fitted.step_ms <= score(draft(LLAMA_ON_128, layer_split=[19, 21, 21, 19])) * (1 + 1e-9)
    assert fitted.step_ms < 1.002 * plain.step_ms
    assert score(draft(fitted.scenario)) == pytest.approx(fitted.step_ms)


@pytest.mark.parametrize("model", [DENSE, MIXED])
@pytest.mark.parametrize(
    "keys",
    [
        {"pp": 3, "schedule": "1F1B"},
        {"pp": 4, "schedule": "Eager1F1B", "slow_ranks": {2: 1.3}},
        {"pp": 2, "schedule": "Interleaved1F1B"},
    ],
)
def test_the_fitted_split_is_as_good_as_the_best_of_all_splits(model, keys):
    scenario = Scenario(model=model, seq_len=8192, micro_batch_size=2, micro_batches=8, **keys)
    balanced = draft(scenario)
    every = [
        draft(scenario, layer_split=(*split, 11 - sum(split)))
        for split in product(range(7), repeat=len(balanced.stages) - 1)
        if 0 not in split[1:] and 0 <= 11 - sum(split) <= 7
    ]
    points = [(max(peak_memory_gib(each)), score(each)) for each in every]
    least_gib, balanced_gib = min(points)[0], max(peak_memory_gib(balanced))
    assert least_gib < balanced_gib
    for share in (0.01, 0.5, 0.99):
        limit_gib = least_gib + share * (balanced_gib - least_gib)
        fitted = draft(with_safe_limit(scenario, limit_gib), layer_split="fit")
        assert draft_fit(fitted) == "safe"
        assert score(fitted) <= 1.005 * min(ms for gib, ms in points if gib <= limit_gib)


def test_fit_keeps_the_balanced_split_where_that_is_safe():
    roomy = LLAMA_ON_128.replace(seq_len=4096)
    assert draft(roomy, layer_split="fit").stages == draft(roomy).stages


def test_where_no_split_is_safe_fit_gives_the_most_headroom():
    small = LLAMA_ON_128.replace(memory_gib=60, global_batch_size=128)
    assert fit_split(draft(small)) is None
    fitted = draft(small, layer_split="fit")
    split = [len(stage.layers) for stage in fitted.stages]
    for giver, taker in product(range(4), repeat=2):
        moved = [n - (at == giver) + (at == taker) for at, n in enumerate(split)]
        other = draft(small, layer_split=moved)
        assert max(peak_memory_gib(fitted)) <= max(peak_memory_gib(other))


def test_auto_keeps_to_safe_memory_under_fit():
    scenario = LLAMA_ON_128.replace(micro_batches=8, schedule="Auto", auto_budget_s=0)
    assert simulate(scenario.replace(layer_split="fit")).fit == "safe"


def test_generation_refuses_fit():
    keys = {"mode": "inference", "prompt_len": 8, "new_tokens": 2, "layer_split": "fit"}
    with pytest.raises(InputError, match="fit is for training"):
        simulate_inference(Scenario(model="tiny", pp=2, **keys))


@pytest.mark.parametrize("schedule", ["1F1B", "Interleaved1F1B", "Eager1F1B"])
def test_only_ranks_that_need_it_recompute_and_none_more_than_it_must(schedule):
    scenario = LLAMA_ON_128.replace(schedule=schedule, layer_split="even", micro_batches=16)
    plain = scored(draft(scenario))
    fitted = scored(fit_recompute(plain.draft))
    counts = fitted.setup.recompute_layers
    assert fitted.fit == "safe"
    assert [sum(counts[rank::4]) > 0 for rank in range(4)] == [f != "safe" for f in plain.rank_fit]
    assert scored(draft(fitted.scenario)).to_dict() == fitted.to_dict()
    for stage in (stage for stage, count in enumerate(counts) if count):
        fewer = [count - (at == stage) for at, count in enumerate(counts)]
        assert draft_fit(draft(fitted.scenario, recompute_layers=fewer)) != "safe"


def test_layers_move_away_from_the_stages_that_recompute():
    long = LLAMA_ON_128.replace(seq_len=16384, micro_batches=32)
    moved, kept = (fit_recompute(draft(long, layer_split=rule)) for rule in ("balanced", "even"))
    assert draft_fit(moved) == "safe"
    assert score(moved) < score(kept) < score(draft(long, recompute="full"))


def test_recomputation_cannot_mend_weights_that_are_too_large():
    assert fit_recompute(draft(LLAMA_ON_128, memory_gib=30, micro_batches=4)) is None


def test_overlapped_pairs_leave_a_safe_plan_safe():
    scenario = Scenario(model="llama3-8b", tp=4, pp=2, schedule="Eager1F1B", tp_overlap="best")
    alone_gib = max(peak_memory_gib(draft(scenario)))
    assert max(simulate(scenario).peak_memory_gib) > alone_gib + 1e-3
    assert simulate(with_safe_limit(scenario, alone_gib + 1e-3)).fit == "safe"


def test_jobs_without_repeats_have_the_same_peaks():
    scenario = Scenario(model=DENSE, pp=3, micro_batches=48)
    named = [draft(scenario, schedule=name) for name in SCHEDULES]
    for whole in (*named, *map(random_draft, range(60))):
        few = replace(whole, jobs=[without_repeats(jobs) for jobs in whole.jobs], pairs={})
        assert peak_memory_gib(few) == pytest.approx(peak_memory_gib(replace(whole, pairs={})))
    assert len(without_repeats(draft(scenario).jobs[0])) < 10


def test_recomputing_every_layer_needs_no_counts():
    small = {"model": "llama3-1b", "micro_batch_size": 4}
    need_gib = max(simulate(Scenario(**small, recompute="full")).peak_memory_gib)
    sizes = (Scenario(**small, memory_gib=need_gib * share / 200) for share in range(200, 240))
    smallest = next(filter(None, (fit_recompute(draft(scenario)) for scenario in sizes)))
    assert (smallest.setup.recompute, smallest.setup.recompute_layers) == ("full", None)
