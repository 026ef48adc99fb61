"""The built-in model in a real pipeline: each job's order of work, pairs above all, and gradients.

What is recorded: every forward op, recomputed or not, each linear layer's weight gradient, and the
start of and the wait for every collective.
"""

import random
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from unittest import mock

import pytest
import torch

from pipeloom.executor import Pipeline
from pipeloom.executor.autograd import weight_grads
from pipeloom.executor.comm.mesh import build_mesh
from pipeloom.executor.models import build_stage, make_loss, tied_groups
from pipeloom.executor.models.steps import Step
from pipeloom.executor.parallel.tensor import linear
from pipeloom.executor.runtime.passes.job_runner import JobRunner
from pipeloom.simulator import Scenario, make_plan
from pipeloom.simulator.costs.ops import stage_ops
from pipeloom.simulator.schedules import SCHEDULES
from pipeloom.simulator.schedules.jobs import Cuts
from tests.executor.models.families import (
    GPT,
    LOADED,
    assert_same_grads,
    batch,
    one_process,
    plan_for,
    whole_grads,
)
from tests.executor.models.graphs import counted_graphs
from tests.executor.parallel.tensor.recording import recorded_collectives
from tests.ranks import run_on_ranks

COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter")


def events_by_op(ops):
    """Return each op's events, and then the wait that is left. A wait comes before first use."""
    by_op, waits = [], []
    for op in ops:
        events = []
        if not op.under_collective:
            events, waits = waits, []
        if op.name.endswith(("proj_weight_grad", "head_weight_grad")):
            for inner in op.inner:
                if op.under_collective:  # Its input is prefetched under the input gradient.
                    by_op[-2].append(inner.kind)
                else:
                    events.append(inner.kind)
                events.append(f"wait {inner.kind}")
            events.append(op.name)
        elif not op.name.endswith("_grad"):
            events.append(op.name)
        if op.collective:
            waits.append(f"wait {op.name}")
        by_op.append(events)
    return [*by_op, waits]


def expected_events(plan):
    """Return each job's events, from the cost model's op lists and the plan's cuts."""
    expected = {}
    for job in chain(*plan.jobs):
        setup = plan.setup
        if setup.tp_overlap == "best" and job not in plan.pairs:
            setup = replace(setup, tp_overlap="weight_grad")
        expected[job] = events_by_op(stage_ops(setup, plan.stages[job.stage], job.kind))
    for backward, forward, cuts in plan.pairs.values():
        chunks = zip((0, *cuts.forward), cuts.forward)
        for cut, (start, stop) in zip(cuts.backward, chunks):
            expected[backward][cut - 1] += chain(*expected[forward][start:stop])
        del expected[forward][: max(cuts.forward, default=0)]
    return {job: [*chain(*by_op)] for job, by_op in expected.items()}


def named(name, function, events):
    def recorded(*args):
        events.append(name)
        return function(*args)

    return recorded


def record_steps(stage, events):
    if stage.setup.compile:  # A recorded step could not be compiled.
        return stage
    stage.segments = [
        segment._replace(
            steps=[
                Step(name, run if name in COLLECTIVES else named(name, run, events))
                for name, run in segment.steps
            ]
        )
        for segment in stage.segments
    ]
    return stage


def recorded_step(plan, inputs, targets, device):
    mesh, events, by_job = build_mesh(plan.setup, device), [], {}
    group = mesh.get_group("tp")
    pipeline = Pipeline(
        plan,
        lambda index: record_steps(build_stage(plan, index, group=group, device=device), events),
        named("loss", make_loss(plan.setup, group), events),
        mesh=mesh,
        tied=tied_groups(plan),
    )
    layers = {
        parameter: name.split(".")[-2].replace("embedding", "lm_head")
        for stage in pipeline.stages.values()
        for name, parameter in stage.named_parameters()
    }
    run, add = JobRunner.run, weight_grads.add_linear_grads

    def run_job(passes, job, *args):
        events.clear()
        result = run(passes, job, *args)
        by_job[job] = events.copy()
        return result

    def add_grads(weight, *args):
        events.append(f"{layers[weight]}_weight_grad")
        add(weight, *args)

    with ExitStack() as patches:
        patches.enter_context(recorded_collectives(events))
        patches.enter_context(mock.patch.object(JobRunner, "run", run_job))
        for module in (weight_grads, linear):
            patches.enter_context(mock.patch.object(module, "add_linear_grads", add_grads))
        for _ in range(2):  # A first step has yet to learn its shapes.
            for stage in pipeline.stages.values():
                stage.zero_grad()
            loss = pipeline.step(inputs, targets)
    grads = [whole_grads([stage], group, sum_partial=False) for stage in pipeline.stages.values()]
    return by_job, loss, {name: grad for of_stage in grads for name, grad in of_stage.items()}


def plan_with(model, **keys):
    """Plan a large model, for which pairs pay off, and run a small one with the same op lists."""
    model = model | {"layers": 4, "dropout": 0.1}
    keys = {"pp": 2, "tp": 2, "micro_batches": 4, "layer_split": "even"} | keys
    wide = model | {"hidden": 2048, "head_dim": 128, "ffn_hidden": 8192, "context": 1024}
    large = make_plan(Scenario(model=wide, gpus_per_node=1, inter_node_gbit_s=200, **keys))
    small = plan_for(model, **keys | {"tp_overlap": "none"}).setup
    return replace(large, setup=replace(small, tp_overlap=keys["tp_overlap"]))


def check(plan, device="cpu", backend="gloo"):
    results = run_on_ranks(4, recorded_step, plan, *batch(8), device, backend=backend)
    compare(plan, results, expected_events(plan), device)


def compare(plan, results, expected, device="cpu"):
    inputs, targets = batch(8)
    for peer in range(2):
        recorded = results[peer][0] | results[2 + peer][0]
        for job, events in expected.items():
            assert recorded[job] == events, job
    expected_loss, expected_grads = one_process(plan, inputs, targets, device)
    for peer in range(2):  # Replicated parameters have their whole gradient on each.
        torch.testing.assert_close(results[peer][1].cpu(), expected_loss.cpu())
        grads = results[peer][2] | results[2 + peer][2]
        assert_same_grads({name: grad.to(device) for name, grad in grads.items()}, expected_grads)


def interleaved(plan):
    """Return the pairs whose forward really runs inside the backward."""
    return [pair for pair in plan.pairs.values() if max(pair.cuts.forward, default=0) > 0]


@pytest.mark.parametrize("tp_overlap", ["paddle", "best"])
@pytest.mark.parametrize("schedule", ["1F1B", "Eager1F1B"])
def test_pairs_run_the_plans_cuts(schedule, tp_overlap):
    plan = plan_with(GPT, schedule=schedule, tp_overlap=tp_overlap, flash_attention=False)
    assert interleaved(plan)
    check(plan)


@pytest.mark.parametrize(
    ("schedule", "recompute", "tp_overlap"),
    [
        ("Eager1F1B", "full", "best"),
        ("ZBH1", "selective", "paddle"),
        ("Interleaved1F1B", "full", "paddle"),
    ],
)
def test_pairs_under_sequence_parallelism_and_recomputation(schedule, recompute, tp_overlap):
    keys = {"schedule": schedule, "recompute": recompute, "tp_overlap": tp_overlap}
    plan = plan_with(LOADED, sequence_parallel=True, **keys)
    pairs = interleaved(plan)
    assert ("I" if schedule == "ZBH1" else "B") in {pair.backward.kind for pair in pairs}
    two_stages = any(pair.backward.stage != pair.forward.stage for pair in pairs)
    assert two_stages == (schedule == "Interleaved1F1B")
    check(plan)


@pytest.mark.parametrize("seed", range(2))
def test_any_valid_cuts_run(seed):
    keys = {"sequence_parallel": bool(seed), "recompute": "full", "tp_overlap": "paddle"}
    plan, rng = plan_with(GPT, schedule="Interleaved1F1B", **keys), random.Random(seed)

    def recut(pair):
        backward, forward = (
            stage_ops(plan.setup, plan.stages[job.stage], job.kind) for job in pair[:2]
        )
        pauses = [index for index, op in enumerate(backward, 1) if op.collective]
        chosen = sorted(rng.sample(pauses, rng.randint(1, len(pauses))))
        places = [0, len(forward)] * 4 + [*range(len(forward))]
        cuts = Cuts(tuple(chosen), tuple(sorted(rng.choices(places, k=len(chosen)))))
        return pair._replace(cuts=cuts)

    check(replace(plan, pairs={job: recut(pair) for job, pair in plan.pairs.items()}))


@pytest.mark.parametrize("tp_overlap", ["none", "weight_grad"])
@pytest.mark.parametrize(
    ("schedule", "sequence_parallel"), [("1F1B", False), ("1F1B", True), ("ZBH1", True)]
)
def test_unpaired_jobs_follow_their_op_lists(schedule, sequence_parallel, tp_overlap):
    keys = {"schedule": schedule, "sequence_parallel": sequence_parallel, "tp_overlap": tp_overlap}
    check(plan_with(GPT, **keys))


def compiled_steps(plans):
    with counted_graphs() as counter:
        return [recorded_step(plan, *batch(8), "cpu") for plan in plans], counter.frame_count


def test_compiled_jobs_keep_their_collectives_and_weight_gradients_under_every_schedule():
    keys = {"compile": True, "sequence_parallel": True}
    plans = [plan_with(LOADED, schedule=name, tp_overlap="none", **keys) for name in SCHEDULES]
    plans.append(plan_with(LOADED, schedule="ZBH1", recompute="full", tp_overlap="paddle", **keys))
    assert interleaved(plans[-1])
    by_rank, graphs = zip(*run_on_ranks(4, compiled_steps, plans, timeout_s=300))
    assert all(0 < count < 20 for count in graphs)
    for plan, results in zip(plans, zip(*by_rank)):
        expected = {
            job: [event for event in events if event.endswith((*COLLECTIVES, "_grad", "loss"))]
            for job, events in expected_events(plan).items()
        }
        compare(plan, results, expected)


@pytest.mark.gpu
def test_pairs_on_cuda():
    plan = plan_with(GPT, schedule="Eager1F1B", tp_overlap="best", sequence_parallel=True)
    check(plan, "cuda", "nccl")
