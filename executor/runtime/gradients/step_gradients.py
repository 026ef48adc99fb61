"""A step's gradients, from its first backward to the sums that it adds to `.grad`.

Earlier gradients are set aside meanwhile, so that no sum or factor of this step touches them.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain

import torch
from torch import Tensor, nn

from pipeloom.executor.autograd.local import as_grad, local, take_grad, unshare_grad
from pipeloom.executor.autograd.weight_grads import Deferred, WeightGrads
from pipeloom.executor.comm.groups import Groups
from pipeloom.executor.parallel.data.buckets import sum_in_buckets
from pipeloom.executor.parallel.data.reduction import Reduction, owned_rows
from pipeloom.executor.parallel.tensor import has_partial_grad, p_norm, sharding_of
from pipeloom.executor.parallel.tied import Tie
from pipeloom.executor.runtime.gradients.outside import OutsideLeaves
from pipeloom.executor.runtime.gradients.parameters import StageParameters, copy_first_replica
from pipeloom.executor.runtime.recording import Recording
from pipeloom.simulator.plan.plan import Plan


class Gradients:
    def __init__(
        self,
        plan: Plan,
        groups: Groups,
        stages: Mapping[int, nn.Module],
        loss_fn: object,
        ties: Sequence[Tie],
        weight_grads: WeightGrads,
        sharded: bool,
    ) -> None:
        """`loss_fn` is None on a rank without the last stage."""
        self.sharded = sharded and groups.dp.size > 1
        shards = groups.dp.size if self.sharded else 1
        self.parameters = StageParameters(plan, groups.pp.position, stages, shards)
        self.outside = OutsideLeaves(groups, loss_fn, self.parameters)
        self._groups = groups
        self._stages = stages
        self._ties = ties
        self._weight_grads = weight_grads
        self._overlaps = plan.setup.dp_overlap and groups.dp.size > 1
        self._reduction: Reduction | None = None
        self._without_grad: dict[int, list[nn.Parameter]] = {}
        self._sums: dict[Tensor, Tensor] = {}
        self.adopt({index: [*stage.parameters()] for index, stage in stages.items()})
        buffers = (stage.buffers() for stage in stages.values())
        copy_first_replica(chain(self.outside.parameters(), *buffers), groups.dp)
        for tie in ties:
            tie.equalise()

    def adopt(self, found: Mapping[int, list[nn.Parameter]]) -> None:
        """Take these as the stages' parameters. New ones start from the first replica."""
        new = dict.fromkeys(p for p in chain(*found.values()) if p not in self.parameters)
        present = set(chain(*found.values()))
        self._ties = [tie.following(self._stages, present) for tie in self._ties]
        self.parameters.refresh(found)
        copy_first_replica(new, self._groups.dp)

    def owned_rows(self, parameter: Tensor) -> slice:
        is_outside = parameter not in self.parameters and any(
            parameter is weight for weight in self.outside.parameters()
        )
        return owned_rows(parameter, self._groups.dp, self.sharded and not is_outside)

    def norm(self, parameters: Iterable[Tensor]) -> Tensor:
        """Return the 2-norm of all ranks' gradients, with each element of the model in it once."""
        repeats = {copy for tie in self._ties for copy in tie.repeats}
        norms = [torch.zeros(0, device=self._groups.device)]
        for parameter in parameters:
            if parameter.grad is None or parameter in repeats:
                continue
            sharded = self.sharded and parameter in self.parameters
            if self._counts(parameter, sharded):
                grad = torch.atleast_1d(local(parameter.grad).to_dense())
                rows = grad[owned_rows(parameter, self._groups.dp, sharded)]
                # Row by row, since one fp32 sum over a whole embedding loses digits on a CPU.
                norms.append(torch.linalg.vector_norm(rows, dim=-1).flatten().to(norms[0].device))
        return p_norm(torch.cat(norms).double(), 2, None).float()

    @contextmanager
    def step(self) -> Iterator[None]:
        """If the step fails, `.grad` is left as it was."""
        earlier = [(parameter, parameter.grad) for parameter in self.parameters.all]
        for parameter in self.parameters.all:
            parameter.grad = None
        self.outside.begin_step()
        self._without_grad = dict(self.parameters.by_stage)
        if self._groups.dp.size > 1:
            buckets = self.parameters.gradient_buckets()
            self._reduction = Reduction(self._groups.dp, buckets, self.sharded)
        sums: dict[Tensor, Tensor] = {}
        try:
            yield
            sums = self._sums
        finally:
            self._reduction, self._sums = None, {}
            for leaf, grad in chain(earlier, self.outside.end_step()):
                if (added := sums.pop(leaf, None)) is not None:
                    added = as_grad(leaf, added)
                    grad = added if grad is None else _added_up(grad, added)
                leaf.grad = grad

    def unshare_new_grads(self, stage: int) -> None:
        if unchecked := self._without_grad[stage]:
            self._without_grad[stage] = [p for p in unchecked if not unshare_grad(p)]
        if self.outside.without_grad:
            self.outside.unshare_new_grads()

    @contextmanager
    def final_job(self, stage: int, deferred: Sequence[Deferred] | None) -> Iterator[None]:
        """Start buckets as a stage's last job fills them. `deferred` is its work, if it is a W."""
        # A module's backward hook may use `.grad` after it is final, so a bucket must not take it.
        if self._reduction is None or not self._overlaps or _has_backward_hook(self._stages[stage]):
            yield
            return
        mark_final = self._reduction.mark_final
        parameters = [p for p in self.parameters.by_completion[stage] if p.requires_grad]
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

    def reduce(self, recording: Recording) -> None:
        """Sum over replicas, tensor-parallel peers and tied copies, as the plan's closing lists."""
        pp, dp, tp = self._groups.pp, self._groups.dp, self._groups.tp
        parameters = self.parameters.all
        for stage in self._without_grad:  # The graph behind the batch may have reached some.
            self.unshare_new_grads(stage)
        if self._reduction is None:
            taken = ((parameter, take_grad(parameter)) for parameter in parameters)
            self._sums = {parameter: grad for parameter, grad in taken if grad is not None}
        partial = [p for p in parameters if has_partial_grad(p)] if tp.size > 1 else []
        if self._reduction is not None or partial:
            with recording.during("closing", "gradients", dp.peers or tp.peers):
                if self._reduction is not None:
                    self._sums = self._reduction.finish()
                shares: dict[Tensor, Tensor] = {
                    p: self._sums[p] for p in partial if p in self._sums
                }
                self._sums.update(sum_in_buckets(shares, tp.group))
        if self._ties:
            peers = tuple({pp.ranks[peer] for tie in self._ties for peer in tie.peers})
            with recording.during("closing", "tied_embedding", peers):
                for tie in self._ties:
                    tie.sum_grads(self._sums, self.owned_rows(tie.copies[0]), pp)

    def reduce_outside(self, recording: Recording) -> None:
        if self._groups.dp.size == 1:
            self._sums.update(self.outside.take_sums())
            return
        doing = "summing the gradients outside its stages"
        with recording.during("meeting", doing, self._groups.dp.peers):
            self._sums.update(self.outside.take_sums())

    def scale(self, factor: Tensor) -> None:
        if factor.is_cpu and factor == 1:  # On a GPU, asking would be a wait.
            return
        for device, dtype in {(grad.device, grad.dtype) for grad in self._sums.values()}:
            alike = [g for g in self._sums.values() if (g.device, g.dtype) == (device, dtype)]
            if dtype.itemsize > 2:
                torch._foreach_mul_(alike, factor.to(device, dtype))
            else:  # The factor itself may be out of a 16-bit type's range.
                for grad in alike:
                    grad.copy_(grad.float() * factor.to(device))

    def _counts(self, parameter: Tensor, sharded: bool) -> bool:
        """Of the ranks that hold the same values, the first one counts them."""
        placements = getattr(parameter, "placements", ())
        is_split = bool(sharding_of(parameter)) or any(p.is_shard() for p in placements)
        dp, tp = self._groups.dp, self._groups.tp
        return (sharded or dp.position == 0) and (is_split or tp.position == 0)


def _has_backward_hook(stage: nn.Module) -> bool:
    hooks = nn.modules.module._global_backward_hooks
    return bool(hooks) or any(module._backward_hooks for module in stage.modules())


def _added_up(earlier: Tensor, added: Tensor) -> Tensor:
    """A dense tensor cannot be added to a sparse one."""
    return added.add_(earlier) if earlier.is_sparse else earlier.add_(added)
