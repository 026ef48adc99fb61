"""A parameter that got no gradient keeps None, as in one process."""

import pytest
import torch
from torch import nn

from pipeloom.executor import Pipeline
from tests.ranks import run_on_ranks
from tests.toy_stages import (
    WIDTH,
    OneProcess,
    assert_same_grads,
    batch,
    mlp,
    own_share,
    plan_of,
    seeded,
    squared_error,
)

LAYOUTS = pytest.mark.parametrize("keys", [{"pp": 3}, {"pp": 2, "dp": 2, "schedule": "ZBV"}])


def _step_both(pipeline, whole):
    data = batch(10)
    for stage in (*pipeline.stages.values(), *whole.stages):
        stage.zero_grad()
    pipeline.step(*own_share(pipeline.plan, *data))
    whole.step(squared_error, *data)


class TwoStreams(nn.Module):
    """The last stage may leave out the side stream, which all the others compute."""

    def __init__(self, is_last):
        super().__init__()
        self.main, self.side = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.is_last, self.joins = is_last, True

    def forward(self, main, side=None):
        main, side = self.main(main), self.side(main if side is None else side)
        if not self.is_last:
            return main, side
        return main + side if self.joins else main


def _side_stream(plan):
    build = seeded(lambda index: TwoStreams(index == len(plan.stages) - 1))
    pipeline, whole = Pipeline(plan, build, squared_error), OneProcess(plan, build)
    for joins in (True, False, True):
        for stage in (*pipeline.stages.values(), *whole.stages):
            stage.joins = joins
        _step_both(pipeline, whole)
        assert (whole.stages[0].side.weight.grad is not None) == joins
        assert_same_grads(pipeline, whole)


@LAYOUTS
def test_an_output_that_later_stages_use_in_some_steps_only(keys):
    plan = plan_of(micro_batches=3, **keys)
    run_on_ranks(plan.setup.gpus, _side_stream, plan)


def _detaching(plan):
    def build(index):
        stage = mlp(index)
        if index == 2:
            stage.register_forward_pre_hook(lambda _, args: args[0].detach() if cuts else None)
        return stage

    tied = [[(0, "1.weight"), (1, "1.weight")], [(0, "3.bias"), (2, "3.bias")]]
    whole = OneProcess(plan, build)
    whole.stages[1][1].weight = whole.stages[0][1].weight
    whole.stages[2][3].bias = whole.stages[0][3].bias
    for steps in ([True, True, False, True], [False, True, True, True]):
        pipeline = Pipeline(plan, build, squared_error, tied=tied)
        for number, cuts in enumerate(steps):
            _step_both(pipeline, whole)
            assert (whole.stages[0][1].weight.grad is None) == cuts
            if number != 1 or steps[0]:
                assert_same_grads(pipeline, whole)
            elif 1 in pipeline.stages:  # The first step with a new gap may leave zeros.
                grad = pipeline.stages[1][3].weight.grad
                assert grad is None or not grad.any()


@LAYOUTS
def test_stages_and_ties_behind_a_detached_input(keys):
    plan = plan_of(micro_batches=3, **keys)
    run_on_ranks(plan.setup.gpus, _detaching, plan)


def _replaced_tie(plan):
    pipeline = Pipeline(plan, mlp, squared_error, tied=[[(0, "1.weight"), (1, "1.weight")]])
    whole = OneProcess(plan, mlp)
    whole.stages[1][1].weight = whole.stages[0][1].weight
    layer = pipeline.stages[pipeline.rank][1]
    layer.weight = nn.Parameter(torch.clone(layer.weight))
    _step_both(pipeline, whole)
    assert_same_grads(pipeline, whole)


def test_a_tie_follows_a_parameter_that_was_replaced():
    run_on_ranks(2, _replaced_tie, plan_of(pp=2, micro_batches=3))
