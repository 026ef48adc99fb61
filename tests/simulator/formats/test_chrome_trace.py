import json
from collections import defaultdict
from dataclasses import replace
from itertools import pairwise

import pytest

from pipeloom.simulator import Scenario, simulate
from pipeloom.simulator.formats.chrome_trace import chrome_trace
from tests.random_plans import random_plan


def events_of(timeline, phase):
    events = json.loads(json.dumps(chrome_trace(timeline), allow_nan=False))["traceEvents"]
    return [event for event in events if event["ph"] in phase]


@pytest.fixture(scope="module")
def timeline():
    return simulate(
        Scenario(pp=4, costs={"p2p_ms": 0.5, "activation_gib": 1}, micro_batches=8)
    ).timeline


def test_slices_are_the_jobs_in_microseconds(timeline):
    slices = {event["name"]: event for event in events_of(timeline, "X")}
    assert (slices["1F0"]["pid"], slices["1F0"]["ts"], slices["1F0"]["dur"]) == (1, 1500, 1000)
    assert slices["0B7"]["ts"] + slices["0B7"]["dur"] == 41_000


def test_each_flow_leads_from_the_job_that_sends_to_the_job_that_receives(timeline):
    slices = [event for event in events_of(timeline, "X") if event["tid"] == 0]
    joined = defaultdict(dict)
    for flow in events_of(timeline, "sf"):
        (joined[flow["id"]][flow["ph"]],) = (
            each["name"]
            for each in slices
            if each["pid"] == flow["pid"] and each["ts"] < flow["ts"] < each["ts"] + each["dur"]
        )
    forwards = {(f"{s}F{m}", f"{s + 1}F{m}") for s in range(3) for m in range(8)}
    backwards = {(f"{s + 1}B{m}", f"{s}B{m}") for s in range(3) for m in range(8)}
    assert {(ends["s"], ends["f"]) for ends in joined.values()} == forwards | backwards


def test_counters_follow_each_ranks_memory(timeline):
    counters = events_of(timeline, "C")
    peaks = [max(c["args"]["GiB"] for c in counters if c["pid"] == rank) for rank in range(4)]
    assert peaks == [4, 3, 2, 1]


def test_a_measured_timeline_needs_neither_transfers_nor_memory(timeline):
    bare = replace(timeline, transfers=[], memory=[[]] * 4, closing=[[]] * 4, measured=True)
    assert len(events_of(bare, "s")) == 48
    assert chrome_trace(bare)["otherData"]["measured"]


@pytest.mark.parametrize("seed", range(25))
def test_slices_on_one_track_never_overlap(seed):
    tracks = defaultdict(list)
    for event in events_of(simulate(random_plan(seed)).timeline, "X"):
        tracks[event["pid"], event["tid"]].append((event["ts"], event["ts"] + event["dur"]))
    for spans in tracks.values():
        assert all(one[1] <= following[0] + 1e-6 for one, following in pairwise(sorted(spans)))
