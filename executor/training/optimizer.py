"""AdamW over a rank's shards, with fp32 master weights, global clipping and ZeRO.

Nothing here waits for the device: the fused kernel itself clips, and skips a non-finite gradient.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from pipeloom.executor.checkpoints.shards import ParameterShard
from pipeloom.executor.checkpoints.train_state import TrainingSettings
from pipeloom.executor.runtime.pipeline import Pipeline

_EPS = 1e-8
_WIDENED_AT_ONCE = 4  # The fused kernel takes no 16-bit gradient, so those are copied.
_CLIP_EPS = 1e-6  # As in `torch.nn.utils.clip_grad_norm_`.


class AdamState(NamedTuple):
    """Each tensor but `updates` has the shard's rows."""

    shard: ParameterShard
    master: Tensor  # A view of the parameter, unless that has 16 bits.
    exp_avg: Tensor
    exp_avg_sq: Tensor
    updates: Tensor

    @property
    def has_own_master(self) -> bool:
        return self.master.dtype != self.shard.tensor.dtype


class Optimizer:
    def __init__(
        self,
        pipeline: Pipeline,
        shards: Sequence[ParameterShard],
        settings: TrainingSettings,
        unrounded: Mapping[Tensor, Tensor],
        saves_frozen: bool = True,
    ) -> None:
        """`unrounded` has the fp32 values that 16-bit parameters were made from, or their own rows.

        Without `saves_frozen`, a checkpoint leaves out the parameters that do not train.
        """
        self._pipeline, self._settings = pipeline, settings
        self._shards, self.saves_frozen = shards, saves_frozen
        self.states = [
            _new_state(shard, unrounded.get(shard.tensor, shard.tensor))
            for shard in shards
            if shard.tensor.requires_grad
        ]

    @torch.no_grad()
    def step(self, lr: float) -> Tensor:
        """Update the weights, drop the gradients, and return their norm before clipping."""
        return self._pipeline.finish_step(partial(self._apply, lr))

    def drop_gradients(self) -> None:
        for state in self.states:
            state.shard.tensor.grad = None

    def round_masters(self) -> None:
        for state in self.states:
            if state.has_own_master:
                state.shard.rows_of(state.shard.tensor).copy_(state.master)

    def weights(self) -> list[tuple[ParameterShard, Tensor]]:
        """Return each shard with its rows at their full precision."""
        self._pipeline.wait_for_parameters()
        masters = {state.shard: state.master for state in self.states}
        return [(shard, masters.get(shard, shard.rows_of(shard.tensor))) for shard in self._shards]

    def _apply(self, lr: float, norm: Tensor) -> None:
        # Biases and gains do not decay.
        matrices = [state for state in self.states if state.master.ndim > 1]
        vectors = [state for state in self.states if state.master.ndim == 1]
        narrow = self._pipeline.plan.setup.grad_dtype != "fp32"
        at_once = _WIDENED_AT_ONCE if narrow else max(1, len(self.states))
        for states, decay in ((matrices, self._settings.weight_decay), (vectors, 0.0)):
            for first in range(0, len(states), at_once):
                self._update(states[first : first + at_once], lr, decay, norm)
        self.drop_gradients()
        self.round_masters()

    def _update(self, states: Sequence[AdamState], lr: float, decay: float, norm: Tensor) -> None:
        clip_norm = self._settings.clip_norm
        grads = [
            (state, state.shard.rows_of(grad.to_dense() if grad.is_sparse else grad))
            for state in states
            if (grad := state.shard.tensor.grad) is not None  # The step may not have used it.
        ]
        states = [state for state, _ in grads]
        adamw(
            [state.master for state in states],
            [grad.to(state.master.dtype).contiguous() for state, grad in grads],
            [state.exp_avg for state in states],
            [state.exp_avg_sq for state in states],
            [],
            [state.updates for state in states],
            fused=True,
            grad_scale=((norm + _CLIP_EPS) / clip_norm).clamp(min=1) if clip_norm else None,
            found_inf=(~norm.isfinite()).float(),
            amsgrad=False,
            beta1=self._settings.betas[0],
            beta2=self._settings.betas[1],
            lr=lr,
            weight_decay=decay,
            eps=_EPS,
            maximize=False,
        )


def _new_state(shard: ParameterShard, values: Tensor) -> AdamState:
    # The fused kernel pairs elements by their place in memory.
    if not shard.tensor.is_contiguous():
        shard.tensor.data = shard.tensor.data.contiguous()
    master = shard.rows_of(shard.tensor)
    if master.element_size() < 4:
        is_cut = values is not shard.tensor and values.shape == master.shape
        rows = values.detach() if is_cut else shard.rows_of(values)
        master = rows.to(torch.float32, copy=True).contiguous()
    updates = torch.zeros((), dtype=torch.float32, device=master.device)
    return AdamState(shard, master, torch.zeros_like(master), torch.zeros_like(master), updates)
