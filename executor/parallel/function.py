"""`torch.autograd.Function`, with the annotation that torch leaves out."""

from typing import TYPE_CHECKING, Any

import torch


class Function(torch.autograd.Function):
    if TYPE_CHECKING:

        @classmethod
        def apply(cls, *args: object) -> Any: ...
