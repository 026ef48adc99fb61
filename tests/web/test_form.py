"""What the service tells the side panel, and the advice of the views, without a browser."""

import pytest
from pytest import approx

from pipeloom.simulator import InputError, Scenario, compare, make_plan, simulate
from pipeloom.simulator.base.wording import memory
from pipeloom.simulator.spec.models.presets import preset_names
from pipeloom.web.figures.frontier import Point, frontier_figure
from pipeloom.web.typed_keys import without_mistakes
from pipeloom.web.views import PLAN_VIEWS
from pipeloom.web.views.form import EXAMPLE, SUGGESTED
from pipeloom.web.views.table import duration_like
from tests.web.test_views import SMALL_MODEL, view

EXPERTS = {"model": "tiny-moe", "pp": 2, "dp": 4, "ep": 2, "micro_batches": 4}


def problems(keys):
    valid, found = without_mistakes(keys, Scenario.parse, {})
    return view("form", valid.to_dict(), problems=found)["problems"]


@pytest.mark.parametrize("model", preset_names())
def test_the_example_follows_every_preset_to_a_valid_layout(model):
    reply = view("form", EXAMPLE | {"model": model}, suggested=SUGGESTED)
    assert reply["problems"] == {}
    assert reply["suggestions"].keys() == set(SUGGESTED)


def test_a_typed_value_is_refused_and_never_changed():
    reply = view("form", EXAMPLE | {"model": "qwen2.5-7b"}, suggested=["pp", "seq_len"])
    assert reply["suggestions"] == {"pp": 4, "seq_len": 8192}
    assert reply["problems"].keys() == {"tp"}


@pytest.mark.parametrize(
    ("keys", "blamed"),
    [
        ({"pp": 4, "costs": {"backward_ms": [2, 2, 3]}}, {"costs.backward_ms"}),
        ({"model": "gpt2", "pp": 4, "virtual_stages": 100}, {"virtual_stages"}),
        ({"model": "gpt2", "tp": 5, "dp": "x", "slow_ranks": {3: 2}}, {"tp", "dp", "slow_ranks"}),
        ({"costs": {"forward_ms": -1, "p2p_ms": "x"}}, {"costs.forward_ms", "costs.p2p_ms"}),
        # These are right for a pp of 4, and must not be held against its default.
        ({"pp": "4x", "costs": {"forward_ms": [1, 1, 1, 2]}, "slow_ranks": {3: 2}}, {"pp"}),
    ],
)
def test_every_mistake_is_listed_under_its_own_key(keys, blamed):
    assert problems(keys).keys() == blamed


def test_an_empty_list_is_refused_in_plain_words():
    assert problems({"costs": {"forward_ms": []}}) == {
        "costs.forward_ms": "costs.forward_ms: should not be empty."
    }


@pytest.mark.parametrize(
    ("keys", "shown", "hidden"),
    [
        ({"model": "gpt2"}, {"fp8"}, {"ep", "zero", "tp_overlap", "cp_exchange", "lora_alpha"}),
        ({"model": "gpt2", "device": "a100-40gb", "cp": 2}, {"cp_exchange", "zero"}, {"fp8"}),
        ({"model": "tiny-moe"}, {"ep", "expert_tp"}, {"ep_overlap", "expert_imbalance"}),
        (EXPERTS | {"recompute": "full"}, {"ep_overlap", "recompute_layers"}, {"auto_budget_s"}),
        ({"model": "tiny", "lora_rank": 4, "tokens": 9}, {"lora_alpha", "gpu_hour_price"}, set()),
    ],
)
def test_a_field_shows_only_where_it_applies(keys, shown, hidden):
    applying = set(view("form", keys)["applying"])
    assert shown <= applying and not hidden & applying


def test_a_ranks_parts_add_up_to_its_peak():
    scenario = EXPERTS | {"zero": 3}
    for row in view("compare", scenario, show=[])["rows"]:
        result, ranks = simulate(Scenario(**row["scenario"])), row["memory"]["ranks"]
        totals = [sum(part["gib"] for part in rank["parts"]) for rank in ranks]
        assert totals == approx(result.peak_memory_gib, abs=1e-5)
        assert [rank["fit"] for rank in ranks] == result.rank_fit
        assert {"weights", "fsdp", "activations"} <= row["memory"]["legend"].keys()


def test_when_nothing_fits_the_smallest_shortfall_is_quoted():
    scenario = {"model": "gpt2", "pp": 4, "micro_batch_size": 32, "memory_gib": 2}
    least_gib = min(-result.headroom_gib for result in compare(Scenario(**scenario)).results)
    assert f"{memory(least_gib)} too much" in view("compare", scenario, show=[])["verdict"]


@pytest.mark.parametrize("framework", ["megatron", "torch"])
def test_what_a_search_for_a_framework_lists_opens_with_the_same_time(framework):
    keep = ["pp", "cp", "recompute", "micro_batch_size"]
    reply = view("search", SMALL_MODEL, runs_on=framework, keep=keep)
    for row in [*reply["rows"][:4], *reply["near_misses"][:4]]:
        opened = view("compare", row["scenario"], runs_on=framework, show=[])
        [own] = [each for each in opened["rows"] if each["schedule"] == opened["own"]]
        assert own["figures"]["step"] == row["figures"]["step"]
    again = view("search", reply["rows"][0]["scenario"], runs_on=framework, keep=keep)
    assert (again["verdict"], again["facts"]) == (reply["verdict"], reply["facts"])


def test_autos_plan_for_a_framework_is_made_once_as_that_would_run_it():
    scenario = SMALL_MODEL | {"schedule": "Auto", "auto_budget_s": 0}
    assert "as_run" not in view("form", scenario, runs_on="megatron")
    plan = make_plan(Scenario(**scenario | view("form", scenario, runs_on="torch")["as_run"]))
    rows = PLAN_VIEWS["compare"](Scenario(**scenario), {"runs_on": "torch", "show": []}, plan)[
        "rows"
    ]
    assert [row["step_ms"] for row in rows if row["schedule"] == "Auto"] == [simulate(plan).step_ms]
    priced = {(row["scenario"]["framework"], row["scenario"]["tp_overlap"]) for row in rows}
    assert priced == {("torchtitan", "none")}


def test_a_search_does_not_need_the_layout_that_it_replaces():
    reply = view("search", {"model": "gpt2", "tp": 8}, gpus=1)
    assert reply["facts"][0] == "1 GPU"
    with pytest.raises(InputError, match="tp 8"):
        view("search", {"model": "gpt2", "tp": 8}, keep=["tp"])


@pytest.mark.parametrize("over", ["cp", "ep"])
def test_a_point_of_a_sweep_over_a_degree_keeps_the_gpus_and_the_batch(over):
    rows = view("sweep", EXPERTS, over=over)["rows"]
    assert [row["value"] for row in rows] == [1, 2, 4]
    for row in rows:
        best = compare(Scenario(**EXPERTS | row["changes"])).results[0]
        assert (best.setup.gpus, best.setup.global_batch_size) == (8, 16)
        assert (best.schedule, best.fit) == (row["figures"]["winner"], row["fit"])


def test_the_overlap_view_draws_the_experts_all_to_alls():
    reply = view("overlap", EXPERTS)
    assert all("expert_parallel" in chart["legend"] for chart in reply["charts"])
    for row in reply["rows"]:
        assert row["step_ms"] == approx(simulate(Scenario(**EXPERTS | row["changes"])).step_ms)


def test_a_column_keeps_the_unit_of_its_first_time():
    assert [duration_like(ms, 9500) for ms in (9500, 12345.6)] == ["9,500 ms", "12,346 ms"]
    assert [duration_like(ms, 10500) for ms in (10500, 9500)] == ["10.5 s", "9.5 s"]


def test_marks_that_would_collide_are_left_to_the_tooltip():
    first, beside, far = (
        Point(row, str(row + 1), "", ms, gib)
        for row, (ms, gib) in enumerate([(100, 60), (100.1, 60.1), (150, 30)])
    )
    others, frontier = frontier_figure([first, far], [beside], 70)["data"]
    assert (frontier["text"], others["text"]) == (["1", "3"], [""])


def test_overlap_says_so_when_cuts_cannot_shorten_the_step():
    verdict = view("overlap", SMALL_MODEL | {"schedule": "ZBV"})["verdict"]
    assert verdict.startswith("Nothing is left to hide under ZBV")
