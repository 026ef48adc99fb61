import json

import pytest
from pytest import approx

from pipeloom.simulator import InputError, Scenario, compare, make_plan, simulate
from pipeloom.simulator.base.wording import duration
from pipeloom.simulator.schedules import SCHEDULES
from pipeloom.simulator.spec.scenario import GivenCosts
from pipeloom.web.views import PLAN_VIEWS, VIEWS
from pipeloom.web.views.form import EXAMPLE

SMALL_MODEL = {"model": "gpt2", "pp": 2, "tp": 2, "micro_batches": 4}


def view(name, scenario, **options):
    return json.loads(json.dumps(VIEWS[name](Scenario(**scenario), options), allow_nan=False))


def titles(reply):
    return [chart["title"] for chart in reply["charts"]]


def test_the_example_has_a_clear_winner_and_schedules_that_do_not_fit():
    reply = view("compare", EXAMPLE)
    rows = {row["schedule"]: row for row in reply["rows"]}
    best = reply["rows"][0]
    assert best["fits"] and not all(row["fits"] for row in rows.values())
    assert best["step_ms"] < 0.95 * rows["1F1B"]["step_ms"]
    assert set(titles(reply)) == {best["schedule"], "1F1B", "Eager1F1B", "FThenB"}
    for row in rows.values():
        assert sum(part["ms"] for part in row["breakdown"]) == approx(row["step_ms"])


def test_the_table_has_the_known_step_times():
    reply = view("compare", {"pp": 4, "micro_batches": 8, "costs": {"p2p_ms": 0.5}}, show=["ZBV"])
    steps = {row["schedule"]: row["figures"]["step"] for row in reply["rows"]}
    assert steps.items() >= {"FThenB": "36 ms", "1F1B": "41 ms", "Eager1F1B": "36 ms"}.items()
    assert titles(reply) == ["ZBV"]


def test_a_rows_scenario_gives_that_rows_timeline():
    for row in view("compare", {"pp": 2, "costs": {"forward_ms": [1, 3]}}, show=[])["rows"]:
        chart = view("timeline", row["scenario"])
        assert (chart["title"], chart["extent_ms"]) == (row["schedule"], row["step_ms"])


def test_a_plan_that_is_made_already_is_shown_as_it_is():
    scenario = Scenario(pp=2, schedule="Auto", auto_budget_s=0)
    made_earlier = make_plan(scenario.replace(slow_ranks={0: 3}))
    step_ms = simulate(made_earlier).step_ms
    *named, last = PLAN_VIEWS["compare"](scenario, {}, made_earlier)["rows"]
    assert {row["schedule"] for row in named} == set(SCHEDULES)
    assert (last["schedule"], last["step_ms"]) == ("Auto", step_ms)
    assert PLAN_VIEWS["timeline"](scenario, {}, made_earlier)["extent_ms"] == step_ms


def test_the_users_own_schedule_is_drawn_under_any_spelling():
    assert "LoopedBFS" in titles(view("compare", {"pp": 2, "schedule": "looped-bfs"}))


def test_stages_per_rank_need_no_schedule():
    rows = view("compare", {"pp": 2, "virtual_stages": 3}, show=[])["rows"]
    assert {row["schedule"]: row["virtual_stages"] for row in rows}["LoopedBFS"] == 3


@pytest.mark.parametrize("name", ["compare", "timeline", "sweep"])
def test_a_step_that_takes_no_time_can_be_drawn(name):
    assert view(name, {"pp": 2, "costs": {"forward_ms": 0, "backward_ms": 0}})


@pytest.mark.parametrize(
    ("scenario", "over"),
    [
        ({"pp": 4, "costs": {"p2p_ms": 0.4, "activation_gib": 16}}, "micro_batches"),
        ({"pp": 4, "micro_batches": 8, "costs": {"forward_ms": 2}}, "link"),
        (SMALL_MODEL | {"gpus_per_node": 2}, "link"),
    ],
)
def test_a_sweep_names_the_winner_that_compare_names(scenario, over):
    reply = view("sweep", scenario, over=over)
    table, _, key = reply["key"].rpartition(".")
    for row in reply["rows"]:
        change = {table: scenario[table] | {key: row["value"]}} if table else {key: row["value"]}
        best = compare(Scenario(**scenario | change)).results[0]
        assert row["figures"]["winner"] == best.schedule
        assert row["figures"]["step"] == duration(best.step_ms)
        assert best.schedule in reply["verdict"]


def test_a_found_plan_opens_with_the_time_that_the_search_gave_it():
    reply = view("search", SMALL_MODEL, gpus="4", keep=["tp"])
    assert len({row["scenario"].get("pp", 1) for row in reply["rows"]}) > 1
    for row in reply["rows"]:
        opened = simulate(Scenario(**row["scenario"]))
        assert opened.step_ms == approx(row["step_ms"])
        assert (opened.plan.setup.tp, opened.plan.setup.global_batch_size) == (2, 4)
    for trace in reply["figure"]["data"]:
        assert trace["y"] == [reply["rows"][row]["step_ms"] for row in trace["customdata"]]


def test_the_overlap_view_draws_the_same_ops_three_ways():
    charts = view("overlap", SMALL_MODEL)["charts"]
    none, paddle, best = (
        [sorted(bar[4] for bar in lane["bars"]) for lane in chart["lanes"]] for chart in charts
    )
    assert none == paddle == best and all(none)
    assert charts[2]["extent_ms"] < charts[0]["extent_ms"]


def test_the_panel_has_a_field_for_each_key_of_a_scenario():
    sections = view("choices", {})["sections"]
    fields = {field["key"]: field for section in sections for field in section["fields"]}
    without = set(Scenario.model_fields) - {key.split(".")[0] for key in fields}
    assert without == {"mode"}  # It has the buttons at the top.
    assert {key[6:] for key in fields if key.startswith("costs.")} == {*GivenCosts.model_fields}
    assert set(fields["schedule"]["choices"]) == {*SCHEDULES, "Auto"}


@pytest.mark.parametrize(
    ("name", "scenario", "options", "key"),
    [
        ("compare", {}, {"shows": []}, "shows"),
        ("timeline", {}, {"start_ms": 5, "end_ms": 1}, "end_ms"),
        ("sweep", {}, {"over": "colour"}, "over"),
        ("sweep", SMALL_MODEL, {"over": "link"}, "gpus_per_node"),
        ("overlap", {"pp": 2}, {}, "model"),
        ("compare", {"model": "gpt2", "mode": "inference"}, {}, "mode"),
    ],
)
def test_bad_input_names_its_key(name, scenario, options, key):
    with pytest.raises(InputError) as refusal:
        view(name, scenario, **options)
    assert refusal.value.key == key


def test_an_expert_scenario_keeps_its_keys_from_view_to_view():
    scenario = {"model": "tiny-moe", "pp": 2, "dp": 2, "cp": 2, "ep": 4, "zero": 3, "tokens": "1B"}
    scenario |= {"recompute": ["attention"], "micro_batches": 2}
    reply = view("compare", scenario)
    assert {"8 × h100", "ep 4"} <= set(reply["facts"])
    assert {"expert_parallel", "context_parallel", "fsdp"} <= reply["legend"].keys()
    keep = ["pp", "tp", "cp", "ep", "schedule", "layer_split", "recompute", "switches"]
    [row, *_] = view("search", scenario, keep=keep)["rows"]
    assert row["switches"] == "attention recompute, ZeRO 3" and "ep 4" in row["label"]
    assert simulate(Scenario(**row["scenario"])).step_ms == row["step_ms"]


def test_a_searchs_verdict_names_the_faster_tight_plan_by_its_row():
    scenario = {"model": "llama3-1b", "dp": 2, "global_batch_size": 4, "memory_gib": 26}
    reply = view("search", scenario)
    [tight] = (row for row in reply["rows"] if row["fit"] == "tight")
    assert reply["verdict"].startswith(f"Launch {reply['rows'][0]['label']}:")
    assert f"Plan {tight['mark']} would take" in reply["verdict"]
