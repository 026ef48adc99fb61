"""Models for `--stages`, most of them with something wrong."""

import itertools
import os
import signal
import time
from collections import OrderedDict
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import distribute_module
from torch.utils.data import TensorDataset

from pipeloom.executor import (
    ColumnParallelLinear,
    VocabParallelEmbedding,
    parallelize,
    sum_replicated_gradients,
    vocab_parallel_cross_entropy,
)

WIDTH = 4


def _described(plan, last=nn.Identity):
    """Each stage is a linear layer, and the last has a `last` after it."""

    def build_stage(index):
        is_last = index == len(plan.stages) - 1
        return nn.Sequential(nn.Linear(WIDTH, WIDTH), last() if is_last else nn.Tanh())

    inputs = torch.randn(16, WIDTH)
    dataset = TensorDataset(inputs, inputs.flip(1))
    return {"build_stage": build_stage, "loss_fn": nn.functional.mse_loss, "dataset": dataset}


class _OnCall(nn.Module):
    """Passes its input through `action` in some forwards, counted from 0."""

    def __init__(self, calls, action):
        super().__init__()
        self._calls, self._action, self._count = calls, action, itertools.count()

    def forward(self, x):
        return self._action(x) if next(self._count) in self._calls else x


def _in_step(plan, step, action):
    return _described(plan, lambda: _OnCall([(step - 1) * plan.setup.micro_batches], action))


def sound(plan, mesh):
    return _described(plan)


def with_dropout_and_buffers(plan, mesh):
    def last():
        frozen = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        return nn.Sequential(nn.BatchNorm1d(WIDTH), nn.Dropout(0.3), frozen)

    return _described(plan, last)


def on_sequence_shards(plan, mesh):
    """Two stages, from the public layers alone."""
    keys = {"sequence_parallel": True}

    def build_stage(index):
        layers = {"up_proj": nn.Linear(8, 12), "act": nn.Tanh(), "down_proj": nn.Linear(12, 8)}
        mlp = parallelize(nn.Sequential(OrderedDict(layers)), mesh, **keys)
        if index == 0:
            return nn.Sequential(VocabParallelEmbedding(256, 8, mesh, **keys), mlp)
        stage = nn.Sequential(mlp, nn.LayerNorm(8), ColumnParallelLinear(8, 256, mesh, **keys))
        sum_replicated_gradients(stage, mesh)
        return stage

    return {"build_stage": build_stage, "loss_fn": partial(vocab_parallel_cross_entropy, mesh=mesh)}


def of_dtensors(plan, mesh):
    return _described(plan) | {
        "build_stage": lambda _: distribute_module(nn.Linear(2, 2), mesh["tp"])
    }


def on_tokens(plan, mesh):
    """An embedding, and a head that is tied to it."""

    def loss_fn(logits, targets):
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
        return loss, (targets >= 0).sum()

    return {
        "build_stage": lambda index: nn.Linear(8, 256, False) if index else nn.Embedding(256, 8),
        "loss_fn": loss_fn,
        "tied": [[(0, "weight"), (1, "weight")]],
    }


def with_a_count(plan, mesh):
    """A hook clamps a gradient, so `--verify` passes only if both sides run at the final scale."""

    def loss_fn(output, target):
        output.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
        return (output - target).square().sum(), 3 * len(target)

    return _described(plan) | {"loss_fn": loss_fn, "count": lambda target: 3 * len(target)}


def with_a_weight_in_the_loss(plan, mesh):
    gain = nn.Parameter(torch.ones(WIDTH))
    return _described(plan) | {"loss_fn": lambda y, target: (gain * y - target).square().mean()}


def prints(plan, mesh):
    return _in_step(plan, 1, lambda x: print("noise") or x)


def overflows_in_step_2(plan, mesh):
    return _in_step(plan, 2, lambda x: x * torch.inf)


def never_finite(plan, mesh):
    return _described(plan, lambda: _OnCall(range(10**9), lambda x: x * torch.nan))


def differs_from_one_process(plan, mesh):
    return _described(plan, lambda: _OnCall(range(10**9), lambda x: x * (1.01 if mesh else 1)))


def raises(plan, mesh):
    return _in_step(plan, 2, lambda x: 1 / 0)


def sleeps(plan, mesh):
    return _in_step(plan, 2, lambda x: time.sleep(600))


def slow_for_two_attempts(plan, mesh):
    """Leaves time for a signal, until Slurm has requeued the job twice."""
    is_slow = int(os.environ.get("SLURM_RESTART_COUNT", 0)) < 2
    calls = range(10**9 if is_slow else 0)
    return _described(plan, lambda: _OnCall(calls, lambda x: time.sleep(0.2) or x))


def _signals_itself(number):
    def action(x):
        time.sleep(1)  # So that its supervisor hears where it is.
        os.kill(os.getpid(), number)

    return action


def dies(plan, mesh):
    return _in_step(plan, 2, _signals_itself(signal.SIGKILL))


def stops(plan, mesh):
    return _in_step(plan, 2, _signals_itself(signal.SIGSTOP))


def dies_in_second_save(plan, mesh):
    if mesh is not None and dist.get_rank() == 1:
        save, count = torch.save, itertools.count()
        tensors_per_save = 2 * 4  # A weight and a bias, each with three more for Adam.

        def save_until_killed(*args, **kwargs):
            if next(count) == tensors_per_save + 3:
                os.kill(os.getpid(), signal.SIGKILL)
            save(*args, **kwargs)

        torch.save = save_until_killed
    return _described(plan)


def misspells_a_key(plan, mesh):
    return _described(plan) | {"datset": []}


def returns_a_module(plan, mesh):
    return nn.Identity()
