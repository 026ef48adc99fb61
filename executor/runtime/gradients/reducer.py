"""Sums the stages' gradients along each parameter's axes, starting under the last backward."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn

from pipeloom.executor.autograd.weight_grads import Deferred, WeightGrads
from pipeloom.executor.comm.groups import Groups
from pipeloom.executor.parallel.axes import axes_of
from pipeloom.executor.parallel.data.buckets import sum_in_buckets
from pipeloom.executor.parallel.data.reduction import Reduction
from pipeloom.executor.runtime.gradients.stage_parameters import StageParameters
from pipeloom.simulator.plan.collectives import EXPERT_REPLICAS


class GradientReducer:
    def __init__(
        self,
        groups: Groups,
        stages: Mapping[int, nn.Module],
        parameters: StageParameters,
        weight_grads: WeightGrads,
        overlaps: bool,
    ) -> None:
        self._tp = groups.tp
        self._stages, self._parameters = stages, parameters
        self._weight_grads = weight_grads
        self._overlaps = overlaps
        self._reduction: Reduction | None = None
        self._of_experts: Reduction | None = None  # Where they have replicas of their own.
        self._partial: list[Tensor] = []  # Those whose gradient is summed over `tp` too.

    @property
    def has_work(self) -> bool:
        return self._reduction is not None or bool(self._partial)

    @property
    def has_expert_work(self) -> bool:
        return self._of_experts is not None

    @contextmanager
    def step(self) -> Iterator[None]:
        buckets = self._parameters.gradient_buckets()
        of_experts = [b for b in buckets if axes_of(b.parameters[0]).summed == EXPERT_REPLICAS]
        if dense := [bucket for bucket in buckets if bucket not in of_experts]:
            self._reduction = Reduction(dense)
        if of_experts:
            self._of_experts = Reduction(of_experts)
        if self._tp.size > 1:
            self._partial = [p for p in self._parameters.replicas if "tp" in axes_of(p).summed]
        try:
            yield
        finally:
            self._reduction = self._of_experts = None

    @contextmanager
    def final_job(self, stage: int, deferred: Sequence[Deferred] | None) -> Iterator[None]:
        """Start buckets as a stage's last job fills them. `deferred` is its work, if it is a W."""
        reductions = [own for own in (self._reduction, self._of_experts) if own is not None]
        # A module's backward hook may use `.grad` after it is final, so a bucket must not take it.
        if not reductions or not self._overlaps or _has_backward_hook(self._stages[stage]):
            yield
            return

        def mark_final(parameter: Tensor) -> None:
            for reduction in reductions:
                reduction.mark_final(parameter)

        parameters = [p for p in self._parameters.by_completion[stage] if p.requires_grad]
        with ExitStack() as watching:
            if deferred is None:
                for parameter in parameters:
                    watching.enter_context(parameter.register_post_accumulate_grad_hook(mark_final))
            else:
                for done in set(parameters).difference(*(work.parameters for work in deferred)):
                    mark_final(done)
            self._weight_grads.on_added = mark_final
            watching.callback(setattr, self._weight_grads, "on_added", None)
            yield
        for parameter in parameters:
            mark_final(parameter)

    def finish(self, sums: dict[Tensor, Tensor]) -> None:
        """Complete `sums`, which so far has the gradients of parameters without other replicas."""
        if self._reduction is not None:
            sums.update(self._reduction.finish())
        sums.update(sum_in_buckets({p: sums[p] for p in self._partial if p in sums}, self._tp))

    def finish_experts(self, sums: dict[Tensor, Tensor]) -> None:
        if self._of_experts is not None:
            sums.update(self._of_experts.finish())


def _has_backward_hook(stage: nn.Module) -> bool:
    hooks = nn.modules.module._global_backward_hooks
    return bool(hooks) or any(module._backward_hooks for module in stage.modules())
