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


def analysis_of(events):
    return analyze_uploads({"trace.json.gz": gzip.compress(json.dumps(events).encode())})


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
    assert analysis_of(events[:-40]).to_dict()["steps"] == 2
    with pytest.raises(InputError, match="no step of the trace is whole"):
        analysis_of(worker_trace([EVEN])[:-40])


@settings(max_examples=250)
@given(mutated(worker_trace([EVEN.replace(pp=2, micro_batches=1)])) | st.just({}))
def test_a_damaged_trace_is_refused_or_gives_finite_json(events):
    try:
        assert json.dumps(analysis_of(events).to_dict(), allow_nan=False)
    except InputError as refusal:
        assert str(refusal)
