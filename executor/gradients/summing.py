"""A step's gradients, from its first backward to the sums that it adds to `.grad`.

Earlier gradients are set aside meanwhile, so that no sum or factor of this step touches them.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pipeloom.executor.gradients.buckets import Bucket, fill_buckets
from pipeloom.executor.gradients.local import as_grad, local, take_grad
from pipeloom.executor.gradients.replicas import Reduction, gather_parameters, owned_rows
from pipeloom.executor.gradients.tied import Tie
from pipeloom.executor.groups import Groups
from pipeloom.executor.parallel import has_partial_grad, p_norm, sharding_of
from pipeloom.executor.recording import Recording
from pipeloom.executor.weight_grads import Deferred, WeightGrads
from pipeloom.simulator.plan import Plan


class Gradients:
    def __init__(
        self,
        plan: Plan,
        groups: Groups,
        stages: Mapping[int, nn.Module],
        ties: Sequence[Tie],
        weight_grads: WeightGrads,
        sharded: bool,
    ) -> None:
        self._groups = groups
        self._ties = ties
        self._weight_grads = weight_grads
        self._sharded = sharded and groups.dp.size > 1
        self._overlaps = plan.setup.dp_overlap and groups.dp.size > 1
        self._by_stage = _in_order_of_completion(plan, groups.pp.position, stages)
        self._stage_parameters = {index: [*stage.parameters()] for index, stage in stages.items()}
        self.parameters = list(dict.fromkeys(chain(*self._stage_parameters.values())))
        self._buckets: tuple[list[bool], list[Bucket]] = [], []  # With what was trainable then.
        self._reduction: Reduction | None = None
        self._without_grad: dict[int, list[nn.Parameter]] = {}
        self._sums: dict[Tensor, Tensor] = {}
        self._equalise(stages)

    @property
    def trainable(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self.parameters]

    def owned_rows(self, parameter: Tensor) -> slice:
        return owned_rows(parameter, self._groups.dp, self._sharded)

    def gather_parameters(self) -> None:
        if self._sharded:
            gather_parameters(self._groups.dp, self._current_buckets())

    def norm(self) -> Tensor:
        """Return the 2-norm of all ranks' gradients, with each element of the model in it once."""
        repeats = {copy for tie in self._ties for copy in tie.repeats}
        norms = [torch.zeros(0, device=self._groups.device)]
        for parameter in self.parameters:
            if parameter.grad is None or parameter in repeats or not self._counts(parameter):
                continue
            rows = torch.atleast_1d(local(parameter.grad).to_dense())[self.owned_rows(parameter)]
            # Row by row, since one fp32 sum over a whole embedding loses digits on a CPU.
            norms.append(torch.linalg.vector_norm(rows, dim=-1).flatten())
        return p_norm(torch.cat(norms).double(), 2, None).float()

    @contextmanager
    def step(self) -> Iterator[None]:
        """If the step fails, `.grad` is left as it was."""
        earlier = [parameter.grad for parameter in self.parameters]
        for parameter in self.parameters:
            parameter.grad = None
        self._without_grad = dict(self._stage_parameters)
        if self._groups.dp.size > 1:
            self._reduction = Reduction(self._groups.dp, self._current_buckets(), self._sharded)
        sums: dict[Tensor, Tensor] = {}
        try:
            yield
            sums = self._sums
        finally:
            self._reduction, self._sums = None, {}
            for parameter, grad in zip(self.parameters, earlier):
                if (added := sums.pop(parameter, None)) is not None:
                    added = as_grad(parameter, added)
                    grad = added if grad is None else grad.add_(added)
                parameter.grad = grad

    def unshare_new_grads(self, stage: int) -> None:
        """Autograd may take a view of an activation's gradient as a first `.grad`, then add to it.

        That gradient may still be waiting for W or for its transfer, so `.grad` gets a copy.
        """
        unchecked, self._without_grad[stage] = self._without_grad[stage], []
        for parameter in unchecked:
            if parameter.grad is None:
                self._without_grad[stage].append(parameter)
            elif _shares_memory(parameter.grad):
                parameter.grad = parameter.grad.clone()

    @contextmanager
    def final_job(self, stage: int, deferred: Sequence[Deferred] | None) -> Iterator[None]:
        """Start buckets as a stage's last job fills them. `deferred` is its work, if it is a W."""
        if self._reduction is None or not self._overlaps:
            yield
            return
        mark_final = self._reduction.mark_final
        parameters = [parameter for parameter in self._by_stage[stage] if parameter.requires_grad]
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
        dp, tp = self._groups.dp, self._groups.tp
        if self._reduction is None:
            taken = ((parameter, take_grad(parameter)) for parameter in self.parameters)
            self._sums = {parameter: grad for parameter, grad in taken if grad is not None}
        partial = [p for p in self.parameters if has_partial_grad(p)] if tp.size > 1 else []
        if self._reduction is not None or partial:
            with recording.during("closing", "gradients", dp.peers or tp.peers):
                if self._reduction is not None:
                    self._sums = self._reduction.finish()
                self._sum_over_tp([parameter for parameter in partial if parameter in self._sums])
        if self._ties:
            joined = [tie.group for tie in self._ties if tie.group is not None]
            ranks = {rank for group in joined for rank in dist.get_process_group_ranks(group)}
            peers = tuple(ranks - {dist.get_rank()})
            with recording.during("closing", "tied_embedding", peers):
                for tie in self._ties:
                    tie.sum_grads(self._sums, self.owned_rows(tie.copies[0]))

    def scale(self, factor: Tensor) -> None:
        if factor.is_cpu and factor == 1:  # On a GPU, asking would be a wait.
            return
        for dtype in {grad.dtype for grad in self._sums.values()}:
            alike = [grad for grad in self._sums.values() if grad.dtype == dtype]
            torch._foreach_mul_(alike, factor.to(dtype))

    def _counts(self, parameter: Tensor) -> bool:
        """Of the ranks that hold the same values, the first one counts them."""
        placements = getattr(parameter, "placements", ())
        is_split = bool(sharding_of(parameter)) or any(p.is_shard() for p in placements)
        dp, tp = self._groups.dp, self._groups.tp
        return (self._sharded or dp.position == 0) and (is_split or tp.position == 0)

    def _sum_over_tp(self, parameters: Sequence[Tensor]) -> None:
        for bucket in fill_buckets(parameters, shards=1):
            buffer = bucket.pack(self._sums[parameter] for parameter in bucket.parameters)
            dist.all_reduce(buffer, group=self._groups.tp.group)
            self._sums.update(zip(bucket.parameters, bucket.unpack(buffer)))

    def _current_buckets(self) -> list[Bucket]:
        """No bucket spans two stages, so none waits for a stage that finishes later."""
        if (trainable := self.trainable) != self._buckets[0]:
            shards = self._groups.dp.size if self._sharded else 1
            trained = ([p for p in own if p.requires_grad] for own in self._by_stage.values())
            self._buckets = trainable, [*chain(*(fill_buckets(own, shards) for own in trained))]
        return self._buckets[1]

    def _equalise(self, stages: Mapping[int, nn.Module]) -> None:
        """Replicas and tied copies only stay equal if they start so."""
        dp = self._groups.dp
        if dp.size > 1:
            for tensor in chain(self.parameters, *(stage.buffers() for stage in stages.values())):
                value = local(tensor).contiguous()
                dist.broadcast(value, dp.ranks[0], dp.group)
                if not local(tensor).is_contiguous():
                    local(tensor).copy_(value)
        for tie in self._ties:
            tie.equalise()


def _in_order_of_completion(
    plan: Plan, rank: int, stages: Mapping[int, nn.Module]
) -> dict[int, list[nn.Parameter]]:
    """Return stages as they finish, each with its parameters backwards. A shared one goes last."""
    last_first = dict.fromkeys(job.stage for job in reversed(plan.jobs[rank]))
    by_stage: dict[int, list[nn.Parameter]] = {}
    seen: set[nn.Parameter] = set()
    for index in last_first:
        by_stage[index] = [p for p in stages[index].parameters() if p not in seen][::-1]
        seen.update(by_stage[index])
    return dict(reversed(by_stage.items()))


def _shares_memory(grad: Tensor) -> bool:
    if grad.is_sparse:
        return False
    storage = getattr(grad, "_local_tensor", grad).untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2  # The tensor's use, and `storage`'s.
