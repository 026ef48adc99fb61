"""A replay sees what the first pass saw. `test_random_stages` has the modules' own state."""

from types import SimpleNamespace

import numpy as np
import torch
from torch import nn

from pipeloom.executor.runtime.passes.recomputation import Recomputer


class Cache:
    def __init__(self):
        self.entries = []


def _gradient(recomputes):
    torch.manual_seed(0)
    layer, cache, calls = nn.Linear(3, 3), Cache(), []

    def stage(given):
        calls.append(None)
        given.array += 1
        given.first.mul_(2)  # `second` is the same tensor.
        cache_length = len(given.cache.entries)
        given.cache.entries.append(None)
        return layer(given.second + torch.tensor(given.array).float() + cache_length).square()

    x = torch.randn(5, 3)
    inputs = SimpleNamespace(first=x, second=x, array=np.zeros(3), cache=cache)
    output = Recomputer(layer, x.device).run(stage, inputs) if recomputes else stage(inputs)
    output.sum().backward()
    assert len(calls) == 1 + recomputes
    return layer.weight.grad, x, inputs.array, len(cache.entries)


def test_a_replay_changes_no_input_a_second_time():
    torch.testing.assert_close(_gradient(True), _gradient(False))
