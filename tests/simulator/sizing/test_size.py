from itertools import islice

import pytest

from pipeloom.simulator import InputError, Scenario, search, simulate, size
from pipeloom.simulator.results.gpu_counts import fewest, gpu_counts
from pipeloom.simulator.spec.resolver import resolve

# The fixed keys keep each search short.
QUICK = {"schedule": "1F1B", "micro_batch_size": 1, "tp_overlap": "weight_grad", "cp": 1, "zero": 1}
LLAMA = Scenario(model="llama3-70b", tp=8, seq_len=8192, sequence_parallel=True, **QUICK)
SMALL = Scenario(
    model="llama3-8b", tp=2, recompute="none", sequence_parallel=True, global_batch_size=48, **QUICK
).replace(tokens="10B", gpu_hour_price=2, gpus_per_node=4, layer_split="balanced")


def test_counts_are_part_of_a_node_or_whole_nodes():
    setup = resolve(Scenario())
    assert list(islice(gpu_counts(setup, 6), 6)) == [6, 7, 8, 16, 24, 32]
    assert list(islice(gpu_counts(setup, unit=3), 4)) == [3, 6, 24, 48]


@pytest.mark.parametrize("needed", [1, 7, 24, 104, 112, 1000, 4096])
def test_the_scan_finds_the_first_count_that_works(needed):
    assert fewest(resolve(Scenario()), lambda gpus: gpus >= needed) == needed


def test_llama_70b_fits_on_three_nodes():
    found = size(LLAMA.replace(global_batch_size=48), [16, 24, 32])
    document = found.to_dict()
    assert document["fewest_gpus"] == document["fewest_to_fit"] == 24
    assert [(one["gpus"], one["fits"]) for one in document["sizes"]] == [
        (16, False),
        (24, True),
        (32, True),
    ]
    assert found.sizes[0].remedy.gpus == 24


def test_the_fewest_that_fit_are_named_though_not_asked_for():
    found = size(LLAMA.replace(global_batch_size=48), [32])
    assert (found.fewest_gpus, found.fewest_to_fit) == (32, 24)
    assert "fits on 24 GPUs" in found.verdict


def test_each_size_is_what_search_recommends_with_its_days_and_cost():
    found = size(SMALL)
    assert len(found.sizes) >= 3
    assert "the same 48 sequences" in found.notes[0]
    for result in found.sizes:
        gpus = result.setup.gpus
        assert result.scenario == search(SMALL, gpus, top=1).results[0].scenario
        days = 1e10 / (48 * 4096) * simulate(result.scenario).step_ms / 86_400_000
        assert (result.days, result.cost) == pytest.approx((days, days * 24 * gpus * 2))


def test_the_fewest_for_a_deadline_is_the_first_of_all_counts_that_meets_it():
    every = size(SMALL, range(4, 52, 4)).sizes
    for target in (every[2], every[5], every[-1]):
        days = 1.001 * target.days
        expected = next(one.setup.gpus for one in every if one.fits and one.days <= days)
        found = size(SMALL, days=days)
        assert found.fewest_gpus == expected
        assert f"days is {expected}" in found.verdict


def test_a_deadline_that_no_count_meets():
    found = size(SMALL, days=1e-4)
    assert found.fewest_gpus is None
    assert "No count that was tried meets" in found.verdict


def test_a_whole_layout_grows_by_its_replicas_and_says_what_the_batch_does():
    found = size(Scenario(model="tiny", tp=1, pp=2, dp=1, micro_batches=4, **QUICK), [2, 3, 8])
    assert [one.setup.global_batch_size for one in found.sizes] == [4, 16]
    assert [skipped.gpus for skipped in found.skipped] == [3]
    assert "from 4 to 16 sequences" in found.notes[1]


def test_a_model_that_fits_nowhere():
    found = size(SMALL.replace(seq_len=2**20))
    assert (found.fewest_gpus, found.fewest_to_fit) == (None, None)
    assert found.verdict.startswith("Nothing fits")


@pytest.mark.parametrize(
    ("scenario", "arguments", "cause"),
    [
        (Scenario(), {}, "needs a model"),
        (Scenario(model="tiny", costs={}), {}, "costs"),
        (Scenario(model="tiny"), {"days": 3}, "--tokens"),
        (SMALL, {"days": float("nan")}, "above 0"),
        (SMALL, {"gpus": [0, 8]}, "at least 1"),
        (SMALL, {"gpus": []}, "at least 1"),
        (SMALL.replace(tp=3), {}, "tp 3"),
    ],
)
def test_bad_input_names_its_cause(scenario, arguments, cause):
    with pytest.raises(InputError, match=cause):
        size(scenario, **arguments)
