"""Every kind of layout trains, evaluates and decodes on CUDA's and NCCL's branches."""

from contextlib import ExitStack

import pytest
import torch
from torch import nn

from pipeloom.executor import InferencePipeline
from pipeloom.executor.training.loop import run_on_rank
from pipeloom.executor.training.resolver import resolve_run
from pipeloom.executor.training.trainer import Trainer
from pipeloom.simulator.schedules import AUTO, SCHEDULES
from pipeloom.simulator.spec.run_options import RunOptions
from tests.executor.fake_cuda.large_models import large_run, large_trainer
from tests.executor.training.runs import EXAMPLE, scenario
from tests.fake_cuda import fake_world, gpu, run_on_fake_cuda

pytestmark = pytest.mark.fake_cuda

GPT = {"layers": 2, "hidden": 32, "heads": 4, "vocab": 53}
LLAMA = GPT | {"gated_mlp": True, "kv_heads": 2, "ffn_hidden": 24}
DEEP_LLAMA = LLAMA | {"layers": 4}


def _run(model, flags=None, **keys):
    keys = {"device": "h100", "dtype": "bf16", "global_batch_size": 2 * keys.get("dp", 1)} | keys
    return resolve_run(scenario(model, **keys), RunOptions(no_profile=True, **flags or {}))


def _two_steps(run):
    """The first step finds the shapes. The second may wait only to report its loss and norm."""
    trainer = large_trainer(run)
    trainer.step(1)
    update = trainer.optimizer.step

    def update_then_allow_waits(lr):
        norm = update(lr)
        strictly.close()
        return norm

    trainer.optimizer.step = update_then_allow_waits
    gpu.waits.clear()
    gpu.calls.clear()
    with ExitStack() as strictly:
        strictly.enter_context(gpu.never_waiting())
        trainer.step(2)
    assert gpu.waits == ["reading a value"] * 2
    assert "_fused_adamw_" in gpu.ops
    if any(job.kind == "W" for job in run.plan.jobs[trainer.pipeline.rank]):
        assert "_lazy_clone" in gpu.ops  # What a deferred weight gradient keeps.
    calls = {call.name for call in gpu.calls}
    timeline = trainer.pipeline.timeline()
    assert tuple(tuple(span.job for span in spans) for spans in timeline.jobs) == run.plan.jobs
    return trainer.pipeline.backend, calls


def _nccl_calls(run):
    backends, calls = zip(*run_on_fake_cuda(run.ranks, _two_steps, run))
    assert set(backends) == {"nccl"}
    return set.intersection(*calls)


def describe(plan, mesh):
    """The least that has a weight gradient to defer."""
    return {
        "build_stage": lambda index: nn.Linear(4, 4, bias=False),
        "loss_fn": nn.functional.mse_loss,
        "dataset": [(torch.ones(4), torch.ones(4))],
    }


@pytest.mark.parametrize("schedule", [*SCHEDULES, AUTO])
def test_no_schedule_hangs_or_waits_for_the_device(schedule):
    run = _run(
        None, {"stages": f"{__name__}:describe"}, pp=3, schedule=schedule, global_batch_size=6
    )
    assert {"send", "recv"} <= _nccl_calls(run)


GATHERS = {"all_gather", "reduce_scatter"}
LAYOUTS = {
    "one gpu": (LLAMA | {"qk_norm": True}, {"dtype": "fp32"}, set()),
    "tp": (GPT, {"pp": 2, "tp": 2, "dtype": "fp16", "fp32_residual": True}, {"all_gather"}),
    "tp, unfused": (LLAMA, {"tp": 2, "flash_attention": False, "recompute": "selective"}, set()),
    "dp": (GPT | {"dropout": 0.1}, {"dp": 2, "recompute": "full"}, {"all_reduce"}),
    "zero": (GPT, {"pp": 2, "dp": 2, "zero": 1, "schedule": "ZBH1", "dtype": "fp16"}, GATHERS),
    "zero 2": (GPT, {"pp": 2, "dp": 2, "zero": 2, "grad_dtype": "bf16"}, GATHERS),
    "zero 3": (DEEP_LLAMA, {"pp": 2, "dp": 2, "zero": 3, "schedule": "ZBV"}, GATHERS),
    "sequence": (LLAMA, {"tp": 2, "sequence_parallel": True, "recompute": "full"}, GATHERS),
    "deferred": (DEEP_LLAMA, {"pp": 2, "schedule": "ZBV", "p2p_overlap": False}, {"send"}),
}


@pytest.mark.parametrize(("model", "keys", "calls"), LAYOUTS.values(), ids=LAYOUTS)
def test_the_built_in_model_trains_without_waiting_for_the_device(model, keys, calls):
    assert calls <= _nccl_calls(_run(model, **keys))


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_overlapped_pairs_keep_their_collectives_in_one_order(sequence_parallel):
    # Pairs pay off only where the matmuls and collectives are large.
    model = LLAMA | {"hidden": 4096, "heads": 32, "ffn_hidden": 14336}
    keys = {"tp_overlap": "paddle", "sequence_parallel": sequence_parallel, "seq_len": 4096}
    run = large_run(scenario(model, device="h100", pp=2, tp=2, schedule="Eager1F1B", **keys))
    assert run.plan.pairs
    assert {"send", "recv", "all_gather"} <= _nccl_calls(run)


def test_users_own_stages_train_when_sharded():
    assert "all_reduce" in _nccl_calls(_run(None, {"stages": EXAMPLE}, pp=2, tp=2))


def _whole_run(run):
    outcome = run_on_rank(fake_world(), run)
    return outcome.backend, len(outcome.metrics)


def test_ranks_that_share_a_gpu_go_through_host_memory():
    run = _run(GPT, {"steps": 2}, pp=2)
    [outcome, _] = run_on_fake_cuda(2, _whole_run, run, backend="gloo")
    assert outcome == ("gloo through host memory", 2)


def test_a_run_saves_resumes_and_exports(tmp_path):
    keys, flags = {"pp": 2, "dp": 2}, {"steps": 2, "checkpoint_every": 1}
    flags |= {"out": tmp_path / "run", "export": tmp_path / "model"}
    run = _run(GPT, flags, **keys, zero=3)
    assert run_on_fake_cuda(4, _whole_run, run)[0] == ("nccl", 2)
    assert (tmp_path / "model" / "config.json").exists()
    run = _run(GPT, {"steps": 3, "resume": tmp_path / "run"}, **keys, zero=1)
    assert run_on_fake_cuda(4, _whole_run, run)[0] == ("nccl", 1)


def _evaluate_twice(run):
    pipeline = Trainer(fake_world(), run).pipeline
    tokens = torch.zeros(2, 8, dtype=torch.long)
    pipeline.evaluate(tokens, tokens)
    with gpu.never_waiting():
        return pipeline.evaluate(tokens, tokens).device.index


def test_evaluation_does_not_wait_for_the_device():
    assert run_on_fake_cuda(4, _evaluate_twice, _run(GPT, pp=2, tp=2)) == [0, 1, 2, 3]


def _decode(source):
    pipeline = InferencePipeline(source)
    prompts = [[3, 4, 5], [6], [7, 8]]
    greedy = pipeline.generate(prompts, 2, end_tokens=())
    sampled = pipeline.generate(prompts[:1], 2, end_tokens=(), top_k=5, top_p=0.9)
    return pipeline.device.index, greedy.token_ids, sampled.token_ids, gpu.ops


@pytest.mark.parametrize(("model", "keys"), [(LLAMA, {"tp": 2}), (GPT, {"dp": 2})])
def test_decoding_keeps_nccls_order_and_stores_no_scores(model, keys):
    results = run_on_fake_cuda(4, _decode, scenario(model, device="h100", pp=2, **keys))
    for rank, (index, greedy, sampled, ops) in enumerate(results):
        assert (index, greedy, sampled) == (rank, [[1, 1]] * 3, [[1, 1]])
        assert "_scaled_dot_product_flash_attention" in ops
        assert "bmm" not in ops
