"""The global gradient norm, with each element of the model in it once."""

from collections.abc import Iterable
from functools import cache, partial

import torch
from torch import Tensor

from pipeloom.executor.autograd.local import local
from pipeloom.executor.comm.groups import Groups
from pipeloom.executor.parallel.axes import ParameterAxes, axes_of
from pipeloom.executor.parallel.tensor import p_norm
from pipeloom.executor.runtime.gradients.stage_parameters import StageParameters


def global_grad_norm(
    parameters: Iterable[Tensor], of_stages: StageParameters, groups: Groups
) -> Tensor:
    """Every rank of the world calls this together."""
    repeats = {copy for tie in of_stages.ties for copy in tie.repeats}
    is_first_copy = cache(partial(ParameterAxes.is_first_copy, groups=groups))
    norms = [torch.zeros(0, device=groups.device)]
    for parameter in parameters:
        if parameter.grad is None or parameter in repeats:
            continue
        zero = of_stages.zero and parameter in of_stages
        if is_first_copy(axes_of(parameter), zero=zero):
            grad = torch.atleast_1d(local(parameter.grad).to_dense())
            rows = grad[of_stages.owned_rows(parameter)] if zero else grad
            # Row by row, since one fp32 sum over a whole embedding loses digits on a CPU.
            wide = torch.float32 if rows.element_size() < 4 else None
            by_row = torch.linalg.vector_norm(rows, dim=-1, dtype=wide)
            norms.append(by_row.flatten().to(groups.device))
    return p_norm(torch.cat(norms).double(), 2, None).float()
