"""What a rank keeps from step to step: its stages, their parameters, and the reducers."""

from collections.abc import Mapping, Sequence
from itertools import chain

from torch import nn

from pipeloom.executor.autograd.weight_grads import WeightGrads
from pipeloom.executor.comm.collective_log import CollectiveLog
from pipeloom.executor.comm.groups import Groups
from pipeloom.executor.parallel.data.weight_gather import WeightGather
from pipeloom.executor.parallel.expert.peers import ExpertPeers
from pipeloom.executor.parallel.tied import Member, find_ties
from pipeloom.executor.runtime.gradients.outside import OutsideLeaves
from pipeloom.executor.runtime.gradients.reducer import GradientReducer
from pipeloom.executor.runtime.gradients.stage_parameters import StageParameters, copy_first_replica
from pipeloom.executor.runtime.gradients.step_gradients import StepGradients
from pipeloom.executor.runtime.passes.absent_grads import AbsentGrads
from pipeloom.executor.runtime.passes.loss import LossFunction
from pipeloom.executor.runtime.passes.stages import StageRunner
from pipeloom.executor.runtime.sharded_stages import ShardedStages
from pipeloom.executor.runtime.stage_modules import stages_problem
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.plan.plan import Plan
from pipeloom.simulator.spec.mesh import REPLICA_AXES


class RankState:
    """Every rank of the world makes this together, which gives all copies of a weight one value."""

    def __init__(
        self,
        plan: Plan,
        groups: Groups,
        stages: Mapping[int, nn.Module],
        loss_fn: LossFunction,
        tied: Sequence[Sequence[Member]],
        zero: bool,
    ) -> None:
        self.plan, self.groups, self.stages, self.loss_fn = plan, groups, stages, loss_fn
        self.replicas = groups.along(REPLICA_AXES)
        log, own = CollectiveLog(), (getattr(s, "collective_log", None) for s in stages.values())
        self.collective_logs = [log, *(each for each in own if isinstance(each, CollectiveLog))]
        self.sharded = ShardedStages(plan, groups, stages, log)
        _check_expert_peers(stages, groups)
        self.weight_grads = WeightGrads()
        self.runners = {
            index: StageRunner(plan, index, module, groups.device, self.weight_grads)
            for index, module in stages.items()
        }
        ties = find_ties(plan, groups, stages, tied)
        self.parameters = StageParameters(plan, groups, stages, ties, zero)
        own_loss = loss_fn if len(plan.stages) - 1 in stages else None
        self.outside = OutsideLeaves(self.replicas, groups.device, own_loss, self.parameters)
        self.gradients = StepGradients(self.parameters, self.outside, plan.setup.grad_dtype)
        self.reducer = GradientReducer(
            groups, stages, self.parameters, self.weight_grads, plan.setup.dp_overlap
        )
        self.gather = WeightGather()
        self.absent = AbsentGrads(plan, groups.pp)
        buffers = (stage.buffers() for stage in stages.values())
        copy_first_replica(chain(self.outside.parameters(), *buffers), self.replicas)
        for tie in ties:
            tie.equalise()

    def adopt_new_parameters(self) -> None:
        self.sharded.reshard_wrapped()
        if (found := self.parameters.changes()) is None:
            return
        if problem := stages_problem(self.stages, self.groups.tp.ranks):
            raise InputError(problem)
        self.gather.wait()
        for runner in self.runners.values():
            runner.adopt_parts()
        self.parameters.adopt(found)

    def gather_parameters(self, wait: bool) -> None:
        self.gather.wait()
        buckets = self.parameters.weight_buckets() if self.parameters.zero else []
        if wait:
            self.gather.run(buckets)
        else:
            self.gather.start(buckets, self.stages.values())


def _check_expert_peers(stages: Mapping[int, nn.Module], groups: Groups) -> None:
    """Stages that were built for another order of ranks would sum different experts' gradients."""
    found = (getattr(stage, "experts", None) for stage in stages.values())
    built = (own.groups for own in found if isinstance(own, ExpertPeers) and own.groups)
    if any(own.world_ranks != groups.world_ranks for own in built):
        raise InputError("mesh= orders the ranks otherwise than build_stage's groups=.", "mesh")
