"""The router: a token's scores for the experts, and its choice among them. All of it is in fp32."""

from typing import Any

import torch
from torch import Tensor, nn

from pipeloom.executor.autograd.function import Function, once_differentiable
from pipeloom.executor.autograd.weight_grads import WeightGrads
from pipeloom.simulator.spec.models.experts import ExpertMlp, RouterSpec

_TINY = 1e-20  # Sigmoid scores may all be 0.


class Router(nn.Module):
    """Also the shared expert's gate, which is a router with one output."""

    choice_bias: Tensor | None

    def __init__(self, hidden: int, outputs: int, biases_choice: bool = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, hidden))
        self.weight_grads = WeightGrads()
        bias = torch.empty(outputs, dtype=torch.float32) if biases_choice else None
        self.register_buffer("choice_bias", bias)

    def forward(self, hidden: Tensor) -> Tensor:
        """16-bit logits would often tie, and rounding would then choose the experts."""
        logits: Tensor = _Logits.apply(hidden, self.weight, self)
        return logits


def scores_of(logits: Tensor, spec: RouterSpec) -> Tensor:
    return logits.softmax(-1) if spec.scores == "softmax" else logits.sigmoid()


def probabilities(scores: Tensor, spec: RouterSpec) -> Tensor:
    return scores if spec.scores == "softmax" else _normalized(scores)


def choose(scores: Tensor, bias: Tensor | None, spec: ExpertMlp) -> Tensor:
    """Return each token's experts."""
    router = spec.router
    scores = scores.detach() if bias is None else scores.detach() + bias
    if router.groups_per_token < router.groups:
        grouped = scores.unflatten(-1, (router.groups, -1))
        # DeepSeek-V2 ranks a group by its best expert, and V3 by its best two.
        best = min(1 if router.scores == "softmax" else 2, grouped.size(-1))
        ranks = grouped.topk(best).values.sum(-1)
        kept = ranks.topk(router.groups_per_token, sorted=False).indices
        left_out = torch.ones_like(ranks, dtype=torch.bool).scatter_(-1, kept, False)
        scores = grouped.masked_fill(left_out.unsqueeze(-1), -torch.inf).flatten(-2)
    return scores.topk(spec.experts_per_token).indices


def gates_of(scores: Tensor, choices: Tensor, spec: RouterSpec) -> Tensor:
    """Return the weights of the chosen experts' outputs."""
    gates = scores.gather(-1, choices)
    gates = _normalized(gates) if spec.normalized else gates
    return gates if spec.scale == 1 else gates * spec.scale


def _normalized(scores: Tensor) -> Tensor:
    return scores / (scores.sum(-1, keepdim=True) + _TINY)


class _Logits(Function):
    """Saves its input as it came, and not the fp32 copy."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, router: Router) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        ctx.router, ctx.weight = router, weight
        dtype = torch.promote_types(weight.dtype, torch.float32)
        return (hidden.to(dtype) @ weight.to(dtype).t()).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        hidden, weight = ctx.saved_tensors
        grad_hidden = grad @ weight.to(grad.dtype) if ctx.needs_input_grad[0] else None
        grad_weight, _ = ctx.router.weight_grads.linear(ctx.weight, None, hidden, grad)
        return grad_hidden, grad_weight, None
