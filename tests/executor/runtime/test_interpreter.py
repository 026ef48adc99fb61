"""Any valid plan gives one process's gradients."""

from dataclasses import replace
from itertools import accumulate, groupby

import pytest

from pipeloom.executor.runtime.program import instructions, with_earlier_receives
from pipeloom.simulator.base.errors import PlanError
from pipeloom.simulator.plan.actions import Fused, Receive, Send
from pipeloom.simulator.plan.checker import check_plan
from pipeloom.simulator.planning.drafts import draft_jobs
from pipeloom.simulator.planning.lowering import lower
from pipeloom.simulator.schedules import SCHEDULES
from pipeloom.simulator.schedules.jobs import Job
from tests.random_plans import random_plan
from tests.ranks import run_on_ranks
from tests.toy_stages import assert_matches, batch, check_matches, plan_of


def _all_match(plans):
    for plan in plans:
        for strict in (False, True):
            assert_matches(plan, strict=strict)


def _with_fused_transfers(plan):
    """Fuse each run of transfers, on as many ranks as the checker allows."""
    for rank, program in enumerate(plan.programs):
        fused = []
        for transfers, run in groupby(program, lambda action: isinstance(action, Send | Receive)):
            run = tuple(run)
            fused += [Fused(run)] if transfers and len(run) > 1 else run
        programs = (*plan.programs[:rank], tuple(fused), *plan.programs[rank + 1 :])
        try:
            check_plan(replace(plan, programs=programs))
        except PlanError:
            continue
        plan = replace(plan, programs=programs)
    return plan


@pytest.mark.parametrize("pp", [1, 2, 3, 4])
def test_random_plans_match_in_normal_and_strict_mode(pp):
    plans = [random_plan(100 * pp + seed, pp=pp) for seed in range(8)]
    for plan in plans:
        check_plan(plan)
    run_on_ranks(pp, _all_match, plans)


def test_random_plans_match_with_fused_transfers():
    plans = [_with_fused_transfers(random_plan(seed, pp=4, micro_batches=4)) for seed in range(4)]
    assert all(any(isinstance(a, Fused) for own in plan.programs for a in own) for plan in plans)
    run_on_ranks(4, _all_match, plans)


def test_random_plans_match_with_replicas():
    run_on_ranks(4, _all_match, [random_plan(seed, pp=2, dp=2) for seed in range(6)])


def test_every_named_schedule_matches():
    plans = [plan_of(pp=3, micro_batches=6, schedule=name) for name in SCHEDULES]
    run_on_ranks(3, _all_match, plans)


@pytest.mark.parametrize("forward_only", [False, True])
def test_gloos_receives_move_a_little_earlier_and_keep_each_links_order(forward_only):
    def jobs_before(program):
        counts = accumulate(isinstance(instruction, Job) for instruction in program)
        return dict(zip(program, counts))

    def receives_from(peer, program):
        parts = (part for own in program if not isinstance(own, Job) for part in own)
        return [part for part in parts if isinstance(part, Receive) and part.peer == peer]

    moves = set()
    for seed in range(30):
        plan = _with_fused_transfers(random_plan(seed)) if seed % 3 == 0 else random_plan(seed)
        for rank in range(plan.setup.pp):
            planned = [*instructions(plan, rank, range(plan.setup.micro_batches), forward_only)]
            early = with_earlier_receives(planned)
            was, now = jobs_before(planned), jobs_before(early)
            assert len(early) == len(planned)
            moves |= {was[instruction] - now[instruction] for instruction in planned}
            for peer in range(plan.setup.pp):
                assert receives_from(peer, early) == receives_from(peer, planned)
    assert moves == {0, 1, 2}


def test_auto_plans_match():
    costs = {"forward_ms": [1, 3, 2, 1], "p2p_ms": 0.5, "activation_gib": 1}
    keys = {"pp": 2, "virtual_stages": 2, "micro_batches": 4, "costs": costs, "auto_budget_s": 0}
    plans = [plan_of(schedule="Auto", memory_gib=cap, **keys) for cap in (2, 3, 8)]
    assert len({plan.jobs for plan in plans}) == 3
    run_on_ranks(2, _all_match, plans)


def test_a_schedule_that_torch_wrote_matches(tmp_path):
    """DualPipeV's rows hold overlapped pairs, and B beside I and W."""
    from torch.distributed.pipelining._schedule_visualizer import get_schedule_ops

    rows = get_schedule_ops("DualPipeV", pp_degree=2, num_microbatches=4)
    text = "\n".join(",".join(str(action or "") for action in row) for row in rows)
    assert "OVERLAP_F_B" in text
    (tmp_path / "schedule.csv").write_text(text)
    run_on_ranks(2, _all_match, [plan_of(schedule=tmp_path / "schedule.csv")])


def test_activations_and_gradients_of_one_shape_share_a_link():
    plan = plan_of(pp=2, micro_batches=4, schedule="Interleaved1F1B")
    assert {a.message.direction for a in plan.programs[0] if isinstance(a, Send)} == {"F", "B"}
    run_on_ranks(2, _all_match, [plan])


def test_the_last_stage_runs_its_forwards_out_of_order():
    rows = ("0F0 0F1 0F2 0F3 0B0 0B1 0B2 0B3", "1F1 1F0 1F2 1F3 1B0 1B1 1B2 1B3")
    jobs = [[Job.parse(text) for text in row.split()] for row in rows]
    plan = lower(draft_jobs(plan_of(pp=2, micro_batches=4).setup, (0, 1), jobs))
    run_on_ranks(2, check_matches, plan, data=batch(7, 3))
