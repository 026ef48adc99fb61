import itertools
import random

import pytest

from pipeloom.simulator import InputError, Scenario, simulate
from pipeloom.simulator.planning.balance import Loads, balance
from pipeloom.simulator.planning.layer_split import split_evenly
from pipeloom.simulator.spec.models.per_layer import PerLayer
from pipeloom.simulator.spec.op_names import OP_NAMES


def model_of(layers):
    return {"layers": layers, "hidden": 1024, "heads": 8, "vocab": 32_000}


@pytest.mark.parametrize("rule", ["balanced", "even"])
@pytest.mark.parametrize(("layers", "pp"), [(30, 4), (61, 16), (7, 8), (6, 8), (1, 3)])
def test_every_layer_is_placed_once(layers, pp, rule):
    stages = simulate(Scenario(model=model_of(layers), pp=pp, layer_split=rule)).plan.stages
    assert [layer for stage in stages for layer in stage.layers] == list(range(layers))
    assert all(stage.layers for stage in stages[1:-1])


def test_a_manual_split_with_the_wrong_sum_is_refused_with_both_numbers():
    with pytest.raises(InputError, match=r"28.*30"):
        simulate(Scenario(model=model_of(30), pp=4, layer_split=[7, 7, 7, 7]))


@pytest.mark.parametrize(("rule", "slowest_ms"), [("balanced", 9), ("even", 10.41)])
def test_balanced_counts_the_head(rule, slowest_ms):
    us = dict.fromkeys(OP_NAMES, 0) | {"up_proj": 1000, "lm_head": 2410}
    device = {"base": "h100", "job_overhead_us": 0, "ops": [{"op": op, "us": us[op]} for op in us]}
    result = simulate(Scenario(model=model_of(32), pp=4, device=device, layer_split=rule))
    stages = result.draft.costs.stages
    assert max(stage.jobs["F"].ms for stage in stages) == pytest.approx(slowest_ms)


def test_even_gives_the_remainder_to_the_first_stages():
    assert split_evenly(30, 4) == (8, 8, 7, 7)


def test_a_slow_rank_gets_fewer_layers():
    scenario = Scenario(model="llama2-7b", pp=4, slow_ranks={1: 2})
    result = simulate(scenario)
    assert result.layer_split[1] == 4
    assert result.step_ms < 0.75 * simulate(scenario.replace(layer_split="even")).step_ms


def test_layers_are_split_when_costs_are_given_too():
    assert simulate(Scenario(model="tiny", pp=2, costs={"forward_ms": 2})).layer_split == [4, 4]


def slowest(split, loads, placement, slowness):
    layers = iter(loads.layers)
    times = [loads.stage + sum(itertools.islice(layers, count)) for count in split]
    times[0] += loads.embedding
    times[-1] += loads.head
    times = [time * slowness[rank] for time, rank in zip(times, placement)]
    ranks = [sum(t for t, at in zip(times, placement) if at == rank) for rank in placement]
    return max(ranks), max(times)


def all_splits(layers, stages):
    for cuts in itertools.combinations(range(layers + 1), stages - 1):
        yield tuple(end - start for start, end in itertools.pairwise((0, *cuts, layers)))


@pytest.mark.parametrize("pattern", ["alike", "dense first", "alternating", "any"])
def test_balanced_equals_brute_force(pattern):
    placements = [(0,), (0, 1), (0, 1, 2, 3), (0, 1, 0, 1), (0, 1, 1, 0), (0, 0, 0)]
    for seed in range(80):
        dice = random.Random(seed)
        placement = dice.choice([*placements, (0, 1, 2, 2, 1, 0), (0, 1, 2, 0, 1, 2)])
        count = dice.randint(max(2, len(placement) - 2), 10)
        one, other = dice.sample(range(1, 8), 2)
        layers = {
            "alike": [one] * count,
            "dense first": [one if index < 3 else other for index in range(count)],
            "alternating": [(one, other)[index % 2] for index in range(count)],
            "any": dice.choices(range(8), k=count),
        }[pattern]
        loads = Loads(PerLayer.of(layers), *dice.choices(range(10), k=3))
        slowness = dice.choices([1, 1, 1.5, 3], k=4)
        splits = list(all_splits(count, len(placement)))
        found = balance(loads, placement, tuple(enumerate(slowness)))
        assert found in splits, seed
        times = [slowest(split, loads, placement, slowness) for split in splits]
        if len(set(layers)) > 1:
            one_layer = max(layers) * max(slowness[rank] for rank in placement)
            limit = min(stage for _, stage in times) + one_layer
            times = [(rank, stage) for rank, stage in times if stage <= limit]
        assert slowest(found, loads, placement, slowness) == min(times), seed


def test_a_few_light_layers_are_not_dealt_out_at_the_cost_of_even_stages():
    loads = Loads(PerLayer.of([1] * 3 + [1.31] * 58), 0.1, 2.2, 0.02)
    assert max(balance(loads, (0, 1, 2, 3) * 2)) <= 9


def test_three_light_layers_stand_in_for_one_heavy_one_in_a_deep_v():
    loads = Loads(PerLayer.of([1] * 3 + [3] * 62), head=3)
    assert balance(loads, (*range(16), *reversed(range(16)))) == (4, *[2] * 30, 1)
