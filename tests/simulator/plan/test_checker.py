import random
from dataclasses import replace

import pytest

from pipeloom.simulator import InputError, Scenario, make_plan
from pipeloom.simulator.plan.actions import Job, Send, parse_action, transfers_in
from pipeloom.simulator.plan.checker import check_communication, check_plan
from pipeloom.simulator.schedules.job_checks import check_jobs
from tests.random_plans import random_plan

FIRST = "0F0 0SEND_F0 0F1 0SEND_F1 0RECV_B0 0B0 0RECV_B1 0B1"
SECOND = "1RECV_F0 1F0 1B0 1RECV_F1 1SEND_B0 1F1 1B1 1SEND_B1"


def check(*rows):
    check_communication(
        [[parse_action(text, (0, 1)) for text in row.split()] for row in rows], (0, 1), {}
    )


def test_two_ranks_that_each_send_first_deadlock():
    check(FIRST, SECOND)
    with pytest.raises(InputError) as refusal:
        check(FIRST, SECOND.replace("1RECV_F1 1SEND_B0", "1SEND_B0 1RECV_F1"))
    for part in (
        "rank 0 → rank 1 → rank 0",
        "rank 0 waits at 0SEND_F1",
        "rank 1 waits at 1SEND_B0",
    ):
        assert part in str(refusal.value)


def test_fusing_the_send_with_the_receive_mends_that():
    assert check(FIRST, SECOND.replace("1RECV_F1 1SEND_B0", "1SEND_B0+1RECV_F1")) is None


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (FIRST, "1RECV_F1 " + SECOND.replace(" 1RECV_F1", ""), "mismatched pair.*1RECV_F1"),
        (FIRST.replace("0F0 0SEND_F0", "0SEND_F0 0F0"), SECOND, "0SEND_F0 before it has"),
        (
            FIRST.replace(" 0SEND_F1", ""),
            SECOND,
            "never sends stage 0's activation of micro-batch 1",
        ),
        (FIRST.replace("0RECV_B0 0B0", "0B0 0RECV_B0"), SECOND, "0B0 before it has asked for"),
        (FIRST + " 1RECV_F0", SECOND, "does not belong on rank 0"),
        (FIRST + " 0RECV_B0", SECOND, "never uses"),
        (FIRST + " 0RECV_F0", SECOND, "no other end"),
    ],
)
def test_broken_transfers_are_named(first, second, message):
    with pytest.raises(InputError, match=message):
        check(first, second)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (["0F0 0F1 0B0"], "0B1 is missing"),
        (["0F0 0I0"], "0W0 is missing"),
        (["0F0 0B0 0W0"], "both 0B0 and its half 0W0"),
        (["0B0 0F0"], "0B0 before 0F0"),
        (["0F0 0B0 0F0"], "0F0 twice"),
        (["0F0", "0B0"], "stage 0 is on both"),
        (["0F0 0B0", "2F0 2B0"], "1F0 is missing"),
        (["0F0 2F0 2B0 0B0", "1F0 1B0"], "same number of stages"),
        (["0F999999999"], "above the limit"),
    ],
)
def test_broken_job_lists_are_named(rows, message):
    with pytest.raises(InputError, match=message):
        check_jobs([[Job.parse(text) for text in row.split()] for row in rows])


def test_a_job_order_that_waits_in_a_cycle(tmp_path):
    (tmp_path / "s.csv").write_text("0F0,0B0,0F1,0B1\n1F0,1F1,1B0,1B1\n")
    with pytest.raises(InputError, match=r"rank 0 waits at 0B0 .*; rank 1 waits at 1F1"):
        make_plan(Scenario(schedule=tmp_path / "s.csv"))


def test_the_optimizer_ends_every_program_and_a_missing_collective_is_refused():
    plan = make_plan(Scenario(pp=2, dp=2))
    assert [str(program[-1]) for program in plan.programs] == ["optimizer"] * 2
    without = tuple(action for action in plan.programs[1] if "gradients" not in str(action))
    with pytest.raises(InputError, match="rank 1 must end with gradients:all_reduce@dp"):
        check_plan(replace(plan, programs=(plan.programs[0], without)))


NORM, TIED = "grad_norm:all_reduce@pp", "tied_embedding:all_reduce@pp"
GATHER = "parameters:all_gather@dp,tp"


def test_collectives_may_stand_anywhere_if_their_members_take_them_in_one_order():
    first = FIRST.replace("0F0", f"{GATHER} 0F0").replace("0F1", f"{NORM} {TIED} 0F1")
    second = SECOND.replace("1B0", f"{NORM} 1B0 {TIED} {GATHER}")
    assert check(f"{first} {NORM}", f"{second} {NORM}") is None
    assert str(parse_action(GATHER, (0, 1))) == GATHER


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (f"{NORM} {TIED} {FIRST}", f"{TIED} {NORM} {SECOND}", f"{NORM} for rank 1 .*{TIED} for"),
        (f"{NORM} {FIRST}", f"{SECOND} {NORM}", f"{NORM} for rank 1 to join.*1RECV_F0 for rank 0"),
        (f"{FIRST} {NORM} {NORM}", f"{SECOND} {NORM}", "to join, but rank 1 has finished"),
    ],
)
def test_collectives_that_deadlock_are_named(first, second, message):
    with pytest.raises(InputError, match=message):
        check(first, second)


def test_a_collective_of_the_steps_end_is_refused_before_the_last_job():
    plan = make_plan(Scenario(dp=2))
    *jobs, gradients, norm, optimizer = plan.programs[0]
    with pytest.raises(InputError, match="rank 0 must end with gradients"):
        check_plan(replace(plan, programs=((gradients, *jobs, norm, optimizer),)))


def completes(programs):
    """Step through every blocking rendezvous, one at a time."""
    queues = [[part for action in program for part in transfers_in(action)] for program in programs]
    while any(queues):
        heads = [(rank, queue[0]) for rank, queue in enumerate(queues) if queue]
        matched = [
            (rank, peer)
            for rank, send in heads
            for peer, other in heads
            if isinstance(send, Send) and rank != peer and other.message == send.message
        ]
        if not matched:
            return False
        for rank in matched[0]:
            queues[rank].pop(0)
    return True


def test_the_checker_agrees_with_a_naive_replay_on_reordered_transfers():
    verdicts = []
    for seed in range(150):
        rng, plan = random.Random(seed), random_plan(seed, pp=3)
        programs = [list(program) for program in plan.programs]
        program = rng.choice(programs)
        index = rng.choice([i for i, action in enumerate(program) if "RECV" in str(action)])
        program.insert(max(0, index - rng.randint(1, 3)), program.pop(index))
        try:
            check_communication(programs, plan.placement, {})
            verdicts.append(True)
        except InputError:
            verdicts.append(False)
        assert verdicts[-1] == completes(programs), seed
    assert 20 < sum(verdicts) < 130
