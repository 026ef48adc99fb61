import gzip
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeloom.simulator import InputError, Scenario, compare, simulate
from pipeloom.simulator.analysis import analyze, analyze_uploads
from tests.strategies import mutated
from tests.worker_traces import worker_trace

EVEN = Scenario(
    pp=4,
    micro_batches=8,
    p2p_overlap=False,
    costs={"forward_ms": 10, "backward_ms": 20, "p2p_ms": 1},
)


def analysis_of(events, **given):
    return analyze_uploads({"trace.json.gz": gzip.compress(json.dumps(events).encode())}, **given)


def test_the_slow_rank_of_the_slow_replica_is_found(tmp_path):
    slow = EVEN.replace(slow_ranks={2: 1.5})
    (tmp_path / "trace.json").write_text(json.dumps(worker_trace([EVEN, EVEN, slow], steps=3)))
    analysis = analyze(tmp_path / "trace.json")
    assert analysis.slowest == {"pp_rank": 2, "dp_rank": 2}
    assert analysis.measured_step_ms == pytest.approx(simulate(slow).step_ms + 3 + 5 + 1 + 4)
    assert analysis.replayed_step_ms == pytest.approx(analysis.measured_step_ms)
    assert analysis.stages[2]["forward_ms"] == pytest.approx((10 + 10 + 15) / 3)
    assert sum(job.stage == 2 for job in analysis.critical_path) >= 15
    even = EVEN.replace(slow_ranks=dict.fromkeys(range(4), 12.5 / 12))
    assert analysis.balanced_step_ms == pytest.approx(simulate(even).step_ms + 13)


def test_the_bubble_counts_no_waiting_as_work():
    analysis = analysis_of(worker_trace([EVEN]))
    assert analysis.bubble == pytest.approx(1 - (8 * 30 + 13) / analysis.measured_step_ms)


def test_the_replay_does_not_read_the_clock():
    events = worker_trace([EVEN, EVEN])
    spread = [event | {"ts": 2 * event["ts"]} if "ts" in event else event for event in events]
    plain, stretched = analysis_of(events), analysis_of(spread)
    assert stretched.measured_step_ms > 1.9 * plain.measured_step_ms
    assert stretched.replayed_step_ms == pytest.approx(plain.replayed_step_ms)


def test_the_slow_link_is_found():
    analysis = analysis_of(worker_trace([EVEN, EVEN.replace(slow_links={1: 6})]))
    assert analysis.slowest_link == pytest.approx((1, 1, 6))
    assert "leaves pp rank 1 of dp rank 1 is slow" in analysis.summary[2]


@pytest.mark.parametrize("schedule", ["1F1B", "FThenB", "Interleaved1F1B", "ZBH1"])
@pytest.mark.parametrize("p2p_overlap", [False, True])
def test_the_scenario_gives_the_step_back_and_prices_other_schedules(schedule, p2p_overlap):
    scenario = EVEN.replace(schedule=schedule, p2p_overlap=p2p_overlap)
    analysis = analysis_of(worker_trace([scenario], tp=2))
    assert (analysis.scenario.schedule, analysis.scenario.p2p_overlap) == (schedule, p2p_overlap)
    assert simulate(analysis.scenario).step_ms == pytest.approx(analysis.measured_step_ms)
    other = compare(analysis.scenario, ["ZBV"]).results[0]
    assert other.step_ms == pytest.approx(compare(scenario, ["ZBV"]).results[0].step_ms + 13)


def test_a_step_that_was_cut_off_is_left_out():
    events = worker_trace([EVEN], steps=3)
    found = analysis_of(events[:-40]).to_dict()
    assert found["steps"] == 2 and "left out: 1." in found["notes"][0]
    with pytest.raises(InputError, match="no step of the trace is whole"):
        analysis_of(worker_trace([EVEN])[:-40])


@settings(max_examples=250)
@given(mutated(worker_trace([EVEN.replace(pp=2, micro_batches=1)])) | st.just({}))
def test_a_damaged_trace_is_refused_or_gives_finite_json(events):
    try:
        assert json.dumps(analysis_of(events).to_dict(), allow_nan=False)
    except InputError as refusal:
        assert str(refusal)


def with_head(layers):
    """A layer takes 2 ms forward and 4 ms backward, and the head as long as four layers."""
    forward_ms = [2 * count for count in (*layers[:-1], layers[-1] + 4)]
    backward_ms = [2 * ms for ms in forward_ms]
    return EVEN.replace(costs={"forward_ms": forward_ms, "backward_ms": backward_ms, "p2p_ms": 1})


def test_a_stage_that_is_slow_in_every_replica_gets_the_split_that_evens_it():
    events = worker_trace([with_head([5, 5, 5, 5])] * 2)
    analysis = analysis_of(events, layers=20)
    assert analysis.summary[1].startswith("Stage 3 is slow in every replica")
    assert [(slow["kind"], slow["stage"]) for slow in analysis.slow] == [("stage", 3)]
    assert analysis.even_split.layers == [6, 6, 6, 2]
    evened = analysis_of(worker_trace([with_head([6, 6, 6, 2])] * 2))
    assert analysis.even_split.step_ms == pytest.approx(evened.measured_step_ms)
    assert not evened.slow and evened.even_split is None
    assert analysis_of(events).even_split[:2] == (pytest.approx([0.3, 0.3, 0.3, 0.1]), None)
    uneven = analysis_of(worker_trace([with_head([6, 5, 5, 4])] * 2), layers=[6, 5, 5, 4])
    assert uneven.even_split.layers == [6, 6, 6, 2]


def test_one_slow_machine_is_not_a_slow_stage():
    analysis = analysis_of(worker_trace([EVEN, EVEN.replace(slow_ranks={2: 1.5})]))
    assert analysis.summary[1].startswith("One machine is slow: pp rank 2 of dp rank 1")
    assert analysis.even_split is None and len(analysis.slow) == 1


def test_a_slow_machine_is_found_beside_a_slow_stage():
    stages = with_head([5, 5, 5, 5])
    analysis = analysis_of(worker_trace([stages.replace(slow_ranks={1: 1.2}), stages]), layers=20)
    found = [(slow["kind"], slow["pp_rank"], slow["dp_rank"]) for slow in analysis.slow]
    assert found == [("stage", 3, None), ("machine", 1, 0)]
    assert analysis.even_split.layers == [6, 6, 6, 2]


def test_a_replica_that_is_slow_throughout_is_named_once():
    slow = EVEN.replace(slow_ranks=dict.fromkeys(range(4), 1.3))
    sentence = analysis_of(worker_trace([EVEN, slow])).summary[1]
    assert "dp rank 1 is slow at every stage" in sentence and "One machine" not in sentence


def test_the_timelines_are_as_long_as_the_step_times():
    events = worker_trace([EVEN, EVEN.replace(slow_ranks={2: 1.5})], steps=2)
    events[-1]["dur"] += 9000
    analysis = analysis_of(events)
    assert analysis.measured.step_ms == pytest.approx(analysis.measured_step_ms)
    assert analysis.replayed.step_ms == pytest.approx(analysis.replayed_step_ms)
    parts_ms = analysis.to_dict()["breakdown_ms"]
    assert sum(parts_ms.values()) == pytest.approx(analysis.measured_step_ms)


def test_a_few_odd_events_are_mended_or_skipped_and_counted():
    events = worker_trace([EVEN], steps=3)
    clean = analysis_of(events)
    for event in [event for event in events if event["name"] == "forward-send"][:8]:
        event["dur"] = -3
    analysis = analysis_of([*events, {"ph": "X", "name": "x", "ts": None, "dur": 1}, 7])
    assert analysis.notes == [
        "Events with a slightly negative duration, taken as 0: 8.",
        "Malformed events, skipped: 2.",
    ]
    assert analysis.replayed_step_ms == pytest.approx(clean.replayed_step_ms) and not clean.notes
    with pytest.raises(InputError, match="too many"):
        analysis_of([event | {"dur": -3} for event in events])


def test_a_job_without_its_micro_batch_costs_only_its_step():
    events = worker_trace([EVEN], steps=3)
    jobs = [event for event in events if event["name"].endswith("-compute")]
    del jobs[0]["args"]["mb_id"]
    found = analysis_of(events).to_dict()
    assert found["steps"] == 2 and found["notes"][0] == "Malformed events, skipped: 1."
    for job in jobs:
        del job["args"]["step"]
    with pytest.raises(InputError, match="needs an integer 'step'"):
        analysis_of(events)
