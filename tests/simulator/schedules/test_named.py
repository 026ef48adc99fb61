import json

import pytest

from pipeloom.simulator import InputError, Scenario, make_plan, simulate
from pipeloom.simulator.plan.checker import check_plan
from pipeloom.simulator.schedules import SCHEDULES
from pipeloom.simulator.schedules.shape import Shape
from tests.paths import TESTS

# Recorded by running Paddle's pipeline scheduler pass.
PADDLE_LISTS = json.loads((TESTS / "data" / "job_lists.json").read_text())

# Qi et al., "Zero Bubble Pipeline Parallelism", table 5: pp, micro-batches, the times of F, I, W
# and a transfer, then the bubbles of 1F1B, ZBH1 and ZBH2.
QI_2024 = [
    (8, 24, (18.522, 18.086, 9.337, 0.601), (0.2431, 0.1585, 0.1083)),
    (8, 64, (18.546, 18.097, 9.321, 0.762), (0.124, 0.0674, 0.0444)),
    (8, 32, (29.802, 29.428, 19.53, 0.577), (0.1898, 0.1045, 0.0559)),
    (16, 48, (11.347, 11.248, 8.132, 0.377), (0.2552, 0.1397, 0.0672)),
    (16, 128, (11.325, 11.308, 8.109, 0.378), (0.1251, 0.0576, 0.0266)),
    (32, 128, (10.408, 10.204, 7.703, 0.408), (0.2168, 0.1106, 0.049)),
]


def run(schedule, pp, micro_batches, costs=None, **keys):
    scenario = Scenario(schedule=schedule, pp=pp, micro_batches=micro_batches, costs=costs, **keys)
    return simulate(make_plan(scenario))


def shapes(schedule):
    for virtual_stages in SCHEDULES[schedule].virtual_stages[:2]:
        for pp in (1, 2, 3, 4, 5):
            for micro_batches in {1, 2, pp, pp + 1, 2 * pp - 1, 2 * pp + 1, 3 * pp + 2}:
                yield Shape(pp, virtual_stages, micro_batches)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_every_shape_gives_a_valid_plan(schedule):
    for shape in shapes(schedule):
        plan = make_plan(Scenario(schedule=schedule, **shape._asdict()))
        check_plan(plan)
        for stage, rank in enumerate(plan.placement):
            forwards = [job.micro_batch for job in plan.jobs[rank] if job[:2] == (stage, "F")]
            assert forwards == list(range(shape.micro_batches)), shape


def test_the_classic_lists_are_paddles():
    for case in PADDLE_LISTS:
        result = run(case["schedule"], case["pp"], case["micro_batches"])
        assert [" ".join(jobs) for jobs in result.jobs] == case["ranks"]


@pytest.mark.parametrize(("pp", "micro_batches", "times", "bubbles"), QI_2024)
def test_published_bubbles_come_out_to_four_decimals(pp, micro_batches, times, bubbles):
    costs = dict(zip(("forward_ms", "backward_input_ms", "backward_weight_ms", "p2p_ms"), times))
    for schedule, bubble in zip(("1F1B", "ZBH1", "ZBH2"), bubbles):
        span_ms = run(schedule, pp, micro_batches, costs).rank_span_ms
        assert round(1 - micro_batches * sum(times[:3]) / span_ms, 4) == bubble


@pytest.mark.parametrize(("micro_batches", "step_ms"), [(1, 24), (4, 33)])
def test_fewer_micro_batches_than_ranks(micro_batches, step_ms):
    assert run("1F1B", 8, micro_batches, {"forward_ms": 1, "backward_ms": 2}).step_ms == step_ms


@pytest.mark.parametrize("micro_batches", [3, 9, 10])
def test_interleaving_takes_any_number_of_micro_batches(micro_batches):
    result = run("Interleaved1F1B", 4, micro_batches)
    check_plan(result.plan)
    assert result.plan.placement == (0, 1, 2, 3, 0, 1, 2, 3)
    # A remainder costs nothing: the bubble is that of whole groups, once the pipeline is full.
    assert result.step_ms == (6 * micro_batches + 9 if micro_batches >= 4 else 30)


@pytest.mark.parametrize(
    ("schedule", "peaks"),
    [("1F1B", [4, 3, 2, 1]), ("Eager1F1B", [7, 5, 3, 1]), ("FThenB", [8, 8, 8, 8])],
)
def test_peak_memory_follows_the_micro_batches_in_flight(schedule, peaks):
    assert run(schedule, 4, 8, {"activation_gib": 1}).peak_memory_gib == peaks


@pytest.mark.parametrize(
    ("schedule", "p2p_ms", "p2p_overlap", "step_ms"),
    [
        ("1F1B", 0, True, 33),
        ("ZBH1", 0, True, 27),
        ("FThenB", 0.5, True, 36),
        ("1F1B", 0.5, True, 41),
        ("Eager1F1B", 0.5, True, 36),
        ("FThenB", 0.5, False, 43),
        ("1F1B", 0.5, False, 42.5),
        ("Eager1F1B", 0.5, False, 40),
    ],
)
def test_step_times_with_transfers_are_the_known_ones(schedule, p2p_ms, p2p_overlap, step_ms):
    assert run(schedule, 4, 8, {"p2p_ms": p2p_ms}, p2p_overlap=p2p_overlap).step_ms == step_ms


@pytest.mark.parametrize("pp", [3, 4, 8])
def test_idle_time_and_memory_are_as_documented(pp):
    """In units of one job and one micro-batch of a rank that has a single stage."""
    micro_batches = 3 * pp
    documented = {
        "FThenB": (3 * (pp - 1), 3 * (pp - 1), micro_batches),
        "1F1B": (3 * (pp - 1), 3 * (pp - 1), pp),
        "Eager1F1B": (3 * (pp - 1), 3 * (pp - 1), 2 * pp - 1),
        "Interleaved1F1B": (3 * (pp - 1) / 2, 3 * (pp - 1) / 2, pp + (pp - 1) / 2),
        "LoopedBFS": (3 * (pp - 1) / 2, 3 * (pp - 1) / 2, micro_batches),
        "ZBH1": (pp - 1, pp - 1, pp),
        "ZBH2": (pp - 1, 0, 2 * pp - 1),
        "InterleavedZeroBubble": ((pp - 1) / 2, (pp - 1) / 2, pp),
        "ZBV": ((pp - 1) / 2, 0, pp),
    }
    for schedule, expected in documented.items():
        each = 1 / SCHEDULES[schedule].virtual_stages[0]
        keys = ("forward_ms", "backward_input_ms", "backward_weight_ms", "activation_gib")
        result = run(schedule, pp, micro_batches, dict.fromkeys(keys, each))
        idle = [ms - 3 * micro_batches for ms in (result.step_ms, result.rank_span_ms)]
        assert (*idle, max(result.peak_memory_gib)) == expected, schedule


@pytest.mark.parametrize("pp", [2, 3, 4, 7, 8, 16])
def test_v_half_needs_half_the_memory_and_idles_half_as_long(pp):
    result = run("VHalf", pp, 3 * pp, {"activation_gib": 1})  # Two stages: 1F1B would hold 2 pp.
    assert max(result.peak_memory_gib) == 2 * (pp // 2 + 1)
    assert result.step_ms - 18 * pp <= 3 * pp


def test_dual_pipe_v_holds_one_more_than_the_number_of_stages():
    assert run("DualPipeV", 4, 12, {"activation_gib": 1}).peak_memory_gib == [9] * 4


@pytest.mark.parametrize(("schedule", "needs"), [("ZBV", "2"), ("LoopedBFS", "at least 2")])
def test_a_wrong_number_of_stages_is_refused(schedule, needs):
    with pytest.raises(InputError, match=f"{schedule} needs virtual_stages {needs}, not 1"):
        run(schedule, 2, 4, virtual_stages=1)
