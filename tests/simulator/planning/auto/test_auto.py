import json
import subprocess
import sys

import pytest

from pipeloom.simulator import Scenario, compare, load_plan, make_plan, save_plan, simulate
from pipeloom.simulator.engine.memory import fits
from pipeloom.simulator.engine.scorer import score
from pipeloom.simulator.plan.checker import check_plan
from pipeloom.simulator.planning.auto import draft_auto
from pipeloom.simulator.schedules import SCHEDULES
from pipeloom.simulator.spec.resolver import resolve
from tests.paths import TESTS

LINES = (TESTS / "data" / "auto_schedules.jsonl").read_text().splitlines()
CASES = {case["case"]: case for case in map(json.loads, LINES)}
AMPLE_S = 600  # These searches end by themselves, however busy the machine is.
MODEL = {"layers": 8, "hidden": 1024, "heads": 8, "vocab": 8192}


def auto(**keys):
    result = simulate(make_plan(Scenario(schedule="Auto", **keys)))
    check_plan(result.plan)
    assert result.lower_bound_ms <= result.step_ms * (1 + 1e-12)
    return result


@pytest.mark.parametrize("name", CASES)
def test_the_heuristic_alone_comes_close_to_the_best_known_order(name):
    case = CASES[name]
    draft = draft_auto(
        resolve(Scenario(**case["scenario"], auto_budget_s=AMPLE_S)), use_solver=False
    )
    assert fits(draft)
    assert score(draft) <= case["zero_bubble_heuristic_ms"] + 1e-6
    assert score(draft) <= 1.02 * case["best_known_ms"]
    assert draft.bound.lower_bound_ms <= case["best_known_ms"] + 1e-6


@pytest.mark.parametrize("name", [name for name in CASES if name.endswith("cap=3")])
def test_the_solver_proves_the_optimum_and_repeats_itself(name):
    keys = CASES[name]["scenario"] | {"auto_budget_s": AMPLE_S}
    first, second = (simulate(make_plan(Scenario(**keys))) for _ in range(2))
    assert first.step_ms == pytest.approx(CASES[name]["best_known_ms"])
    assert first.to_dict()["gap"] == pytest.approx(0, abs=1e-9)
    assert first.jobs == second.jobs


@pytest.mark.parametrize(
    "keys",
    [
        {"pp": 4, "costs": {"activation_gib": 1, "p2p_ms": 0.4}, "memory_gib": 3},
        {"pp": 3, "costs": {"p2p_ms": 2, "optimizer_ms": [3, 1, 2]}, "p2p_overlap": False},
        {"pp": 4, "slow_ranks": {1: 1.5}, "slow_links": {2: 4}, "costs": {"p2p_ms": 0.3}},
        {"pp": 2, "model": MODEL, "tp": 2, "dp": 2, "zero": 1, "recompute": "full"},
        {"pp": 2, "model": MODEL, "tp": 2, "tp_overlap": "paddle", "micro_batches": 4},
        {"pp": 2, "model": MODEL, "tp": 4, "tp_overlap": "best", "micro_batches": 3},
        {"pp": 4, "model": MODEL | {"hidden": 8192}, "tp": 8, "tp_overlap": "best"},
    ],
)
def test_never_slower_than_a_named_schedule_even_without_a_budget(keys):
    result = auto(auto_budget_s=0, **keys)
    best_named = compare(Scenario(**keys), SCHEDULES).results[0]
    assert result.fits
    assert best_named.fits
    assert result.step_ms <= best_named.step_ms * (1 + 1e-9)


def test_the_placement_is_free_only_while_virtual_stages_is_unset():
    keys = {"pp": 4, "micro_batches": 8, "costs": {"activation_gib": 1}, "memory_gib": 4}
    free, fixed = auto(**keys), auto(virtual_stages=1, **keys)
    assert (fixed.step_ms, fixed.lower_bound_ms) == (27, 27)
    assert fixed.to_dict()["bound_holds_for"] == "one stage per rank"
    assert (free.step_ms, free.lower_bound_ms) == (25.5, 25.5)
    assert free.to_dict()["bound_holds_for"].startswith("2 stages per rank")
    assert free.scenario.costs.forward_ms == 0.5
    assert simulate(make_plan(free.scenario)).step_ms == 25.5


def test_slow_transfers_keep_it_at_one_stage_per_rank():
    assert auto(pp=4, costs={"p2p_ms": 20}, auto_budget_s=0).scenario.virtual_stages == 1


def test_a_layer_split_fixes_the_number_of_stages():
    assert auto(pp=2, model=MODEL, layer_split=[5, 3], auto_budget_s=0).layer_split == [5, 3]


def test_where_nothing_fits_it_is_as_fast_as_the_least_memory_allows():
    costs = {"activation_gib": [1, 1, 4]}
    result = auto(pp=3, micro_batches=6, virtual_stages=1, costs=costs, memory_gib=2)
    assert not result.fits
    assert max(result.peak_memory_gib) == 4
    assert result.step_ms == 2 + 6 * 3 + 2  # The last rank never waits between its jobs.
    assert "least memory" in result.to_dict()["bound_holds_for"]


def test_jobs_that_take_no_time():
    costs = {"forward_ms": 0, "backward_ms": 0, "activation_gib": 1}
    assert auto(pp=3, costs=costs, memory_gib=1).step_ms == 0


def test_the_bound_is_stored_with_the_plan(tmp_path):
    result = auto(pp=2, micro_batches=4)
    save_plan(result.plan, tmp_path / "plan.json")
    assert simulate(load_plan(tmp_path / "plan.json")).to_dict() == result.to_dict()


def test_the_solver_is_not_imported_when_the_bound_is_met():
    program = (
        "import sys; from pipeloom.simulator import Scenario, make_plan;"
        "make_plan(Scenario(pp=4, schedule='Auto')); assert 'ortools' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
