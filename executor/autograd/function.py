"""`torch.autograd.Function` with the annotation that torch leaves out, and a backward's guard."""

from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor


class Function(torch.autograd.Function):
    if TYPE_CHECKING:

        @classmethod
        def apply(cls, *args: object) -> Any: ...


def once_differentiable(backward: Callable[[Any, Tensor], Any]) -> Callable[..., Any]:
    """Make a second derivative an error. torch's own lets it be 0 if `grad` is a constant."""
    guarded = torch.autograd.function.once_differentiable(backward)

    @wraps(backward)
    def guarded_always(ctx: Any, grad: Tensor) -> Any:
        if not torch.is_grad_enabled():  # Enabled means `create_graph`.
            return backward(ctx, grad)
        return guarded(ctx, grad.detach().requires_grad_())

    return guarded_always
