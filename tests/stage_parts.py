"""Layers that do what users' own modules do, and that a pipeline could get wrong.

Each maps `[rows, ..., WIDTH]` to the same shape.
"""

import copy
import random
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.autograd.graph import get_gradient_edge
from torch.nn.utils import parametrizations
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from pipeloom.executor import ColumnParallelLinear, RowParallelLinear

WIDTH = 5


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(WIDTH, 7), nn.Tanh(), nn.Linear(7, WIDTH))

    def forward(self, x):
        return self.net(x)


def make_parallel(part):
    """Swap in the tensor-parallel layers, on one peer."""
    part.net[0] = ColumnParallelLinear(WIDTH, 7, None)
    part.net[2] = RowParallelLinear(7, WIDTH, None)


class _Backward(torch.autograd.Function):
    """The identity, with `function(grad)` as its backward."""

    @staticmethod
    def forward(ctx, x, function):
        ctx.function = function
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return ctx.function(grad), None


class AsksForInputGradient(Plain):
    def forward(self, x):
        probe = x.detach().requires_grad_()
        image = self.net(probe)
        return _Backward.apply(
            self.net(x), lambda grad: grad + torch.autograd.grad(image, probe, grad)[0]
        )


class BackwardToSomeInputs(Plain):
    def forward(self, x):
        probe = x.detach().cos()

        def backward(grad):
            with torch.enable_grad():
                self.net(probe).backward(grad, inputs=[self.net[0].weight])
            return grad

        return _Backward.apply(self.net(x), backward)


class _Redo(torch.autograd.Function):
    @staticmethod
    def forward(ctx, net, x, *parameters):
        ctx.net, ctx.x = net, x.detach().clone()
        return net(x).clone()

    @staticmethod
    def backward(ctx, grad):
        x = ctx.x.requires_grad_()
        with torch.enable_grad():
            output = ctx.net(x)
        return None, *torch.autograd.grad(output, [x, *ctx.net.parameters()], grad)


class AsksForWeightGradients(Plain):
    def forward(self, x):
        return _Redo.apply(self.net, x, *self.net.parameters())


class SecondDerivative(Plain):
    def forward(self, x):
        probe = x if x.requires_grad else x.detach().requires_grad_()
        energy = self.net(probe).square().sum()
        slope, tilt = torch.autograd.grad(energy, [probe, self.net[2].weight], create_graph=True)
        return x + slope.tanh() + tilt.mean().tanh()


class Checkpointed(Plain):
    def forward(self, x):
        hidden = checkpoint(self.net, x, use_reentrant=False)
        return checkpoint(self.net, hidden, use_reentrant=True).clone()


class Hooked(Plain):
    """Its hooks are set by `arm`, which may come after the pipeline is made."""

    def arm(self):
        self.net[0].weight.register_hook(lambda grad: grad.roll(1, 0))
        self.net[2].bias.register_hook(lambda grad: 3 * grad)


class MasksAccumulated(Plain):
    def arm(self):
        def mask(weight):
            weight.grad[::2] = 0

        self.net[0].weight.register_post_accumulate_grad_hook(mask)


class HooksAccumulators(Plain):
    def arm(self):
        def mask(*_):
            self.net[2].weight.grad[1::2] = 0

        first, second = (get_gradient_edge(self.net[i].weight).node for i in (0, 2))
        first.register_prehook(lambda grads: (2 * grads[0],))
        second.register_hook(mask)
        self.nodes = first, second


class ModuleBackwardHook(Plain):
    def arm(self):
        def mask(*_):
            self.net[2].weight.grad[:, 0] = 0

        self.net.register_full_backward_hook(mask)

    def forward(self, x):
        return self.net(x if x.requires_grad else x.detach().requires_grad_()).clone()


class ScalesGradientInPlace(Plain):
    """The skip's backward runs last, on the very gradient that the last layer keeps."""

    def forward(self, x):
        skip = _Backward.apply(self.net(x), lambda grad: grad.data.mul_(0.5))
        return skip + self.net(x.sin())


class ReusesActivation(Plain):
    """Once the last layer's backward is done, that layer's input is overwritten."""

    def forward(self, x):
        def overwrite(grad):
            data.zero_()
            return grad

        hidden = _Backward.apply(self.net[0](x), overwrite)
        data = hidden.data
        return self.net[2](hidden)


class SwapsWeightData(Plain):
    def forward(self, x):
        weight = self.net[2].weight
        real, weight.data = weight.data, weight.data.sign() / 3
        try:
            return self.net(x)
        finally:
            weight.data = real


class FrozenForOneCall(Plain):
    def forward(self, x):
        self.net[2].bias.requires_grad_(False)
        try:
            return self.net(x)
        finally:
            self.net[2].bias.requires_grad_(True)


class StopsGradient(Plain):
    def __init__(self):
        super().__init__()
        self.other = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.net(x) + _Backward.apply(self.other(x), lambda _: None)


class Vmapped(Plain):
    def forward(self, x):
        return torch.vmap(self.net)(x)


class Jacobian(Plain):
    """torch's checkpoint refuses this one."""

    def forward(self, x):
        return x + torch.func.grad(lambda own: self.net(own).square().sum())(x)


class ForwardMode(Plain):
    def forward(self, x):
        with forward_ad.dual_level():
            dual = self.net(forward_ad.make_dual(x.clone(), torch.ones_like(x)))
            return sum(forward_ad.unpack_dual(dual))


class FunctionalCall(Plain):
    def forward(self, x):
        doubled = {name: 2 * value for name, value in self.net.named_parameters()}
        return torch.func.functional_call(self.net, doubled, x) + self.net(x)


class _DoublesWeights(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is nn.functional.linear:
            args = args[0], 2 * args[1], *args[2:]
        return function(*args, **kwargs or {})


class UnderMode(Plain):
    def forward(self, x):
        with _DoublesWeights():
            return self.net(x)


class Scripted(Plain):
    def __init__(self):
        super().__init__()
        self.net = torch.jit.script(self.net)


class CopiesItself(Plain):
    def forward(self, x):
        return self.net(x) + copy.deepcopy(self.net)(x)


class Parametrized(Plain):
    def __init__(self):
        super().__init__()
        parametrizations.weight_norm(self.net[0])
        parametrizations.spectral_norm(self.net[2])


class SharesWithSparseEmbedding(Plain):
    def forward(self, x):
        rows = nn.functional.embedding(torch.tensor(2), self.net[0].weight, sparse=True)
        return self.net(x) + rows


class PartlyFrozenOrUnused(Plain):
    def __init__(self):
        super().__init__()
        self.unused = nn.Linear(2, 3)
        self.net[0].weight.requires_grad_(False)
        self.net[2].bias.requires_grad_(False)


DEFERRAL_PARTS = [
    *(AsksForInputGradient, BackwardToSomeInputs, AsksForWeightGradients, SecondDerivative),
    *(Checkpointed, Hooked, MasksAccumulated, HooksAccumulators, ModuleBackwardHook),
    *(ScalesGradientInPlace, ReusesActivation, SwapsWeightData, FrozenForOneCall, StopsGradient),
    *(Vmapped, Jacobian, ForwardMode, FunctionalCall, UnderMode, Scripted, CopiesItself),
    *(Parametrized, SharesWithSparseEmbedding, PartlyFrozenOrUnused),
]


class InPlace(Plain):
    def forward(self, x):
        return self.net(x.mul_(1.5).relu_())


class BatchNormed(Plain):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH, momentum=None)

    def forward(self, x):
        return self.net(self.norm(x.reshape(-1, WIDTH)).view_as(x))


class Counts(Plain):
    """Its output depends on a buffer changed in place, one that is replaced, and attributes."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("average", torch.zeros(WIDTH))
        self.number, self.history, self.schedule = 0, [], SimpleNamespace(rate=1.0)

    def forward(self, x):
        self.calls.data += 1
        self.average = (self.average + x.detach().reshape(-1, WIDTH).mean(0)) / 2
        self.number += 1
        self.schedule.rate *= 0.9
        self.history.append(len(x))
        shift = self.calls.sin() + self.average + self.number / 7 - len(self.history) / 5
        return self.net(x * self.schedule.rate + shift)


class MovesFrozenParameter(Plain):
    def __init__(self):
        super().__init__()
        self.centre = nn.Parameter(torch.zeros(WIDTH), requires_grad=False)

    def forward(self, x):
        self.centre.data.lerp_(x.detach().reshape(-1, WIDTH).mean(0), 0.3)
        return self.net(x - self.centre)


class Draws(Plain):
    def __init__(self):
        super().__init__()
        self.generator, self.own = torch.Generator().manual_seed(1), np.random.default_rng(2)

    def forward(self, x):
        noise = torch.rand(WIDTH, generator=self.generator) + self.own.random()
        return self.net(nn.functional.dropout(x, 0.3) + noise + random.random() - np.random.rand())


STATEFUL_PARTS = [InPlace, BatchNormed, Counts, MovesFrozenParameter, Draws]


class _Inject(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, auxiliary):
        return hidden.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad, grad.new_tensor(0.1)


class AuxiliaryLoss(Plain):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, 3)

    def forward(self, x):
        return _Inject.apply(self.net(x), self.router(x).square().mean())


class ClipsGradient(Plain):
    def forward(self, x):
        return _Backward.apply(self.net(x), lambda grad: grad.clamp(-0.003, 0.003))


# These are right only if each backward starts at its final scale.
SCALE_PARTS = [AuxiliaryLoss, ClipsGradient]
