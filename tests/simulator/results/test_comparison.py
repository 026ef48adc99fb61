import json
import pickle
import weakref
from dataclasses import replace

import pytest

from pipeloom.cli.main import main
from pipeloom.simulator import InputError, Scenario, compare, search, simulate
from pipeloom.simulator.base.gc_pause import gc_paused
from pipeloom.simulator.planning.drafts import draft_schedule
from pipeloom.simulator.planning.overlap.pairs import add_pairs
from pipeloom.simulator.planning.planner import make_draft
from pipeloom.simulator.results.result import scored, simulate_draft
from pipeloom.simulator.schedules import SCHEDULES
from pipeloom.simulator.spec.resolver import resolve
from pipeloom.web.report import comparison_report
from tests.random_plans import random_draft

CLASSIC = ["FThenB", "1F1B", "Eager1F1B"]
SLOW_LINKS = Scenario(pp=4, micro_batches=8, costs={"p2p_ms": 0.5, "activation_gib": 1})


def names(comparison):
    return [result.schedule for result in comparison.results]


def test_fastest_first_and_ties_go_to_the_lower_memory():
    comparison = compare(SLOW_LINKS, CLASSIC)
    assert names(comparison) == ["Eager1F1B", "FThenB", "1F1B"]
    assert comparison.verdict.startswith("Pick Eager1F1B: at 36 ms a step it takes 12.2% less time")


def test_those_that_fit_come_first():
    comparison = compare(SLOW_LINKS.replace(memory_gib=4), CLASSIC)
    assert names(comparison)[0] == "1F1B"
    assert "fits where the faster Eager1F1B does not" in comparison.verdict


def test_costs_are_recut_to_the_same_totals():
    costs = {"forward_ms": [2, 4, 6], "backward_ms": 6, "activation_gib": 1, "p2p_ms": 0.5}
    comparison = compare(Scenario(pp=3, costs=costs))
    assert set(names(comparison)) == set(SCHEDULES)
    for result in comparison.results:
        assert simulate(result.scenario).step_ms == result.step_ms
        assert sum(result.timeline.busy_ms) == pytest.approx(12 * (12 + 18))
    recut = next(r for r in comparison.results if r.schedule == "ZBV").scenario.costs
    assert (recut.forward_ms, recut.activation_gib, recut.p2p_ms) == ((1, 1, 2, 2, 3, 3), 0.5, 0.5)


def test_costs_are_recut_where_the_stages_do_not_nest():
    scenario = Scenario(schedule="LoopedBFS", costs={"forward_ms": [2, 4, 6]})
    assert compare(scenario, ["zbv"]).results[0].scenario.costs.forward_ms == (4, 8)


def test_a_schedule_that_cannot_run_is_skipped_with_its_reason():
    comparison = compare(Scenario(model="tiny", pp=8), ["1F1B", "ZBV"])
    assert names(comparison) == ["1F1B"]
    assert "16 stages are too many for 8 layers" in comparison.skipped[0].reason
    with pytest.raises(InputError, match="Did you mean 'ZBH1'"):
        compare(Scenario(), ["ZBH1x"])


def test_a_schedule_file_takes_part(tmp_path):
    path = tmp_path / "own.csv"
    path.write_text("0F0,0F1,0I0,0W0,0I1,0W1\n1F0,1I0,1F1,1I1,1W0,1W1\n")
    comparison = compare(Scenario(pp=2, micro_batches=2), ["1F1B", str(path)])
    assert [result.step_ms for result in comparison.results] == [7, 9]


@pytest.mark.parametrize(
    "keys",
    [
        {"model": "llama3-8b", "pp": 2, "dp": 4},
        {"model": "llama3-8b", "pp": 4, "schedule": "FThenB", "micro_batches": 32},
        {"model": "gpt3-175b", "tp": 8, "pp": 8, "micro_batch_size": 8, "flash_attention": False},
        {"model": "llama3-70b", "pp": 2},
        {"pp": 4, "costs": {"activation_gib": 1}, "memory_gib": 3},
    ],
)
def test_the_remedy_fits_at_the_time_that_it_states(keys):
    result = simulate(Scenario(**keys))
    assert not result.fits
    if "model" in keys:
        mended = simulate(Scenario(**keys).replace(**result.remedy.changes))
    else:
        mended = compare(Scenario(**keys), [result.remedy.changes["schedule"]]).results[0]
    assert mended.fits
    assert mended.step_ms == pytest.approx(result.remedy.step_ms)
    assert mended.plan.setup.global_batch_size == result.plan.setup.global_batch_size


def test_the_remedy_is_the_cheapest_single_change():
    scenario = Scenario(model="llama3-8b", pp=2, dp=4)
    singles = [{"zero": 1}, {"recompute": "selective"}, {"recompute": "full"}]
    singles += [{"schedule": name} for name in SCHEDULES]
    results = [simulate(scenario.replace(**change)) for change in singles]
    fastest_ms = min(result.step_ms for result in results if result.fits)
    assert simulate(scenario).remedy.step_ms == pytest.approx(fastest_ms)


def test_when_nothing_fits_the_verdict_says_what_to_change():
    verdict = compare(Scenario(model="llama3-70b", pp=4)).verdict
    assert verdict.startswith("No schedule fits")
    assert "it fits" in verdict


def assert_scored_as_simulated(draft):
    quick, full = scored(draft), simulate_draft(draft)
    mine, theirs = quick.to_dict(remedy=False), full.to_dict(remedy=False)
    assert list(mine["breakdown_ms"]) == list(theirs["breakdown_ms"])
    for key in ("step_ms", "rank_span_ms", "bubble", "breakdown_ms"):
        assert mine.pop(key) == pytest.approx(theirs.pop(key), rel=1e-12)
    assert mine == theirs
    assert (quick.plan, quick.timeline) == (full.plan, full.timeline)


def test_one_pass_gives_the_engines_result_for_any_job_order():
    for seed in range(60):
        assert_scored_as_simulated(random_draft(seed))


@pytest.mark.parametrize("schedule", ["1F1B", "Interleaved1F1B", "DualPipeV"])
@pytest.mark.parametrize("p2p_overlap", [True, False])
def test_one_pass_gives_the_engines_result_with_pairs_and_queued_links(schedule, p2p_overlap):
    keys = {"model": "llama3-8b", "tp": 4, "pp": 3, "micro_batches": 7, "inter_node_gbit_s": 2}
    scenario = Scenario(**keys, schedule=schedule, tp_overlap="paddle", p2p_overlap=p2p_overlap)
    draft = make_draft(resolve(scenario))
    assert draft.pairs
    assert_scored_as_simulated(draft)


@pytest.mark.parametrize("command", ["compare", "compare --json", "search --gpus 4 --top 2"])
def test_commands_that_rank_make_no_plan_and_run_no_engine(monkeypatch, capsys, command):
    monkeypatch.delattr("pipeloom.simulator.results.result.lower")
    monkeypatch.delattr("pipeloom.simulator.results.result.run_engine")
    with pytest.raises(SystemExit, match="0"):
        main([*command.split(), "--model", "tiny", "--pp", "2"])
    printed = capsys.readouterr().out
    if "--json" in command:
        assert printed == json.dumps(compare(Scenario(model="tiny", pp=2)).to_dict()) + "\n"


def test_a_report_leaves_no_jobs_plan_or_timeline_in_the_results():
    comparison = compare(SLOW_LINKS.replace(memory_gib=0.5), CLASSIC)
    comparison_report(comparison)
    comparison.to_dict()
    assert not any(vars(one).keys() & {"draft", "plan", "timeline"} for one in comparison.results)


def test_a_compared_result_is_a_whole_result():
    [result] = compare(SLOW_LINKS, ["1F1B"]).results
    assert pickle.loads(pickle.dumps(result)).timeline == simulate(result.scenario).timeline
    assert result.plan is result.plan
    assert replace(result).to_dict() == result.to_dict()
    assert not hasattr(result, "timelines")


def test_a_long_comparison_shows_its_progress_on_stderr(monkeypatch, capsys):
    monkeypatch.setattr("pipeloom.cli.compare._QUICK_PASSES", 0)
    with pytest.raises(SystemExit, match="0"):
        main(["compare", "--pp", "2", "--schedules", "1F1B,ZBH1", "--json"])
    out, error = capsys.readouterr()
    assert error.splitlines() == [f"Comparing: {done}% of 2 schedules" for done in (0, 50, 100)]
    assert len(json.loads(out)["results"]) == 2


@gc_paused()
def test_planning_pairs_keeps_no_draft_alive():
    draft = draft_schedule(resolve(Scenario(model="tiny", tp=2, pp=2, tp_overlap="paddle")))
    add_pairs(draft)
    alive = weakref.ref(draft)
    del draft
    assert alive() is None


def test_a_search_among_large_plans_gives_the_same_answer_from_packed_drafts(monkeypatch):
    scenario = Scenario(model="llama3-8b", tp=4, pp=2, micro_batches=4, schedule="Eager1F1B")
    scenario = scenario.replace(tp_overlap="paddle", micro_batch_size=1)
    expected = search(scenario, 8, top=3).to_dict()
    monkeypatch.setattr("pipeloom.simulator.plan.packed_draft._MANY_PASSES", 0)
    assert search(scenario, 8, top=3).to_dict() == expected
    assert "timeline" not in vars(simulate(scenario))
