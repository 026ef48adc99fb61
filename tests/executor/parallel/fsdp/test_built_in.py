"""The built-in model under `zero: 3` with the other axes and settings, against one process."""

from unittest import mock

import torch

from pipeloom.executor.base import compilation
from pipeloom.executor.parallel.tensor.sharding import sharding_of, whole_of
from tests.executor.models.families import GPT, LOADED, assert_same_grads, batch, one_process
from tests.executor.models.families import plan_for as small_plan
from tests.executor.models.layouts import pipeline_of
from tests.executor.models.test_order import interleaved, plan_with
from tests.ranks import run_on_ranks


def _check(plan, frozen=()):
    setup, pipeline = plan.setup, pipeline_of(plan)
    tokens, targets = batch(setup.global_batch_size, setup.seq_len)
    expected_loss, expected = one_process(plan, tokens, targets)
    share = setup.global_batch_size // setup.dp
    first = pipeline.mesh.get_local_rank("dp") * share
    named = {}
    for stage in pipeline.stages.values():
        stage.first_sequence = first
        named |= dict(stage.named_parameters())
    for name, parameter in named.items():
        parameter.requires_grad_(not name.startswith(frozen))
    with mock.patch.object(compilation, "BACKEND", "aot_eager"):
        loss = pipeline.step(tokens[first : first + share], targets[first : first + share])
    torch.testing.assert_close(loss, expected_loss.float())
    group = pipeline.mesh.get_group("tp")
    grads = {
        name: whole_of(own.grad.full_tensor(), sharding_of(own), group)
        for name, own in named.items()
        if own.grad is not None
    }
    assert_same_grads(grads, {n: expected[n] for n, own in named.items() if own.requires_grad})


def test_a_pair_holds_the_blocks_of_both_its_jobs():
    keys = {"schedule": "ZBH1", "recompute": "full", "sequence_parallel": True}
    plan = plan_with(LOADED, dp=2, zero=3, tp_overlap="paddle", **keys)
    assert interleaved(plan)
    run_on_ranks(8, _check, plan)


def test_weights_are_sharded_over_context_peers_too():
    plan = small_plan(GPT, pp=1, dp=2, cp=2, zero=3, seq_len=8, schedule="ZBH1", micro_batches=2)
    run_on_ranks(4, _check, plan)


def test_compiled_steps_with_frozen_first_blocks():
    plan = small_plan(GPT, pp=1, dp=2, zero=3, compile=True, micro_batches=2)
    run_on_ranks(2, _check, plan, ("embedding", "positions", "layers.0."))
