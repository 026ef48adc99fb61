"""A batch may be changed in place by the passes, or have a graph behind it."""

import pytest
import torch
from torch import nn

from pipeloom.executor import Pipeline
from pipeloom.simulator import InputError
from tests.ranks import run_on_ranks
from tests.toy_stages import OneProcess, assert_same_grads, batch, mlp, plan_of, squared_error


def _clamping_loss(output, target):
    return nn.functional.mse_loss(output, target.clamp_(-1, 1))


def _in_place(plan, changing_stage):
    def build(index):
        if index < changing_stage:
            return nn.Identity()
        return nn.Sequential(nn.LeakyReLU(0.3, inplace=True), mlp(index))

    pipeline, whole = Pipeline(plan, build, _clamping_loss), OneProcess(plan, build)
    data = batch(7)
    for _ in range(2):
        pipeline.step(*data)
        loss = whole.step(_clamping_loss, *map(torch.clone, data))
        assert_same_grads(pipeline, whole)
        with torch.inference_mode():
            torch.testing.assert_close(pipeline.evaluate(*data), loss)
    torch.testing.assert_close(data, batch(7), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("keys", "stage"), [({"pp": 2, "schedule": "FThenB"}, 0), ({"pp": 1, "schedule": "ZBV"}, 1)]
)
def test_a_stage_and_a_loss_work_in_place_and_the_batch_stays_as_it_was(keys, stage):
    run_on_ranks(keys["pp"], _in_place, plan_of(micro_batches=3, **keys), stage)


def _autoencoder(plan):
    """The first stage's own layer makes the inputs, and they are the targets too."""
    pipeline, whole = Pipeline(plan, mlp, squared_error), OneProcess(plan, mlp)
    first = pipeline.stages.get(0, whole.stages[0])
    for _ in range(2):
        ours, theirs = (stage(batch(7)[0]) for stage in (first, whole.stages[0]))
        if plan.stages[-1].rank != 0:
            with pytest.raises(InputError, match="both lead back to one trained tensor"):
                pipeline.step(ours, ours)
        else:
            pipeline.step(ours, ours)
            whole.step(squared_error, theirs, theirs)
        assert_same_grads(pipeline, whole)


@pytest.mark.parametrize("schedule", ["1F1B", "ZBV"])
def test_one_graph_behind_inputs_and_targets_needs_both_ends_on_one_rank(schedule):
    run_on_ranks(2, _autoencoder, plan_of(pp=2, micro_batches=3, schedule=schedule))


def _teacher(plan):
    pipeline, whole = Pipeline(plan, mlp, squared_error), OneProcess(plan, mlp)
    ours, theirs, (inputs, _) = mlp(7), mlp(7), batch(7)
    for _ in range(2):
        pipeline.step(inputs, ours(inputs))
        whole.step(squared_error, inputs, theirs(inputs))
    if pipeline.rank == 1:
        torch.testing.assert_close(*([p.grad for p in net.parameters()] for net in (ours, theirs)))


def test_targets_with_a_graph_behind_them():
    run_on_ranks(2, _teacher, plan_of(pp=2, micro_batches=3))
