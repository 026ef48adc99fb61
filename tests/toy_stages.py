"""Tiny stages, and the one-process gradients that a pipeline of them must match."""

import torch
import torch.distributed as dist
from torch import nn

from pipeloom.executor import Pipeline
from pipeloom.simulator import Scenario, make_plan

WIDTH = 6


def plan_of(**keys):
    return make_plan(Scenario(**keys))


def seeded(build):
    """Make a stage's weights depend on its index alone."""

    def build_stage(index):
        with torch.random.fork_rng([]):
            torch.manual_seed(index)
            return build(index)

    return build_stage


@seeded
def mlp(index):
    return nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 9), nn.Tanh(), nn.Linear(9, WIDTH))


def batch(*shape, seed=0):
    return tuple(torch.randn(2, *shape, WIDTH, generator=torch.Generator().manual_seed(seed)))


def squared_error(output, target):
    return (output - target).square().mean()


def summed_squared_error(output, target):
    return (output - target).square().sum(), target.numel()


def replica_of(plan):
    return dist.get_rank() // plan.setup.tp % plan.setup.dp


def own_share(plan, *tensors):
    return tuple(tensor.tensor_split(plan.setup.dp)[replica_of(plan)] for tensor in tensors)


class OneProcess:
    def __init__(self, plan, build_stage):
        self.stages = [build_stage(index) for index in range(len(plan.stages))]

    def __call__(self, state):
        for stage in self.stages:
            state = stage(*state) if isinstance(state, tuple) else stage(state)
        return state

    def step(self, loss_fn, inputs, targets):
        """Take lists of micro-batches under a loss that gives (sum, count), or else one batch."""
        if isinstance(inputs, list):
            sums, counts = zip(*(loss_fn(self(x), y) for x, y in zip(inputs, targets)))
            loss = sum(sums) / sum(counts)
        else:
            loss = loss_fn(self(inputs), targets)
        loss.backward()
        return loss.detach()

    def grad_norm(self):
        grads = [parameter.grad for parameter in nn.ModuleList(self.stages).parameters()]
        return nn.utils.get_total_norm([grad for grad in grads if grad is not None])


def assert_same_grads(pipeline, whole, **tolerances):
    for index, stage in pipeline.stages.items():
        ours, theirs = (
            {name: parameter.grad for name, parameter in module.named_parameters()}
            for module in (stage, whole.stages[index])
        )
        assert ours.keys() == theirs.keys()
        torch.testing.assert_close(ours, theirs, check_device=False, **tolerances)


def assert_matches(plan, build_stage=mlp, data=None, loss_fn=squared_error, steps=2, **options):
    """The first step runs in strict mode, and the second with early receives."""
    inputs, targets = data or batch(2 * plan.setup.global_batch_size, 3)
    pipeline, whole = Pipeline(plan, build_stage, loss_fn, **options), OneProcess(plan, build_stage)
    for _ in range(steps):
        loss = pipeline.step(*own_share(plan, inputs, targets))
        torch.testing.assert_close(loss.cpu(), whole.step(loss_fn, inputs, targets))
        assert_same_grads(pipeline, whole)
    return pipeline


def check_matches(*args, **options):
    assert_matches(*args, **options)
