import pytest

from pipeloom.simulator import Scenario, simulate

GIB = 2**30
STATE = ("weights", "gradients", "optimizer_state")


def resident(result, part):
    return [rank[part] for rank in result.to_dict(remedy=False)["resident_gib"]]


@pytest.mark.parametrize(
    ("keys", "sizes"),
    [({}, (2, 4, 12)), ({"dtype": "fp32"}, (4, 4, 8)), ({"dp": 4, "zero": 1}, (2, 4, 3))],
)
def test_the_ranks_hold_each_parameter_once(keys, sizes):
    result = simulate(Scenario(model="llama3-8b", pp=4, **keys))
    held = [sum(resident(result, part)) * GIB / result.parameters for part in STATE]
    assert held == pytest.approx(sizes)


@pytest.mark.parametrize(("tied", "matrices"), [(False, 2), (True, 1)])
def test_a_v_placement_charges_rank_0_the_embedding_and_the_head(tied, matrices):
    model = {"layers": 8, "hidden": 1024, "heads": 8, "vocab": 256_000, "gated_mlp": True}
    scenario = Scenario(model=model | {"tied_embeddings": tied}, pp=4, schedule="ZBV")
    result = simulate(scenario.replace(layer_split="even"))
    first, *others = resident(result, "weights")
    assert len(set(others)) == 1
    assert (first - others[0]) * GIB == pytest.approx(2 * (matrices * 256_000 + 1) * 1024)
    first_peak, *other_peaks = result.peak_memory_gib
    assert first_peak > max(other_peaks) + (18 * matrices * 1024 + 2 * 2048) * 256_000 / GIB
    balanced = simulate(scenario).layer_split
    assert (balanced[0], balanced[-1]) == (0, 0)


def test_memory_is_per_rank():
    model = {"layers": 8, "hidden": 8192, "heads": 64, "vocab": 8, "gated_mlp": True}
    scenario = Scenario(model=model, pp=4, layer_split=[1, 2, 2, 3], schedule="FThenB")
    result = simulate(scenario.replace(micro_batches=4))
    weights, peaks = resident(result, "weights"), result.peak_memory_gib
    assert [size / weights[0] for size in weights] == pytest.approx([1, 2, 2, 3], rel=1e-3)
    assert peaks[0] < peaks[1] == peaks[2] < peaks[3]
    above_the_mean = (sum(peaks) / 4 + peaks[3]) / 2
    assert not simulate(result.scenario.replace(memory_gib=above_the_mean)).fits


def test_recomputation_trades_time_for_memory():
    scenario = Scenario(model="gpt3-13b", pp=4, flash_attention=False, layer_split="even")
    none, selective, full = (
        simulate(scenario.replace(recompute=mode)) for mode in ("none", "selective", "full")
    )
    assert none.step_ms < selective.step_ms < full.step_ms
    assert none.peak_memory_gib[0] > selective.peak_memory_gib[0] > full.peak_memory_gib[0]
    # Even then, the backward holds one whole layer's activations.
    layer_gib = none.draft.costs.stages[1].activation_gib / 10
    assert full.draft.costs.stages[1].jobs["B"].workspace_gib > 0.95 * layer_gib


def test_memory_does_not_grow_with_micro_batches_under_1f1b():
    few, many = (simulate(Scenario(model="llama3-8b", pp=4, micro_batches=n)) for n in (4, 32))
    assert few.peak_memory_gib == many.peak_memory_gib


def test_fits_leaves_the_reserve_free():
    scenario = Scenario(model="llama3-8b", pp=4)
    peak = max(simulate(scenario).peak_memory_gib)
    assert not simulate(scenario.replace(memory_gib=peak / 0.95)).fits
    assert simulate(scenario.replace(memory_gib=peak / 0.93)).fits
