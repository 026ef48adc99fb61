"""Measured timelines, of real steps and of rehearsals. No test here sets an upper bound on time."""

import time
from itertools import pairwise
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from pipeloom.executor import Pipeline
from pipeloom.executor.comm.groups import Groups
from pipeloom.executor.runtime import measured_timeline
from pipeloom.executor.runtime.recording import Mark
from pipeloom.executor.runtime.rehearsal import Rehearsal
from pipeloom.simulator import simulate
from pipeloom.simulator.engine.timeline_file import timeline_from_dict, timeline_to_dict
from pipeloom.simulator.plan.actions import Message, input_of
from pipeloom.simulator.schedules.jobs import Job
from pipeloom.simulator.spec.mesh import Mesh
from tests.random_plans import random_plan
from tests.ranks import run_on_ranks
from tests.toy_stages import batch, mlp, plan_of, squared_error


def _assert_is_a_run_of(plan, timeline):
    assert timeline.measured
    assert tuple(tuple(span.job for span in spans) for spans in timeline.jobs) == plan.jobs
    assert min(spans[0].start_ms for spans in timeline.jobs) == 0
    for spans in timeline.jobs:
        assert all(a.start_ms <= a.end_ms <= b.start_ms for a, b in pairwise(spans))
    transfers = {span.message: span for span in timeline.transfers}
    assert transfers.keys() == {span.message for span in simulate(plan).timeline.transfers}
    for span in (span for spans in timeline.jobs for span in spans):
        if arrival := transfers.get(input_of(span.job, len(plan.stages))):
            assert arrival.start_ms <= arrival.end_ms <= span.start_ms


def _timed_steps(plan):
    pipeline = Pipeline(plan, mlp, squared_error)
    if pipeline.rank == 1:
        pipeline.stages[1].register_forward_hook(lambda *_: time.sleep(0.005))
    recordings = []
    for _ in range(2):
        pipeline.step(*batch(4))
        with pipeline.span("optimizer"):
            time.sleep(0.003)
        recordings.append(pipeline.recording)
    assert pipeline.activity is None
    return [pipeline.timeline(recording) for recording in recordings]


def test_a_step_records_its_jobs_transfers_closing_spans_and_memory():
    plan = plan_of(pp=2, dp=2, micro_batches=4, schedule="ZBV")
    results = run_on_ranks(4, _timed_steps, plan)
    assert results[0] == results[2] != results[1]
    for timeline in results[0]:
        _assert_is_a_run_of(plan, timeline)
        slowed = [span for span in timeline.jobs[1] if span.job[:2] == (1, "F")]
        assert min(span.end_ms - span.start_ms for span in slowed) >= 5
        for gradients, optimizer in timeline.closing:
            assert (gradients.name, optimizer.name) == ("gradients", "optimizer")
            assert optimizer.end_ms - optimizer.start_ms >= 3
        assert min(timeline.peak_memory_gib) > 0.01
        stored = timeline_from_dict(timeline_to_dict(timeline))
        assert stored.step_ms == pytest.approx(timeline.step_ms, abs=1e-3)


@pytest.mark.parametrize(
    ("waited_ms", "arrival_ms"),
    [(0, 2.5), (0.3, 2.5), (5, 14)],
    ids=["no wait", "the receiver was only busy", "the message was late"],
)
def test_an_arrival_that_nobody_saw_takes_the_usual_time(waited_ms, arrival_ms):
    first, second = Message(0, "F", 0), Message(0, "F", 1)
    jobs = [Job.parse(text) for text in ("0F0", "0F1", "1F0", "1F1")]
    sender = [("running", jobs[0], 100), ("running", jobs[1], 101), ("idle", None, 102)]
    receiver = [
        ("receiving", first, 100),
        ("running", jobs[2], 101.5),
        ("receiving", second, 109),
        ("running", jobs[3], 109 + waited_ms),
        ("idle", None, 120),
    ]
    marks = [[Mark(*mark) for mark in own] for own in (sender, receiver)]
    timeline = measured_timeline.timeline_of(plan_of(pp=2, micro_batches=2), marks, [1, 1])
    assert timeline.transfers == [(first, 0, 1, 1, 1.5), (second, 0, 1, 2, arrival_ms)]


def _offset_ms(ahead_s):
    line = Groups(Mesh.of({"pp": 2}), torch.device("cpu"), 60).pp
    ahead_s *= dist.get_rank()
    with mock.patch.object(
        measured_timeline, "perf_counter", lambda: time.perf_counter() + ahead_s
    ):
        return measured_timeline.clock_offset_ms(line)


def test_clocks_are_aligned_to_the_first_ranks():
    assert run_on_ranks(2, _offset_ms, 0) == [0, 0]
    assert run_on_ranks(2, _offset_ms, 5000) == [0, pytest.approx(-5e6, abs=1000)]


def _profiler_labels(plan):
    pipeline = Pipeline(plan, mlp, squared_error)
    with torch.profiler.profile() as profile:
        pipeline.step(*batch(2))
    return [event.name for event in profile.events() if event.name.startswith("PP:")]


def test_jobs_show_in_the_profiler():
    plan = plan_of(pp=2, micro_batches=2, schedule="ZBH1")
    labels = [[f"PP:{job}" for job in jobs] for jobs in plan.jobs]
    assert run_on_ranks(2, _profiler_labels, plan) == labels


def _rehearsed(plans):
    return [Rehearsal(plan).step() for plan in plans]


def test_a_rehearsal_follows_its_plan_and_is_never_ahead_of_the_simulation():
    costs = {"forward_ms": 2, "p2p_ms": 15, "optimizer_ms": 4}
    plans = [
        plan_of(pp=3, dp=2, micro_batches=4, costs=costs, p2p_overlap=overlap, slow_links={1: 2})
        for overlap in (True, False)
    ] + [random_plan(seed, pp=3) for seed in range(3)]
    plans.append(plan_of(model="tiny-moe", pp=3, cp=2, dp=2, ep=2, zero=3, micro_batches=3))
    for plan, rehearsed in zip(plans, run_on_ranks(3, _rehearsed, plans)[1]):
        _assert_is_a_run_of(plan, rehearsed)
        predicted = simulate(plan).timeline
        for ours, theirs in zip(rehearsed.jobs, predicted.jobs):
            assert all(a.end_ms >= b.end_ms - 1e-6 for a, b in zip(ours, theirs))
        assert rehearsed.step_ms >= predicted.step_ms
        assert not any(rehearsed.memory)
