from dataclasses import replace
from itertools import pairwise

import pytest

from pipeloom.simulator import Scenario, make_plan, simulate
from pipeloom.simulator.engine.explain import Explanation
from pipeloom.simulator.engine.memory import peak_memory_gib
from pipeloom.simulator.engine.scorer import job_ends, score
from pipeloom.simulator.engine.timeline_file import timeline_from_dict, timeline_to_dict
from pipeloom.simulator.plan.actions import parse_action
from pipeloom.simulator.plan.checker import check_plan
from pipeloom.simulator.planning.lowering import lower
from tests.random_plans import random_draft

MODEL = {"layers": 12, "hidden": 256, "heads": 4, "vocab": 512}


def run(**keys):
    return simulate(make_plan(Scenario(**keys)))


def by_relaxation(draft):
    """The contract's timing rules, applied to every job until nothing moves."""
    costs, last = draft.setup.costs, len(draft.stages) - 1
    rank_of = [stage.rank for stage in draft.stages]
    arrives, before = {}, None
    while arrives != before:
        before, finished = dict(arrives), []
        for jobs in draft.jobs:
            clock = 0
            for stage, kind, index in jobs:
                way = {"F": 1, "B": -1, "I": -1, "W": 0}[kind]
                clock = max(clock, arrives.get((stage - way, way, index), 0) if way else 0)
                clock += costs.forward_ms[stage] * (kind == "F")
                clock += costs.backward_input_ms[stage] * (kind in "BI")
                clock += costs.backward_weight_ms[stage] * (kind in "BW")
                if way and 0 <= stage + way <= last:
                    link_ms = costs.p2p_ms * (rank_of[stage] != rank_of[stage + way])
                    arrives[stage, way, index] = clock + link_ms
                    clock += 0 if draft.setup.p2p_overlap else link_ms
            finished.append(clock)
    return max(finished)


@pytest.mark.parametrize("seed", range(150))
def test_the_engine_and_the_single_pass_follow_the_timing_rules(seed):
    draft = random_draft(seed, max_pp=5)
    plan = lower(draft)
    check_plan(plan)
    result = simulate(plan)
    assert result.step_ms == pytest.approx(by_relaxation(draft))
    assert score(draft) == pytest.approx(result.step_ms)
    ends = {span.job: span.end_ms for spans in result.timeline.jobs for span in spans}
    assert ends == pytest.approx(job_ends(draft))
    assert result.peak_memory_gib == peak_memory_gib(draft)
    assert sum(result.breakdown_ms.values()) == pytest.approx(result.step_ms)
    idle_ms = sum(ms for name, ms in result.breakdown_ms.items() if name.startswith("idle_"))
    assert idle_ms == pytest.approx(result.bubble * result.step_ms, abs=1e-9)


@pytest.mark.parametrize("seed", range(30))
def test_they_agree_on_links_that_queue(seed):
    network = {"gpus_per_node": 1, "inter_node_gbit_s": 2}
    draft = random_draft(seed, model=MODEL, dp=2, zero=seed % 2, slow_ranks={0: 1.5}, **network)
    result = simulate(lower(draft))
    assert score(draft) == pytest.approx(result.step_ms)
    assert sum(result.breakdown_ms.values()) == pytest.approx(result.step_ms)
    by_link = sorted(span[1:] for span in result.timeline.transfers)
    for earlier, later in pairwise(by_link):
        assert earlier[:2] != later[:2] or earlier[3] <= later[2]


@pytest.mark.parametrize(("pp", "micro_batches"), [(1, 1), (2, 5), (4, 8), (7, 3)])
def test_the_closed_form(pp, micro_batches):
    result = run(pp=pp, micro_batches=micro_batches, costs={"forward_ms": 2, "backward_ms": 5})
    assert result.step_ms == 7 * (micro_batches + pp - 1)
    assert result.bubble == pytest.approx((pp - 1) / (micro_batches + pp - 1))


def test_the_optimizer_starts_when_every_rank_has_finished():
    result = run(pp=2, micro_batches=2, costs={"optimizer_ms": [1, 4]})
    assert [spans[-1][1:] for spans in result.timeline.closing] == [(9, 10), (9, 13)]
    assert (result.step_ms, result.rank_span_ms) == (13, 9)
    assert result.bubble == pytest.approx(1 - (7 + 10) / 2 / 13)


def test_slow_ranks_and_links():
    assert run(pp=2, micro_batches=4, slow_ranks={1: 2}).step_ms == 1 + 4 * 6 + 2
    slow_link = run(pp=3, micro_batches=1, costs={"p2p_ms": 1}, slow_links={1: 5})
    assert slow_link.step_ms == 9 + 2 * (1 + 5)


@pytest.mark.parametrize(("schedule", "link", "crossings"), [("LoopedBFS", 1, 2), ("ZBV", 0, 4)])
def test_only_a_looped_placement_uses_the_last_link(schedule, link, crossings):
    result = run(
        pp=2, micro_batches=1, schedule=schedule, costs={"p2p_ms": 1}, slow_links={link: 9}
    )
    lengths = [span.end_ms - span.start_ms for span in result.timeline.transfers]
    assert lengths.count(9) == crossings


def test_memory_over_time():
    result = run(pp=2, micro_batches=3, costs={"activation_gib": 2}, memory_gib=3)
    assert result.timeline.memory[0] == [(0, 0), (0, 2), (1, 4), (6, 2), (6, 4), (9, 2), (12, 0)]
    assert (result.fits, result.headroom_gib) == (False, -1)


def test_a_receive_that_is_moved_later_costs_its_time():
    plan = make_plan(Scenario(pp=2, micro_batches=2, schedule="FThenB", costs={"p2p_ms": 0.5}))
    late = "1RECV_F0 1F0 1RECV_F1 1F1 1B0 1SEND_B0 1B1 1SEND_B1"
    program = (*(parse_action(text, (0, 1)) for text in late.split()), *plan.programs[1][-2:])
    moved = replace(plan, programs=(plan.programs[0], program))
    check_plan(moved)
    assert simulate(moved).step_ms == simulate(plan).step_ms + 0.5


def test_idle_causes_and_the_critical_path():
    costs = {"forward_ms": [1, 3], "p2p_ms": 0.5}
    explanation = Explanation(run(pp=2, micro_batches=2, costs=costs).timeline)
    assert " ".join(map(str, explanation.critical_path())) == "0F0 1F0 1B0 1F1 1B1 0B1"
    assert [span[:3] for span in explanation.idle(1)] == [("warm_up", 0, 1.5), ("drain", 11.5, 14)]
    assert [span[:3] for span in explanation.idle(0)[:2]] == [
        ("waiting", 2, 6.5),
        ("transfer", 6.5, 7),
    ]


def test_a_timeline_survives_json_and_is_served_by_window():
    timeline = run(pp=2, micro_batches=8, costs={"activation_gib": 1, "p2p_ms": 0.5}).timeline
    assert timeline_from_dict(timeline_to_dict(timeline)) == timeline
    window = timeline_to_dict(timeline, 1.2, 2.2)["ranks"]
    assert [[job["name"] for job in rank["jobs"]] for rank in window] == [["0F1"], ["1F0"]]
    assert window[0]["memory"] == [[1, 2]]
