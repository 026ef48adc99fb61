"""`ep_overlap`: the order in which a pair starts and awaits its collectives, and its gradients."""

from contextlib import ExitStack
from dataclasses import replace
from unittest import mock

from pipeloom.executor.models.steps import Step
from pipeloom.executor.parallel.expert.peers import ExpertPeers
from pipeloom.executor.parallel.tensor.peers import InFlight
from pipeloom.executor.runtime.passes.job_runner import JobRunner
from pipeloom.simulator import Scenario, make_plan
from tests.executor.models.experts.references import SPARSE, check_step, check_steps
from tests.executor.models.families import plan_for
from tests.executor.models.test_order import expected_events, interleaved, named
from tests.executor.parallel.tensor.recording import RecordedWork, recorded_collectives
from tests.ranks import run_on_ranks

STARTS = {
    "start_all_to_all": "all_to_all",
    "start_gather": "all_gather",
    "start_scatter": "reduce_scatter",
}
COLLECTIVES = (*STARTS.values(), "all_reduce")
MODEL = SPARSE | {"layers": 4, "shared_experts": 1}
WIDE = {"hidden": 4096, "heads": 32, "head_dim": 128, "expert_ffn_hidden": 8192, "context": 4096}


def plan_with(**keys):
    """Plan a large model, for which pairs pay off, and run a small one with the same op lists."""
    keys = {"pp": 2, "ep": 2, "micro_batches": 4, "layer_split": "even"} | keys
    slow = {"gpus_per_node": 1, "inter_node_gbit_s": 200, "framework": "pipeloom"}
    large = make_plan(Scenario(model=MODEL | WIDE, ep_overlap=True, **slow, **keys))
    return replace(large, setup=replace(plan_for(MODEL, **keys).setup, ep_overlap=True))


def recorded_step(plan):
    """Return each job's forward ops, and the start of and the wait for each of its collectives."""
    events, by_job, run = [], {}, JobRunner.run

    def record_steps(stage):
        def recorded(name, step):
            return Step(name, step if name in COLLECTIVES else named(name, step, events))

        stage.segments = [
            segment._replace(steps=[recorded(*step) for step in segment.steps])
            for segment in stage.segments
        ]
        return stage

    def run_job(passes, job, *args):
        events.clear()
        result = run(passes, job, *args)
        by_job[job] = events.copy()
        return result

    def recorded_start(method, name):
        start = getattr(ExpertPeers, method)

        def replacement(*args):
            result, work = start(*args)
            return InFlight(result, RecordedWork(work, name, events))

        return mock.patch.object(ExpertPeers, method, replacement)

    with ExitStack() as patches:
        patches.enter_context(recorded_collectives(events))
        patches.enter_context(mock.patch.object(JobRunner, "run", run_job))
        for method, name in STARTS.items():
            patches.enter_context(recorded_start(method, name))
        check_step(plan, record_steps)
    return by_job


def recorded_steps(plans):
    return [recorded_step(plan) for plan in plans]


def under_all_to_alls(events):
    """Return the ops that ran between an all-to-all's start and its wait."""
    hidden, in_flight = set(), 0
    for event in events:
        in_flight += (event == "all_to_all") - (event == "wait all_to_all")
        hidden |= {event} if in_flight else set()
    return hidden


def test_pairs_start_and_await_their_all_to_alls_at_the_plans_cuts():
    plans = [
        plan_with(dp=2, schedule="DualPipeV"),
        plan_with(dp=2, schedule="Interleaved1F1B", recompute="full"),
        plan_with(tp=2, expert_tp=1, schedule="Eager1F1B", sequence_parallel=True),
        plan_with(pp=1, dp=2, tp=2, schedule="1F1B"),
    ]
    for plan, by_rank in zip(plans, zip(*run_on_ranks(4, recorded_steps, plans))):
        expected, pairs = expected_events(plan), interleaved(plan)
        assert pairs, plan
        for by_job in by_rank:
            for job, events in by_job.items():
                listed = [own for own in expected[job] if not own.endswith(("_grad", "loss"))]
                assert events == listed, (plan, job)
        recorded = {job: events for by_job in by_rank for job, events in by_job.items()}
        hidden = set().union(*(under_all_to_alls(recorded[pair.backward]) for pair in pairs))
        assert hidden & {"attention", "qkv_proj", "expert_up_proj", "expert_down_proj"}, plan


def test_pairs_give_the_right_gradients_beside_fsdp_and_context_parallelism():
    plans = [
        plan_with(dp=2, schedule="DualPipeV", zero=3),
        plan_with(cp=2, schedule="Eager1F1B", recompute=["experts"]),
    ]
    assert all(map(interleaved, plans))
    run_on_ranks(4, check_steps, plans)
