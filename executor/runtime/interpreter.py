"""The one interpreter of a rank's program. It orders and awaits; a worker does the computing.

A receive is awaited just before the job that uses it. A send is awaited once the rank's next job
is over, or before that job when `p2p_overlap` is off. In strict mode every transfer blocks.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Protocol

import torch
from torch.profiler import record_function

from pipeloom.executor.base.trees import Layout, Tree
from pipeloom.executor.comm.transport import Incoming, Outgoing, Transfer, Transport
from pipeloom.executor.runtime.program import FsdpAction, Instruction, Transfers
from pipeloom.executor.runtime.recording import Recording
from pipeloom.simulator.plan.actions import Message, Receive, Send, input_of, output_of
from pipeloom.simulator.plan.collectives import Collective, GroupAction
from pipeloom.simulator.plan.plan import Plan
from pipeloom.simulator.schedules.jobs import Job

Fetch = Callable[[Job], Tree]
RunCollective = Callable[[GroupAction | FsdpAction], None]

# Every step asks the same of every job.
_input_of, _output_of = lru_cache(2**16)(input_of), lru_cache(2**16)(output_of)


class Worker(Protocol):
    def layout(self, message: Message) -> Layout:
        """Return the layout of a message that this rank is about to receive."""

    def run(self, job: Job, received: Tree, fetch: Fetch) -> Tree:
        """Return the job's output. A pair's backward calls `fetch` for its forward's input."""


def run_step_end(actions: Iterable[GroupAction], run_collective: RunCollective) -> None:
    """Run the actions that follow `Interpreter.run`, which leaves no transfer in flight."""
    for action in actions:
        run_collective(action)


class Interpreter:
    """Runs one step."""

    def __init__(
        self,
        plan: Plan,
        transport: Transport,
        worker: Worker,
        run_collective: RunCollective,
        recording: Recording,
        strict: bool,
    ) -> None:
        self._stages = len(plan.stages)
        self._sends_block = not plan.setup.p2p_overlap
        self._transport = transport
        self._worker = worker
        self._run_collective = run_collective
        self._mark = recording.mark
        self._strict = strict
        self._available: dict[Message, Tree] = {}
        self._receives: dict[Message, Transfer] = {}
        self._sends: dict[Message, Transfer] = {}  # Posted since the last job.
        self._older_sends: dict[Message, Transfer] = {}
        self._job: Job | None = None

    def run(self, program: Sequence[Instruction]) -> None:
        # A label costs more than all else that the interpreter does for a job.
        run = self._run_labelled if torch._C._autograd._profiler_enabled() else self._worker.run
        transfer = self._exchange if self._strict else self._post
        for instruction in program:
            if type(instruction) is Job:
                self._run_job(instruction, run)
            elif type(instruction) is Collective or type(instruction) is FsdpAction:
                self._run_collective(instruction)
            else:
                transfer(instruction)  # type: ignore[arg-type]
        self._await_sends(self._older_sends | self._sends)
        self._mark("idle")

    def _run_job(self, job: Job, run: Callable[[Job, Tree, Fetch], Tree]) -> None:
        if self._sends_block:
            self._await_sends(self._sends)
        if self._older_sends:
            self._await_sends(self._older_sends)
        self._older_sends, self._sends = self._sends, self._older_sends
        self._job = job
        received = self._input(job)
        self._mark("running", job)
        output = run(job, received, self._fetch)
        self._mark("finished", job)
        if message := _output_of(job, self._stages):
            self._available[message] = output

    def _run_labelled(self, job: Job, received: Tree, fetch: Fetch) -> Tree:
        with record_function(f"PP:{job}"):
            return self._worker.run(job, received, fetch)

    def _input(self, job: Job) -> Tree:
        message = _input_of(job, self._stages)
        if message is None:
            return None
        if message in self._receives:
            self._mark("receiving", message)
            return self._receives.pop(message).wait()
        return self._available.pop(message, None)  # None if the job's pair has fetched it.

    def _fetch(self, forward: Job) -> Tree:
        received = self._input(forward)
        self._mark("running", self._job)
        return received

    def _await_sends(self, sends: dict[Message, Transfer]) -> None:
        for message, transfer in sends.items():
            self._mark("sending", message)
            transfer.wait()
        sends.clear()

    def _post(self, transfers: Transfers) -> None:
        for transfer, future in zip(transfers, self._transport.post(*map(self._part, transfers))):
            pending = self._sends if type(transfer) is Send else self._receives
            pending[transfer.message] = future

    def _exchange(self, transfers: Transfers) -> None:
        first, parts = transfers[0], map(self._part, transfers)
        self._mark("sending" if isinstance(first, Send) else "receiving", first.message)
        for transfer, received in zip(transfers, self._transport.exchange(*parts)):
            if isinstance(transfer, Receive):
                self._available[transfer.message] = received

    def _part(self, transfer: Send | Receive) -> Outgoing | Incoming:
        peer, message = transfer.peer, transfer.message
        if type(transfer) is Send:
            return Outgoing(peer, self._available.pop(message), message)
        return Incoming(peer, None if self._strict else self._worker.layout(message), message)
