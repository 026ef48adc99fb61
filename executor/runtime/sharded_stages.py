"""Gathers and reduces a rank's sharded parameters as its jobs run, under `zero` 2 and 3."""

from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain

import torch.distributed as dist
from torch import Tensor, nn

from pipeloom.executor.autograd.local import unshare_grad
from pipeloom.executor.comm.collective_log import CollectiveLog
from pipeloom.executor.comm.collectives import gather_objects, largest_of_all
from pipeloom.executor.comm.groups import Groups
from pipeloom.executor.parallel.axes import axes_of
from pipeloom.executor.parallel.fsdp.block_hooks import watch_blocks
from pipeloom.executor.parallel.fsdp.blocks import Sharder, sharding_problem
from pipeloom.executor.parallel.fsdp.traversal import Traversal, hold, release, wait
from pipeloom.executor.parallel.fsdp.unit import Unit
from pipeloom.executor.parallel.fsdp.wrapped import accept, fsdp_modules, wrapping_problem
from pipeloom.executor.runtime.passes.own_settings import recomputed_part
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.plan.plan import Plan
from pipeloom.simulator.schedules.jobs import Job
from pipeloom.simulator.spec.mesh import REPLICA_AXES
from pipeloom.simulator.spec.zero import zero_of

_OUTSIDE_ITS_BLOCK = (
    "is used outside the call of its block, while zero has it sharded. List the stage's blocks "
    "with a method weight_blocks that leaves that module out, or use zero: 1."
)


class ShardedStages:
    """Every rank of the world makes this together. It does nothing where nothing is sharded."""

    def __init__(
        self, plan: Plan, groups: Groups, stages: Mapping[int, nn.Module], log: CollectiveLog
    ) -> None:
        setup = plan.setup
        self._setup, self._zero, self._replicas = setup, zero_of(setup), groups.along(REPLICA_AXES)
        self._wrappers = [module for stage in stages.values() for module in fsdp_modules(stage)]
        plain = {i: own for i, own in stages.items() if setup.zero > 1 and not fsdp_modules(own)}
        _prepare(stages, plain, groups)
        self._sharder = sharder = Sharder(plain, groups)
        self.units, self.unrounded = sharder.units, sharder.unrounded
        self._blocks = sharder.blocks if self.units else {}
        self._collectives: list[int] = []
        for number, unit in enumerate(self.units):
            unit.number, unit.collectives, unit.log = number, self._collectives, log
            unit.keeps = not self._zero.weights
        for index, blocks in self._blocks.items():
            watch_blocks(index, stages[index], blocks.modules, self)
        self._replayed = {  # Stages whose whole forward runs again inside a backward.
            index
            for index, stage in plain.items()
            if recomputed_part(plan, index) is None
            and not (hasattr(stage, "recomputes") or hasattr(stage, "follows_plan"))
        }
        self._final_jobs = {job.stage: job for job in plan.jobs[groups.pp.position]}
        self.is_even = True  # Whether all replicas have the same micro-batches in this step.
        self._running: dict[Job, Traversal] = {}  # Two for a pair.
        self._left_over: list[Unit] = []
        self._reducing: Sequence[Unit] = ()
        self._used: set[Tensor] = set()
        self._late: list[Unit] = []
        self._unit_of: dict[Tensor, Unit] = {}

    @contextmanager
    def step(self) -> Iterator[None]:
        """For training or evaluation. Afterwards every parameter is sharded."""
        for unit in self.units:
            unit.begin_step()
        for wrapper in self._wrappers:
            wrapper.set_requires_gradient_sync(True)
            wrapper.set_is_last_backward(True)
        try:
            yield
        except RuntimeError as error:
            if self.units and "mixed torch.Tensor and DTensor" in str(error):
                raise InputError(f"a weight {_OUTSIDE_ITS_BLOCK}", "zero") from error
            raise
        finally:
            self._running, self._left_over, self._reducing = {}, [], ()
            self._collectives.clear()
            for unit in self.units:
                unit.drop()
            self.reshard_wrapped()

    def reshard_wrapped(self) -> None:
        """`fully_shard` leaves its root whole after a forward."""
        for wrapper in self._wrappers:
            wrapper.reshard()

    def compare_batches(self, micro_batches: Container[int]) -> None:
        """Find out whether a replica lacks some micro-batches, as in a short last batch."""
        if not (self.units or self._wrappers) or self._replicas.size == 1:
            return
        own = hash(tuple(i for i in range(self._setup.micro_batches) if i in micro_batches)) // 2
        most, least = largest_of_all([own, -own], self._replicas.host_group)
        self.is_even = most == -least
        if self._wrappers and not self.is_even:
            raise InputError(
                "under your own fully_shard, all replicas need the same number of micro-batches. "
                "Give Pipeline the plain stages and a plan with zero: 3, which allows any."
            )
        if not (self.is_even or self._zero.weights):  # No action stands for these gathers.
            for unit in self.units:
                unit.hold()
                unit.wait()

    def reduces_in(self, job: Job) -> bool:
        """Say whether the plan has a `reduce_grad` after the job."""
        return self._zero.reduces_in(job.kind)

    def begin_job(self, job: Job) -> None:
        """Start the job's first gather, unless it has begun inside its pair."""
        if job in self._running or job.stage not in self._blocks:
            return
        overlaps = self._setup.dp_overlap
        reduces = self.reduces_in(job) or (
            overlaps and self.is_even and job == self._final_jobs[job.stage]
        )
        traversal = self._running[job] = Traversal(
            self._blocks[job.stage],
            forwards=job.kind == "F",
            gathers=job.kind != "W",
            prefetches=overlaps,
            reduce=self._reduce if reduces else None,
        )
        traversal.start()
        self._release_left_over()

    def wait_for_first_block(self, job: Job) -> None:
        self.begin_job(job)  # Under `zero: 2`, and for a W job, no action has.
        if traversal := self._running.get(job):
            if job.kind in "BW":  # Free the last reduction's buffer before there are new gradients.
                self._reduce(())
            traversal.wait_for_first()

    def end_job(self, job: Job) -> None:
        """Start the job's last reduction, if it has one."""
        if (traversal := self._running.pop(job, None)) is None:
            return
        self._left_over += traversal.finish()
        if job.kind != "F":
            for unit in chain(traversal.blocks.rest, *traversal.blocks.units):
                for parameter in unit.gathered:
                    unshare_grad(parameter)

    def stand_in_for(self, job: Job) -> None:
        """Join the collectives of a job that only other replicas run."""
        self.wait_for_first_block(job)
        if job.kind in "BI" and job.stage in self._replayed and job in self._running:
            for block in range(len(self._blocks[job.stage].units)):
                self.before_forward(job.stage, block)
                self.after_forward(job.stage, block)
        self.end_job(job)

    def before_forward(self, stage: int, block: int) -> None:
        if forward := self._traversal(stage, "F"):
            forward.enter(block)
        elif self._traversal(stage, "BI"):  # Recomputation.
            hold(self._blocks[stage].units[block])
            wait(self._blocks[stage].units[block])

    def after_forward(self, stage: int, block: int) -> None:
        if not self._traversal(stage, "F") and self._traversal(stage, "BI"):
            release(self._blocks[stage].units[block])

    def before_backward(self, stage: int, block: int) -> None:
        if backward := self._traversal(stage, "BI"):
            backward.enter(block)
        elif self._zero.weights and block < len(self._blocks[stage].units) - 1:
            raise InputError(
                f"zero: 3 cannot gather stage {stage}'s weights for a backward that runs inside a "
                "forward or a loss. Use zero: 2.",
                "zero",
            )

    def before_weight_grad(self, job: Job, parameters: Sequence[Tensor]) -> None:
        """A W job goes through the blocks as a backward does."""
        if parameters and (traversal := self._running.get(job)):
            if not self._unit_of:
                self._unit_of = {own: unit for unit in self.units for own in unit.gathered}
            traversal.enter_next_with(self._unit_of.get(parameters[0]))

    def end_jobs(self) -> None:
        self._release_left_over()
        for unit in self.units:
            unit.check_unchanged()
        self._used, self._late = self._ask_replicas()

    def finish(self) -> dict[Tensor, Tensor]:
        """Reduce what no job has. Return the sums of the parameters that any replica used."""
        for unit in self._late:
            self._reduce([unit])
        self._reduce(())
        sums: dict[Tensor, Tensor] = {}
        for unit in self.units:
            own, pairs = unit.sums(), zip(unit.gathered, unit.sharded)
            sums |= {sharded: own[whole] for whole, sharded in pairs if whole in self._used}
        return sums

    def check_gradients(self) -> None:
        """After the last backward, refuse gradients that went round the gathered parameters."""
        for unit in self.units:
            for member, sharded in zip(unit.members, unit.sharded):
                if sharded.grad is not None:
                    raise InputError(f"{member.name} {_OUTSIDE_ITS_BLOCK}", "zero")

    def check_outside(self, trained: Container[Tensor]) -> None:
        for name, original in self._sharder.replaced.items():
            if original in trained:
                raise InputError(
                    f"{name} is used through a reference from before zero sharded it. Read it "
                    "from its module when it is needed.",
                    "zero",
                )

    def _release_left_over(self) -> None:
        release(self._left_over)
        self._left_over = []

    def _traversal(self, stage: int, kinds: str) -> Traversal | None:
        for job, traversal in self._running.items():
            if job.stage == stage and job.kind in kinds:
                return traversal
        return None

    def _reduce(self, units: Sequence[Unit]) -> None:
        """One block's reduction is in flight at a time."""
        for unit in self._reducing:
            unit.finish_reduce()
        self._reducing = units
        for unit in units:
            unit.start_reduce()
            if not self._setup.dp_overlap:
                unit.finish_reduce()

    def _ask_replicas(self) -> tuple[set[Tensor], list[Unit]]:
        """Return the parameters with a gradient on any replica, and the units with one left."""
        by_group: dict[dist.ProcessGroup, list[Unit]] = {}
        for unit in self.units:
            by_group.setdefault(unit.replicas.host_group, []).append(unit)
        used: set[Tensor] = set()
        late: list[Unit] = []
        order = hash(tuple(self._collectives)) // 2
        for group, units in by_group.items():
            members = [(own, unit) for unit in units for own in unit.gathered]
            flags = [2 if own.grad is not None else int(own in unit.used) for own, unit in members]
            most, least, *flags = largest_of_all([order, -order, *flags], group)
            if most != -least:
                raise InputError(
                    "zero: 3 needs the replicas to call a stage's blocks alike, but one called a "
                    "block again where another did not. Use zero: 2.",
                    "zero",
                )
            used.update(own for (own, _), flag in zip(members, flags) if flag)
            late += dict.fromkeys(unit for (_, unit), flag in zip(members, flags) if flag == 2)
        return used, late


def _prepare(
    stages: Mapping[int, nn.Module], plain: Mapping[int, nn.Module], groups: Groups
) -> None:
    """What one rank refuses, all do. All make every group too, even those with no use for it."""
    problems = [wrapping_problem(f"stage {index}", own, groups) for index, own in stages.items()]
    problems += [sharding_problem(f"stage {index}", own) for index, own in plain.items()]
    axes = {axes_of(own).replica_axes for stage in plain.values() for own in stage.parameters()}
    gathered = gather_objects((next(filter(None, problems), None), axes))
    if first := next(filter(None, (problem for problem, _ in gathered)), None):
        raise InputError(first, "zero")
    for used in sorted(set().union(*(own for _, own in gathered))):
        groups.along(used)
    for stage in stages.values():
        accept(stage)
