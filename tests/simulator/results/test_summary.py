"""What a result says of experts, of its own error, and of the whole training."""

import json

import pytest

from pipeloom.simulator import InputError, Scenario, make_plan, search, simulate
from pipeloom.simulator.formats.targets import export

EXPERTS = Scenario(model="tiny-moe", pp=2, dp=4, ep=4, micro_batches=4)


@pytest.mark.parametrize("typed", [4.1e12, "4.1e12", "4.1T", " 4.1 t", "4100B", "4_100_000M"])
def test_tokens_are_read_as_people_write_them(typed):
    assert Scenario(tokens=typed).tokens == 4_100_000_000_000


@pytest.mark.parametrize("typed", ["T", "2X", "-1T", "inf", "nan", 0, 1.5, True, "1e30"])
def test_what_is_no_number_of_tokens_is_refused(typed):
    with pytest.raises(InputError, match="tokens"):
        Scenario(tokens=typed)


def test_days_and_cost_follow_from_the_step():
    # A step of 1 s takes 4 replicas × 1 sequence × 100 tokens, on 8 GPUs.
    costs = {"forward_ms": 250, "backward_ms": 250}
    scenario = Scenario(model="tiny", costs=costs, pp=2, dp=4, micro_batches=1, seq_len=100)
    assert not {"days", "gpu_hours", "cost"} & simulate(scenario).to_dict().keys()
    figures = simulate(scenario.replace(tokens=400 * 86_400, gpu_hour_price=2)).to_dict()
    assert [figures[key] for key in ("days", "gpu_hours", "cost")] == pytest.approx([1, 192, 384])
    assert figures["typical_error"] is None
    with pytest.raises(InputError, match="tokens"):
        simulate(Scenario(costs=costs, tokens="1T"))


@pytest.mark.parametrize(
    ("keys", "part"),
    [
        ({"ep": 4}, "expert_parallel"),
        ({"cp": 2}, "context_parallel"),
        ({"zero": 3}, "fsdp"),
        ({"tp": 2}, "tensor_parallel"),
    ],
)
def test_each_kind_of_communication_has_its_own_name(keys, part):
    kinds = {"expert_parallel", "context_parallel", "fsdp", "tensor_parallel"}
    plan = make_plan(EXPERTS.replace(**{"ep": 1} | keys))
    breakdown = simulate(plan).breakdown_ms
    assert kinds & breakdown.keys() == {part}
    events = json.loads(export(plan, "trace").text)["traceEvents"]
    traced_ms = sum(event.get("args", {}).get(f"{part}_ms", 0) for event in events)
    assert traced_ms / 2 == pytest.approx(breakdown[part], rel=1e-3)


@pytest.mark.parametrize(
    "keys",
    [
        {"zero": 3, "recompute": "full", "recompute_layers": [1, 0]},
        {"ep": 1, "zero": 2, "recompute": ["experts", "attention"]},
        {"ep": 2, "cp": 2, "ep_overlap": True, "schedule": "DualPipeV"},
    ],
)
def test_a_remedy_is_a_valid_scenario_that_fits(keys):
    roomy = EXPERTS.replace(micro_batch_size=16, **keys)
    scenario = roomy.replace(memory_gib=0.8 * max(simulate(roomy).peak_memory_gib))
    remedy = simulate(scenario).remedy
    mended = simulate(scenario.replace(**remedy.changes))
    assert mended.fits and mended.step_ms == pytest.approx(remedy.step_ms)
    assert mended.setup.zero >= keys.get("zero", 0)


def test_a_search_prices_the_framework_that_it_is_for():
    scenario = Scenario(model="tiny-moe", global_batch_size=4, tp=1, pp=1, micro_batch_size=1)
    found = search(scenario, 4, framework="torch")
    assert found.results[0].scenario.framework == "torchtitan"
    found = search(scenario.replace(ep=4, framework="foundry"), 4, framework="torch")
    assert not found.notes and found.results[0].scenario.framework == "foundry"
    with pytest.raises(InputError, match="ep 8 × expert_tp 1 = 8 does not divide"):
        search(scenario.replace(ep=8), 4)


def test_a_note_says_when_the_framework_lacks_the_schedule():
    notes = simulate(Scenario(model="tiny", pp=2, schedule="ZBV", framework="nemo")).notes
    assert any("has no ZBV schedule" in note for note in notes)
