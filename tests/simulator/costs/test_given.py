"""A whole backward that costs less than its two halves."""

import pytest

from pipeloom.simulator import Scenario, compare, load_plan, make_plan, save_plan, simulate

COSTS = {"forward_ms": 1, "backward_ms": 2, "backward_input_ms": 1.1, "backward_weight_ms": 1.1}


def test_1f1b_beats_zbv_when_splitting_costs_extra():
    first, second = compare(Scenario(pp=4, micro_batches=64, costs=COSTS), ["1F1B", "ZBV"]).results
    assert (first.schedule, first.step_ms) == ("1F1B", pytest.approx((64 + 3) * 3))
    assert second.step_ms >= 64 * 3.2


def test_other_stage_counts_and_plan_files_keep_all_three_times(tmp_path):
    scenario = Scenario(pp=2, micro_batches=4, costs=COSTS | {"backward_ms": [2, 1.8]})
    (result,) = compare(scenario, ["DualPipeV"]).results
    save_plan(result.plan, tmp_path / "plan.json")
    stages = simulate(load_plan(tmp_path / "plan.json")).draft.costs.stages
    assert [stage.jobs["B"].ms for stage in stages] == pytest.approx([1, 1, 0.9, 0.9])
    assert [stage.jobs["I"].ms for stage in stages] == pytest.approx([0.55] * 4)


def test_auto_splits_only_some_backwards():
    scenario = Scenario(pp=4, micro_batches=64, costs=COSTS, schedule="Auto", auto_budget_s=0)
    plan = make_plan(scenario)
    assert {job.kind for jobs in plan.jobs for job in jobs} == {*"FBIW"}
    assert 64 * 3 <= plan.bound.lower_bound_ms <= simulate(plan).step_ms < 201
