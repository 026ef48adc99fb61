import json
import subprocess

import pytest

from pipeloom.api.workers.tasks import exported
from pipeloom.simulator import (
    Scenario,
    compare,
    export,
    load_plan,
    make_plan,
    save_plan,
    simulate,
    simulate_inference,
)
from pipeloom.simulator.formats.targets import TARGETS, refusal
from pipeloom.simulator.plan.plan_file import plan_to_dict
from pipeloom.simulator.results.choice import Standing, faster_tight, in_order
from pipeloom.simulator.results.verdict import verdict_on
from pipeloom.web.report import comparison_report

LLAMA = Scenario(model="llama3-8b", pp=2, tp=2, micro_batches=8)
PEAK_GIB = max(simulate(LLAMA).peak_memory_gib)


def with_usable(gib, scenario=LLAMA, **constants):
    return scenario.replace(
        device={"base": "h100", "reserve_share": 0, "memory_gib": gib} | constants
    )


@pytest.mark.parametrize(
    ("room", "constants", "fit"),
    [
        (1.051, {}, "safe"),
        (1.049, {}, "tight"),
        (1.001, {}, "tight"),
        (0.999, {}, "no"),
        (1.15, {"memory_error": 0.2}, "tight"),
        (1.001, {"memory_error": 0}, "safe"),
    ],
)
def test_a_plan_is_tight_within_the_devices_memory_error(room, constants, fit):
    document = simulate(with_usable(room * PEAK_GIB, **constants)).to_dict(remedy=False)
    assert (document["fit"], document["fits"]) == (fit, fit != "no")
    assert fit in document["rank_fit"]


def test_given_sizes_are_exact():
    scenario = Scenario(pp=4, costs={"activation_gib": 1}, memory_gib=4)
    assert simulate(scenario).fit == "safe"
    assert simulate(scenario.replace(memory_gib=3)).rank_fit == ["no", "safe", "safe", "safe"]


def test_generation_has_a_fit():
    scenario = Scenario(model="llama3-8b", mode="inference", prompt_len=64, new_tokens=2)
    peak_gib = max(simulate_inference(scenario).peak_memory_gib)
    tight = with_usable(1.01 * peak_gib, scenario)
    assert simulate_inference(tight).to_dict()["fit"] == "tight"
    assert "tight" in exported(tight, "trace", {}).notes[0]


def order(**plans):
    standings = {name: Standing(*figures, near_tie=0.01) for name, figures in plans.items()}
    ordered = in_order(standings, standings.get)
    return "".join(ordered), faster_tight(ordered, standings.get)


def test_the_leanest_within_a_hundredth_of_the_fastest_safe_plan_wins():
    safe = {"a": ("safe", 100, 60), "b": ("safe", 100.9, 50), "c": ("safe", 101.5, 10)}
    assert order(**safe, d=("no", 80, 90), e=("tight", 90, 74)) == ("baced", "e")
    assert order(**safe, e=("tight", 110, 74)) == ("bace", None)
    assert order(a=("tight", 100, 74), b=("tight", 100.5, 73), c=("no", 1, 90)) == ("bac", None)


def test_the_verdict_picks_a_safe_schedule_and_names_a_faster_tight_one():
    names = ["1F1B", "ZBH2"]
    fast, slow = compare(LLAMA, names).results
    comparison = compare(with_usable(1.01 * max(fast.peak_memory_gib)), names)
    assert [(one.schedule, one.fit) for one in comparison.results] == [
        ("1F1B", "safe"),
        ("ZBH2", "tight"),
    ]
    gain = 1 - fast.step_ms / slow.step_ms
    assert comparison.verdict.startswith("Pick 1F1B")
    assert f"ZBH2 would take {gain:.1%} less time" in comparison.verdict
    assert '"warning":"tight"' in comparison_report(comparison)
    assert "ZBH2" not in verdict_on(comparison.results[0])


def test_the_verdict_says_what_headroom_costs():
    scenario = LLAMA.replace(micro_batches=128)
    lean, fast = compare(scenario, ["ZBH1", "ZBH2"]).results
    assert (lean.schedule, fast.schedule) == ("ZBH1", "ZBH2")
    assert fast.step_ms < lean.step_ms
    assert "more headroom than ZBH2" in compare(scenario, ["ZBH1", "ZBH2"]).verdict


def test_when_nothing_fits_the_verdict_quotes_the_smallest_shortfall():
    comparison = compare(with_usable(30))
    least = max(comparison.results, key=lambda result: result.headroom_gib)
    assert least.step_ms > min(result.step_ms for result in comparison.results)
    assert f"{-least.headroom_gib:.3g} GiB too much" in comparison.verdict


def test_a_tight_plan_is_told_what_would_make_it_safe():
    scenario = with_usable(1.01 * PEAK_GIB)
    result = simulate(scenario)
    mended = simulate(scenario.replace(**result.safer.changes))
    assert (result.remedy, mended.fit) == (None, "safe")
    assert mended.step_ms == pytest.approx(result.safer.step_ms)
    assert f"With {result.safer} it is safe" in verdict_on(result)


def test_a_remedy_recomputes_only_what_it_must():
    scenario = Scenario(model="llama3-70b", tp=8, pp=4, seq_len=32768, sequence_parallel=True)
    remedy = simulate(scenario).remedy
    assert simulate(scenario.replace(**remedy.changes)).fit == "safe"
    assert remedy.changes["recompute_layers"][0] > remedy.changes["recompute_layers"][-1]
    assert remedy.step_ms < simulate(scenario.replace(recompute="full")).step_ms


@pytest.mark.parametrize("split", ["balanced", [40, 40]])
def test_a_remedy_may_take_three_nodes(split):
    scenario = Scenario(model="llama3-70b", tp=8, pp=2, memory_gib=70, layer_split=split)
    remedy = simulate(scenario).remedy
    mended = simulate(scenario.replace(**remedy.changes))
    assert (remedy.gpus, mended.setup.gpus, mended.fit) == (24, 24, "safe")


@pytest.mark.parametrize(("room", "words"), [(1.01, "is tight"), (0.9, "does not fit"), (2, None)])
def test_every_export_and_saved_plan_says_when_memory_is_short(room, words, tmp_path):
    scenario = with_usable(room * PEAK_GIB)
    save_plan(make_plan(scenario), tmp_path / "plan.json")
    plan, saved = load_plan(tmp_path / "plan.json"), (tmp_path / "plan.json").read_text()
    without_notes = {key: value for key, value in plan_to_dict(plan).items() if key != "notes"}
    download = exported(json.dumps(without_notes).encode(), "plan", {})
    texts = [saved, json.dumps(plan_to_dict(plan)), download.content.decode(), str(download.notes)]
    for target in (name for name in TARGETS if not refusal(plan, name)):
        text, notes = export(plan, target)
        texts += [str(notes)] if target == "torch-csv" else [str(notes), text]
    assert len(texts) >= 13
    for text in texts:
        assert f"This plan {words}" in text if words else "This plan " not in text
    script = export(plan, "slurm").text
    assert script.startswith("#!/bin/bash\n")
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)
