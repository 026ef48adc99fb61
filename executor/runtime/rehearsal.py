"""A rehearsal runs a plan's real transfers while each job sleeps for its predicted time.

Nothing is computed or trained. A message holds only its identity and the moment at which the
simulated link would deliver it, and its receiver is held until then.
"""

import os
import time
from dataclasses import replace
from typing import Any, cast

import torch
import torch.distributed as dist

from pipeloom.executor.base.trees import Layout, TensorSpec, Tree
from pipeloom.executor.comm.agreement import check_same_plan
from pipeloom.executor.comm.faults import Activity, naming_faults
from pipeloom.executor.comm.groups import Groups
from pipeloom.executor.comm.mesh import DEFAULT_TIMEOUT_S
from pipeloom.executor.comm.transport import Incoming, Outgoing, Transfer, Transport
from pipeloom.executor.runtime.interpreter import Fetch, Interpreter, run_step_end
from pipeloom.executor.runtime.measured_timeline import clock_offset_ms, measure_timeline
from pipeloom.executor.runtime.program import FsdpAction, StepEnd, instructions, links_of
from pipeloom.executor.runtime.recording import Recording
from pipeloom.simulator.base.errors import RunError
from pipeloom.simulator.engine.scorer import job_durations
from pipeloom.simulator.engine.step_end import closing_ms
from pipeloom.simulator.engine.timeline import OPTIMIZER, Timeline
from pipeloom.simulator.plan.actions import Message, pipeline_members
from pipeloom.simulator.plan.collectives import Collective, GroupAction
from pipeloom.simulator.plan.draft import Draft
from pipeloom.simulator.plan.plan import Plan
from pipeloom.simulator.planning.planner import draft_of
from pipeloom.simulator.schedules.jobs import Job
from pipeloom.simulator.spec.mesh import AXES, Mesh

_PAYLOAD = TensorSpec((4,), torch.float64)  # When it is due, then the message's three parts.
_EARLY_MS = 0.15


class Rehearsal:
    """Each of `pp` ranks makes one. Its peers along other axes would only do the same."""

    def __init__(self, plan: Plan, timeout_s: float = DEFAULT_TIMEOUT_S) -> None:
        mesh = Mesh.of({"pp": plan.setup.pp})
        sizes: dict[str, Any] = {axis: mesh.size(axis) for axis in (*AXES, "ep", "expert_tp")}
        check_same_plan(replace(plan, setup=replace(plan.setup, **sizes)), {})
        self.plan = plan
        self._draft = draft_of(plan)
        self._groups = groups = Groups(mesh, torch.device("cpu"), timeout_s)
        self._clock = _Clock(clock_offset_ms(groups.pp))
        self._transport = _HeldTransport(groups, plan, self._draft, self._clock)
        self._sleeper = _Sleeper(self._draft)
        self._program = [*instructions(plan, groups.pp.position, range(plan.setup.micro_batches))]
        self._step_end = StepEnd(plan, groups.pp.position)
        # The optimizer needs no barrier: the gradient norm has brought all ranks there.
        self._joint: dict[GroupAction, tuple[list[int], dist.ProcessGroup]] = {
            action: (ranks, groups.among(ranks, use="rehearsal"))
            for action, ranks in pipeline_members(plan.programs).items()
            if isinstance(action, Collective)
        }
        self._recording = Recording(groups.device)

    @property
    def activity(self) -> Activity | None:
        return self._recording.activity(self.plan, self._groups.pp.ranks)

    def step(self) -> Timeline:
        """Return the measured timeline on every rank."""
        pipeline = self._groups.pp
        recording = self._recording = Recording(self._groups.device)
        with naming_faults(str(self._groups), lambda: self.activity):
            with recording.during("waiting", "waiting to start", pipeline.peers):
                dist.barrier(pipeline.host_group)
            interpreter = Interpreter(
                self.plan,
                self._transport,
                self._sleeper,
                self._sleep_through,
                recording,
                strict=False,
            )
            interpreter.run(self._program)
            run_step_end(self._step_end.actions, self._sleep_through)
            return measure_timeline(self.plan, self._groups, recording, with_memory=False)

    def _sleep_through(self, action: GroupAction | FsdpAction) -> None:
        if isinstance(action, FsdpAction):  # Its time is part of its job's.
            return
        name, pipeline = action.purpose, self._groups.pp
        ranks, group = self._joint.get(action, ((), None))
        if pipeline.position in ranks:
            peers = tuple(peer for peer in ranks if peer != pipeline.position)
            with self._recording.during("waiting", f"waiting in the {name} phase", peers):
                dist.barrier(group)
        ms = closing_ms(name, self._draft.costs.ranks[pipeline.position])
        if ms or name == OPTIMIZER:
            with self._recording.during("closing", name):
                _sleep(ms)


class _Clock:
    """The first rank's clock, as any rank reads it."""

    def __init__(self, offset_ms: float) -> None:
        self._offset_ms = offset_ms

    def now_ms(self) -> float:
        return 1000 * time.perf_counter() + self._offset_ms


class _Sleeper:
    """The interpreter's worker."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._durations = job_durations(draft)

    def layout(self, message: Message) -> Layout:
        return _PAYLOAD

    def run(self, job: Job, received: Tree, fetch: Fetch) -> None:
        ms = self._durations[job.stage][job.kind][job.micro_batch]
        if pair := self._draft.pairs.get(job):
            before_ms = min(ms, self._draft.costs.pairs[job].forward_start_ms)
            _sleep(before_ms)
            fetch(pair.forward)
            ms -= before_ms
        _sleep(ms)


class _HeldTransport(Transport):
    def __init__(self, groups: Groups, plan: Plan, draft: Draft, clock: _Clock) -> None:
        super().__init__(groups, links_of(plan))
        self._draft = draft
        self._clock = clock
        self._free_ms: dict[int | None, float] = {}  # By the rank that a link leads to.

    def post(self, *parts: Outgoing | Incoming) -> list[Transfer]:
        parts = tuple(self._stamped(part) if isinstance(part, Outgoing) else part for part in parts)
        return [
            future
            if isinstance(part, Outgoing) and self._draft.setup.p2p_overlap
            else _HeldTransfer(future, part, self._clock)
            for part, future in zip(parts, super().post(*parts))
        ]

    def _stamped(self, send: Outgoing) -> Outgoing:
        costs, message = self._draft.costs, _message_of(send)
        start_ms = self._clock.now_ms()
        if costs.links_queue:
            start_ms = max(start_ms, self._free_ms.get(send.peer, start_ms))
        due_ms = self._free_ms[send.peer] = start_ms + costs.transfer_ms[message.boundary]
        return send._replace(tree=torch.tensor([due_ms, *_numbers(message)], dtype=_PAYLOAD.dtype))


class _HeldTransfer(Transfer):
    def __init__(self, real: Transfer, part: Outgoing | Incoming, clock: _Clock) -> None:
        self._real, self._part, self._clock = real, part, clock

    def wait(self) -> None:
        received, part = self._real.wait(), self._part
        due_ms, *identity = (part.tree if isinstance(part, Outgoing) else received).tolist()
        if identity != _numbers(_message_of(part)):
            raise RunError(f"rank {part.peer} sent another message in place of {part.identity}.")
        _sleep(due_ms - self._clock.now_ms())


def _message_of(part: Outgoing | Incoming) -> Message:
    return cast(Message, part.identity)


def _numbers(message: Message) -> list[int]:
    return [message.stage, message.target_stage, message.micro_batch]


def _sleep(ms: float) -> None:
    """A sleep ends late, so wake a little early and wait out the rest."""
    deadline_s = time.perf_counter() + ms / 1000
    if ms > _EARLY_MS:
        time.sleep((ms - _EARLY_MS) / 1000)
    while time.perf_counter() < deadline_s:
        os.sched_yield()
