"""The one interpreter of a rank's program. It orders and awaits; a worker does the computing.

A receive is awaited just before the job that uses it. A send is awaited once the rank's next job
is over, or before that job when `p2p_overlap` is off. In strict mode every transfer blocks.
"""

from collections.abc import Callable, Container, Iterator, Sequence
from typing import Protocol

import torch
from torch.profiler import record_function

from pipeloom.executor.recording import Recording
from pipeloom.executor.transport import Incoming, Outgoing, Transfer, Transport
from pipeloom.executor.trees import Layout, Tree
from pipeloom.simulator.actions import Message, Receive, Send, input_of, output_of, transfers_in
from pipeloom.simulator.jobs import Job
from pipeloom.simulator.plan import Plan

Transfers = tuple[Send | Receive, ...]  # Posted together.
Instruction = Job | Transfers
Fetch = Callable[[Job], Tree]


class Worker(Protocol):
    def layout(self, message: Message) -> Layout:
        """Return the layout of a message that this rank is about to receive."""

    def run(self, job: Job, received: Tree, fetch: Fetch) -> Tree:
        """Return the job's output. A pair's backward calls `fetch` for its forward's input."""


def links_of(plan: Plan) -> set[tuple[int, int]]:
    return {
        (rank, transfer.peer)
        for rank, program in enumerate(plan.programs)
        for action in program
        for transfer in transfers_in(action)
        if isinstance(transfer, Send)
    }


def instructions(
    plan: Plan, rank: int, micro_batches: Container[int], forward_only: bool = False
) -> Iterator[Instruction]:
    """Yield a rank's jobs and transfers for some micro-batches.

    Both ends of a transfer drop it together, so what remains cannot deadlock either.
    """
    kinds = "F" if forward_only else "FBIW"
    for action in plan.programs[rank]:
        if isinstance(action, Job):
            if action.kind in kinds and action.micro_batch in micro_batches:
                yield action
        elif kept := tuple(
            transfer
            for transfer in transfers_in(action)
            if transfer.message.direction in kinds and transfer.message.micro_batch in micro_batches
        ):
            yield kept


class Interpreter:
    """Runs one step."""

    def __init__(
        self, plan: Plan, transport: Transport, worker: Worker, recording: Recording, strict: bool
    ) -> None:
        self._stages = len(plan.stages)
        self._sends_block = not plan.setup.p2p_overlap
        self._transport = transport
        self._worker = worker
        self._mark = recording.mark
        self._transfer = self._exchange if strict else self._post
        self._at_hand: dict[Message, Tree] = {}
        self._receives: dict[Message, Transfer] = {}
        self._sends: dict[Message, Transfer] = {}  # Posted since the last job.
        self._older_sends: dict[Message, Transfer] = {}
        self._job: Job | None = None

    def run(self, program: Sequence[Instruction]) -> None:
        # A label costs more than all else that the interpreter does for a job.
        run = self._run_labelled if torch._C._autograd._profiler_enabled() else self._worker.run
        for instruction in program:
            if isinstance(instruction, Job):
                self._run_job(instruction, run)
            else:
                self._transfer(instruction)
        self._await_sends(self._older_sends | self._sends)
        self._mark("idle")

    def _run_job(self, job: Job, run: Callable[[Job, Tree, Fetch], Tree]) -> None:
        if self._sends_block:
            self._await_sends(self._sends)
        self._await_sends(self._older_sends)
        self._older_sends, self._sends = self._sends, self._older_sends
        self._job = job
        received = self._input(job)
        self._mark("running", job)
        output = run(job, received, self._fetch)
        self._mark("finished", job)
        if message := output_of(job, self._stages):
            self._at_hand[message] = output

    def _run_labelled(self, job: Job, received: Tree, fetch: Fetch) -> Tree:
        with record_function(f"PP:{job}"):
            return self._worker.run(job, received, fetch)

    def _input(self, job: Job) -> Tree:
        message = input_of(job, self._stages)
        if message is None:
            return None
        if message in self._receives:
            self._mark("receiving", message)
            return self._receives.pop(message).wait()
        return self._at_hand.pop(message, None)  # None if the job's pair has fetched it.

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
        parts = [
            self._outgoing(transfer)
            if isinstance(transfer, Send)
            else Incoming(transfer.peer, self._worker.layout(transfer.message), transfer.message)
            for transfer in transfers
        ]
        for transfer, future in zip(transfers, self._transport.post(*parts)):
            pending = self._sends if isinstance(transfer, Send) else self._receives
            pending[transfer.message] = future

    def _exchange(self, transfers: Transfers) -> None:
        parts = [
            self._outgoing(transfer)
            if isinstance(transfer, Send)
            else Incoming(transfer.peer, identity=transfer.message)
            for transfer in transfers
        ]
        first = transfers[0]
        self._mark("sending" if isinstance(first, Send) else "receiving", first.message)
        for transfer, received in zip(transfers, self._transport.exchange(*parts)):
            if isinstance(transfer, Receive):
                self._at_hand[transfer.message] = received

    def _outgoing(self, send: Send) -> Outgoing:
        return Outgoing(send.peer, self._at_hand.pop(send.message), send.message)
