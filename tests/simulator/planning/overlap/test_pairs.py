import random

import pytest

from pipeloom.simulator import InputError, Scenario, make_plan, simulate
from pipeloom.simulator.engine.scorer import score
from pipeloom.simulator.plan.checker import check_plan
from pipeloom.simulator.plan.plan_file import plan_from_dict, plan_to_dict
from pipeloom.simulator.planning.lowering import lower
from pipeloom.simulator.planning.overlap.pairs import add_pairs
from pipeloom.simulator.results.overlap_report import overlap_report
from pipeloom.simulator.schedules import SCHEDULES
from tests.random_plans import random_draft

MODEL = {"layers": 12, "hidden": 4096, "heads": 32, "vocab": 1024}
BASE = Scenario(model=MODEL, device="a100-80gb", tp=8, pp=4, micro_batch_size=4, micro_batches=16)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_best_is_never_slower_than_the_other_modes(schedule):
    rng = random.Random(schedule)
    scenario = BASE.replace(
        schedule=schedule,
        pp=rng.choice([1, 2, 4]),
        micro_batches=8,
        sequence_parallel=rng.random() < 0.5,
        p2p_overlap=rng.random() < 0.7,
        recompute=rng.choice(["none", "full"]),
        slow_ranks={0: rng.choice([1, 1.3])},
    )
    modes = ("none", "weight_grad", "paddle", "best")
    results = {mode: simulate(scenario.replace(tp_overlap=mode)) for mode in modes}
    for result in results.values():
        check_plan(result.plan)
        assert results["best"].step_ms <= result.step_ms * (1 + 1e-9)
        assert score(result.draft) == pytest.approx(result.step_ms)
        assert sum(result.breakdown_ms.values()) == pytest.approx(result.step_ms)


def test_pairs_need_slack():
    def step_ms(schedule, mode):
        return simulate(BASE.replace(schedule=schedule, tp_overlap=mode)).step_ms

    assert step_ms("1F1B", "paddle") > 1.2 * step_ms("1F1B", "none")
    assert step_ms("Eager1F1B", "best") < 0.99 * step_ms("Eager1F1B", "weight_grad")


def test_the_user_is_told_when_overlap_loses():
    scenario = BASE.replace(tp_overlap="paddle")
    assert "Overlap loses" in simulate(scenario).notes[0]
    assert "overlap loses" in overlap_report(scenario, "paddle").verdict


def test_warm_up_and_drain_stay_whole():
    plan = make_plan(BASE.replace(tp_overlap="paddle", micro_batches=6))
    on_rank_0 = [(str(b), str(f)) for b, f, _ in plan.pairs.values() if b.stage == 0]
    assert on_rank_0 == [("0B0", "0F4"), ("0B1", "0F5")]


def test_a_pair_holds_two_micro_batches_and_best_drops_it_to_fit():
    eager = BASE.replace(schedule="Eager1F1B")
    whole, paired = simulate(eager), simulate(eager.replace(tp_overlap="best"))
    extra_gib = paired.peak_memory_gib[0] - whole.peak_memory_gib[0]
    assert extra_gib == pytest.approx(whole.draft.costs.stages[0].activation_gib, rel=0.2)
    usable_share = 1 - whole.draft.costs.reserve_gib / whole.plan.setup.memory_gib
    cap_gib = (max(whole.peak_memory_gib) + 0.01) / usable_share
    tight = simulate(eager.replace(tp_overlap="best", memory_gib=cap_gib))
    assert tight.fits
    assert not any(job.stage == 0 for job in tight.plan.pairs)


def test_pairs_survive_saving_and_bad_cuts_are_refused():
    plan = make_plan(BASE.replace(schedule="Eager1F1B", tp_overlap="best"))
    document = plan_to_dict(plan)
    loaded = plan_from_dict(document)
    assert plan.pairs
    assert loaded.pairs == plan.pairs
    assert simulate(loaded).step_ms == simulate(plan).step_ms
    cut = document["overlaps"][0]["backward_cuts_after"][0]
    cut[1:] = ["lm_head_grad" if cut[0] == "head" else "up_proj_grad", 0]
    with pytest.raises(InputError, match="right after a collective"):
        simulate(plan_from_dict(document))


@pytest.mark.parametrize("seed", range(20))
def test_pairing_any_order_cannot_deadlock(seed):
    draft = add_pairs(random_draft(seed, model=MODEL, tp=2, seq_len=128, tp_overlap="paddle"))
    plan = lower(draft)
    check_plan(plan)
    assert simulate(plan).step_ms == pytest.approx(score(draft))
