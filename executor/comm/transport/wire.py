"""The wire format of a tensor: its dtype, scatter-gather over tp, and staging in host memory."""

from math import prod

import torch
from torch import Tensor

from pipeloom.executor.base.trees import TensorSpec, Tree, leaves
from pipeloom.executor.comm.collectives import all_gather_single, as_sendable, in_plain_memory
from pipeloom.executor.comm.groups import Groups
from pipeloom.simulator.base.errors import InputError

_HALVES = (torch.float16, torch.bfloat16)
# Far above the rounding differences between tp peers.
_REPLICA_TOLERANCE = 0.02


class Wire:
    """A tensor arrives with the shape, type and `requires_grad` that it left with.

    With `fp32`, 16-bit tensors travel as fp32. With `scatter_gather`, each tensor-parallel peer
    carries its part of a floating-point tensor, and the parts are gathered on arrival.
    """

    def __init__(self, groups: Groups, fp32: bool = False, scatter_gather: bool = False) -> None:
        self._fp32 = fp32
        self._tp = groups.tp.group
        self._parts = groups.tp.size if scatter_gather else 1
        self._device = groups.device
        self._via_host = groups.device.type == "cuda" and groups.backend.name == "gloo"
        self._changes_nothing = not (fp32 or self._parts > 1 or self._via_host)

    def pack(self, tensor: Tensor) -> Tensor:
        packed = in_plain_memory(tensor)
        if self._changes_nothing and packed.device == self._device:
            return packed
        if self._is_scattered(packed.numel(), packed.dtype):
            # With a copy, the full tensor can be freed while its part is in flight.
            packed = self._own_part(packed).clone()
        return packed.to("cpu" if self._via_host else self._device, self._type(packed.dtype))

    def buffer(self, spec: TensorSpec) -> Tensor:
        """Return a receive buffer for what `pack` makes of such a tensor."""
        if self._changes_nothing:
            return torch.empty(spec.shape, dtype=spec.dtype, device=self._device)
        shape, dtype = spec.shape, self._type(spec.dtype)
        if self._is_scattered(prod(shape), dtype):
            shape = (prod(shape) // self._parts,)
        if self._via_host:
            return torch.empty(shape, dtype=dtype, pin_memory=True)
        return torch.empty(shape, dtype=dtype, device=self._device)

    def unpack(self, buffer: Tensor, spec: TensorSpec) -> Tensor:
        tensor = buffer
        if not self._changes_nothing:
            tensor = buffer.to(self._device, spec.dtype, non_blocking=True)
            if self._is_scattered(prod(spec.shape), spec.dtype):
                tensor = self._gathered(tensor, spec.shape)
        return tensor.requires_grad_() if spec.requires_grad else tensor

    def check_replicated(self, tree: Tree) -> None:
        """Refuse tensors that scattering would change. This waits for the device."""
        for tensor in leaves(Tensor, tree):
            self._check_replicated(tensor)

    def _check_replicated(self, tensor: Tensor) -> None:
        if not self._is_scattered(tensor.numel(), tensor.dtype):
            return
        whole = tensor.detach().float().contiguous()
        arriving = self._gathered(self._own_part(whole), whole.shape)
        if (arriving - whole).norm() > _REPLICA_TOLERANCE * whole.norm():
            raise InputError(
                f"scatter_gather needs the same tensor on every tp peer, but a "
                f"{TensorSpec.of(tensor)} differs between them. Set scatter_gather: false, or "
                "sequence_parallel: true if the stages pass sequence shards.",
                "scatter_gather",
            )

    def _type(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32 if self._fp32 and dtype in _HALVES else dtype

    def _is_scattered(self, numel: int, dtype: torch.dtype) -> bool:
        parts = self._parts
        return parts > 1 and dtype.is_floating_point and numel > 0 and numel % parts == 0

    def _own_part(self, tensor: Tensor) -> Tensor:
        return tensor.view(self._parts, -1)[self._tp.rank()]

    def _gathered(self, part: Tensor, shape: tuple[int, ...]) -> Tensor:
        whole = part.new_empty(shape)
        all_gather_single(as_sendable(whole.view(-1)), as_sendable(part), self._tp)
        return whole
