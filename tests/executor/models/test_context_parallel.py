"""`cp`, by ring and by all-to-all, alone and with the other axes."""

import itertools
from unittest import mock

import pytest
import torch
from torch import nn

from pipeloom.executor import Pipeline
from pipeloom.executor.comm.mesh import build_mesh
from pipeloom.executor.models import build_stage
from pipeloom.executor.models.tiled.merging import TileRunner
from pipeloom.executor.parallel.context.peers import ContextPeers
from pipeloom.executor.parallel.tensor.peers import InFlight
from pipeloom.executor.profiling.measurements import measure
from pipeloom.executor.profiling.miniature import miniature_of
from pipeloom.executor.profiling.tables import op_times
from pipeloom.simulator import InputError, simulate
from pipeloom.simulator.costs.ops import stage_ops
from pipeloom.simulator.schedules import SCHEDULES
from tests.executor.models.families import (
    DIRECT_QUERIES,
    GPT,
    LATENT,
    LLAMA,
    LOADED,
    batch,
    plan_for,
)
from tests.executor.models.graphs import counted_graphs
from tests.executor.models.layouts import check_against_one_process, pipeline_of
from tests.executor.models.test_order import interleaved, plan_with
from tests.executor.parallel.tensor.recording import RecordedWork
from tests.executor.training.runs import EXAMPLE, execute, resume, scenario, world_of_pool
from tests.ranks import run_on_ranks

EXCHANGES = ("ring", "all_to_all")
GROUPED = LOADED | {"heads": 8, "kv_heads": 4}
DROPPING = GPT | {"dropout": 0.1}


def plan_of(model, **keys):
    return plan_for(model | {"context": 24}, seq_len=24, micro_batches=2, **keys)


def check(plans, packings=(False, True)):
    cases = [*itertools.product(plans, packings)]
    run_on_ranks(plans[0].setup.gpus, check_against_one_process, cases)


@pytest.mark.parametrize("exchange", EXCHANGES)
def test_gradients_equal_one_process_for_every_kind_of_attention(exchange):
    # With pieces of 3 tokens, these windows take 1, 2 and 3 steps of the ring.
    windows = [GROUPED | {"sliding_window": window} for window in (3, 7, 11, None)]
    models = [*windows, LATENT, DROPPING, DROPPING | {"sliding_window": 5}]
    check([plan_of(model | {"layers": 1}, cp=4, cp_exchange=exchange) for model in models])


def test_a_ring_of_three():
    check([plan_of(LLAMA | {"sliding_window": window}, cp=3) for window in (4, None)])


@pytest.mark.parametrize("exchange", EXCHANGES)
def test_with_tp_and_recomputation(exchange):
    cases = [
        (GROUPED, {"sequence_parallel": True, "recompute": "full"}),
        (DIRECT_QUERIES, {"sequence_parallel": True, "recompute": ["attention", "norms"]}),
        (LATENT, {"recompute": "selective"}),
        (DROPPING, {"sequence_parallel": True, "flash_attention": exchange == "ring"}),
    ]
    check([plan_of(model, cp=2, tp=2, cp_exchange=exchange, **keys) for model, keys in cases])


def test_under_every_schedule_and_with_dp():
    model = LLAMA | {"layers": 4, "tied_embeddings": True}
    plans = [
        plan_for(model, cp=2, pp=2, schedule=name, cp_exchange=exchange, micro_batches=4)
        for name, exchange in zip(SCHEDULES, itertools.cycle(EXCHANGES))
    ]
    check([*plans, plan_of(DROPPING, cp=2, dp=2)], packings=[True])


def test_in_overlapped_pairs():
    keys = {"cp": 2, "pp": 1, "schedule": "Eager1F1B", "tp_overlap": "paddle", "recompute": "full"}
    plans = [plan_with(GPT, cp_exchange=exchange, **keys) for exchange in EXCHANGES]
    assert all(map(interleaved, plans))
    check(plans, packings=[True])


def compiled(cases):
    with counted_graphs() as counter:
        check_against_one_process(cases)
    return counter.frame_count


def test_compiled_with_latent_attention_packing_and_recomputed_norms():
    model, keys = LATENT | {"layers": 1, "dropout": 0.1}, {"compile": True, "recompute": ["norms"]}
    cases = [(plan_of(model, cp=2, cp_exchange=each, **keys), True) for each in EXCHANGES]
    assert all(run_on_ranks(2, compiled, cases))


def logits_of(plan, tokens):
    stage = build_stage(plan, 0, group=build_mesh(plan.setup))
    with torch.no_grad():
        return stage.eval()(tokens)


@pytest.mark.parametrize("family", ["mistral", "latent-v2"])
def test_each_peers_logits_are_those_of_transformers_for_two_mirrored_pieces(saved, family):
    (reference, folder), (tokens, _) = saved(family), batch(2, 12)
    first, second = run_on_ranks(2, logits_of, plan_for(folder, cp=2, seq_len=12), tokens)
    logits = torch.cat((first[:, :3], second, first[:, 3:]), 1)
    torch.testing.assert_close(logits, reference(tokens).logits, rtol=1e-4, atol=1e-4)


def check_step_names():
    for model, exchange in itertools.product((GROUPED, LATENT, GPT), EXCHANGES):
        plan = plan_of(model, cp=4, cp_exchange=exchange)
        stage = build_stage(plan, 0, group=build_mesh(plan.setup), initialize=False)
        names = [*(step.name for step in stage.steps), "loss"]
        assert names == [op.name for op in stage_ops(plan.setup, stage.stage, "F")]


def test_steps_are_the_cost_models_ops():
    run_on_ranks(4, check_step_names)


def ring_events():
    events, start = [], ContextPeers.start_all_to_all

    def recorded_start(*args):
        result, work = start(*args)
        return InFlight(result, RecordedWork(work, "send", events))

    def recorded(name):
        run = getattr(TileRunner, name)
        return mock.patch.object(TileRunner, name, lambda *args: events.append(name) or run(*args))

    pipeline = pipeline_of(plan_for(LLAMA | {"layers": 1}, cp=3, seq_len=12, micro_batches=1))
    sends = mock.patch.object(ContextPeers, "start_all_to_all", recorded_start)
    with sends, recorded("forward"), recorded("backward"):
        pipeline.step(*batch(2, 12))
    return events


def test_every_transfer_of_a_ring_runs_under_attention():
    for events in run_on_ranks(3, ring_events):
        starts, waits = (
            [at for at, event in enumerate(events) if event == name]
            for name in ("send", "wait send")
        )
        assert len(starts) == len(waits) == 2 + 2 * 2  # As the cost model counts them.
        for start, wait in zip(starts, waits):
            assert {"forward", "backward"} & {*events[start:wait]}, events


def profiled_ops(plan):
    miniature = miniature_of(plan.setup, 1)
    return op_times(plan.setup, miniature, measure(world_of_pool(), plan.setup, miniature, 0))


@pytest.mark.parametrize("exchange", EXCHANGES)
def test_a_profile_times_every_op_at_one_peers_shapes(exchange):
    plan = plan_of(LATENT | {"layers": 1}, cp=4, cp_exchange=exchange)
    [times] = run_on_ranks(1, profiled_ops, plan)
    ops = (op for kind in "FB" for op in stage_ops(plan.setup, plan.stages[0], kind))
    assert {each.op for each in times if each.us > 0} == {op for op in ops if not op.collective}


def step_end(plan):
    pipeline = pipeline_of(plan)
    pipeline.step(*batch())
    return [name for name, *_ in pipeline.timeline().closing[0]]


def test_the_timeline_shows_the_sum_of_the_gradients_over_cp():
    plan = plan_for(GPT, cp=2, micro_batches=1)
    simulated = [name for name, *_ in simulate(plan).timeline.closing[0]]
    assert run_on_ranks(2, step_end, plan)[0][0] == simulated[0] != "grad_norm"


def refusals():
    plan = plan_for(GPT, cp=2)
    with pytest.raises(InputError, match="cp: 2 needs the built-in model"):
        Pipeline(plan, lambda _: nn.Linear(8, 8), nn.functional.mse_loss)
    with pytest.raises(InputError, match="a mesh with an axis 'cp'"):
        build_stage(plan, 0)
    with pytest.raises(InputError, match="4 to divide the sequence length, 6"):
        pipeline_of(plan).step(*batch(2, 6))


def test_what_cp_cannot_split_is_refused():
    run_on_ranks(2, refusals)
    with pytest.raises(InputError, match="cp: 2 needs the built-in model"):
        execute(scenario(GPT, cp=2), stages=EXAMPLE)


def test_a_run_verifies_and_resumes_on_another_layout(tmp_path):
    flags = {"no_profile": True, "lr": 1e-2}
    expected = execute(scenario(LATENT), steps=4, **flags)["losses"]
    layout = scenario(LATENT, cp=2, dp=2, zero=1)
    first = execute(layout, steps=1, out=tmp_path, verify=True, **flags)
    assert first["max_grad_error"] < 1e-4
    losses, parts = first["losses"], ["attention", "mlp", "norms"]
    for step, other in enumerate(
        [
            {"dp": 1, "tp": 2, "cp_exchange": "all_to_all", "zero": 3, "recompute": parts},
            {"tp": 1, "pp": 2, "cp_exchange": "ring", "zero": 2, "schedule": "ZBH1"},
            {"pp": 1, "cp": 1, "dp": 2, "zero": 3},
        ],
        start=2,
    ):
        later = resume(tmp_path, other, steps=step, verify=True, no_profile=True)
        assert later["max_grad_error"] < 1e-4
        losses += later["losses"][-1:]
    assert losses == pytest.approx(expected, rel=1e-4)
