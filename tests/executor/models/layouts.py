"""The built-in model in a real pipeline of any layout, against one process."""

from dataclasses import replace

import torch

from pipeloom.executor import Pipeline
from pipeloom.executor.base.packed import PackedTokens
from pipeloom.executor.comm.mesh import build_mesh
from pipeloom.executor.models import build_stage, make_loss, tied_groups
from tests.executor.models.families import (
    assert_same_grads,
    batch,
    one_process,
    packed_positions,
    whole_grads,
)


def pipeline_of(plan, device="cpu"):
    mesh = build_mesh(plan.setup, device)
    return Pipeline(
        plan,
        lambda index: build_stage(plan, index, group=mesh, device=device),
        make_loss(plan.setup, mesh),
        count=lambda targets: (targets != -100).sum(),
        mesh=mesh,
        tied=tied_groups(plan),
    )


def check_against_one_process(cases, device="cpu", tolerance=1e-4):
    """Runs on every rank. A case is a plan, and whether its sequences are packed."""
    for number, (plan, packed) in enumerate(cases):
        setup, pipeline = plan.setup, pipeline_of(plan, device)
        tokens, targets = batch(setup.global_batch_size, setup.seq_len)
        positions = packed_positions(*tokens.shape)
        keys = {"positions": positions, "packed": True} if packed else {}
        unfused = replace(plan, setup=replace(setup, flash_attention=False))  # It takes no tiles.
        expected_loss, expected = one_process(unfused, tokens, targets, device, **keys)
        share = setup.global_batch_size // setup.dp
        first = pipeline.mesh.get_local_rank("dp") * share
        rows = slice(first, first + share)
        for stage in pipeline.stages.values():
            stage.first_sequence = first
        inputs = PackedTokens(tokens[rows], positions[rows]) if packed else tokens[rows]
        loss = pipeline.step(inputs, targets[rows])
        torch.testing.assert_close(loss, expected_loss.float(), rtol=tolerance, atol=0)
        for stage in pipeline.stages.values():
            grads = whole_grads([stage], pipeline.mesh.get_group("tp"), sum_partial=False)
            own = {name: expected[name] for name in grads}
            assert_same_grads(grads, own, tolerance, case=number)
        if not setup.model.dropout:
            evaluated = pipeline.evaluate(inputs, targets[rows])
            torch.testing.assert_close(evaluated, loss, rtol=tolerance, atol=0)
