"""The one interpreter of a rank's program. It orders and awaits; a worker does the computing.

A receive is awaited just before the job that uses it. A send is awaited once the rank's next job
is over, or before that job when `p2p_overlap` is off. In strict mode every transfer blocks.
"""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Protocol

import torch
from torch.profiler import record_function

from pipeloom.executor.base.trees import Layout, Tree
from pipeloom.executor.comm.transport import Incoming, Outgoing, Transfer, Transport
from pipeloom.executor.runtime.recording import Recording
from pipeloom.simulator.plan.actions import (
    Message,
    Receive,
    Send,
    input_of,
    output_of,
    transfers_in,
)
from pipeloom.simulator.plan.plan import Plan
from pipeloom.simulator.schedules.jobs import Job

Transfers = tuple[Send | Receive, ...]  # Posted together.
Instruction = Job | Transfers
Fetch = Callable[[Job], Tree]

# Every step asks the same of every job.
_input_of, _output_of = lru_cache(2**16)(input_of), lru_cache(2**16)(output_of)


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


def with_earlier_receives(program: Iterable[Instruction]) -> list[Instruction]:
    """Move each receive back by a job, or by two to follow a send. For gloo's normal mode.

    gloo sends no data until it hears that the receive is posted. If it hears that late, the data
    waits for a thread that shares its core with the sender's next job. Posting holds up no other
    transfer on gloo, so this cannot deadlock.
    """
    moved: list[Instruction] = []
    place, sent = 0, False
    # What lies after `place` and may not be overtaken: jobs, and the peers of receives that stayed.
    between: set[Job | int] = set()
    for instruction in program:
        if isinstance(instruction, Job):
            if sent or len(between) > 1:
                place, between, sent = len(moved), set(), False
            between.add(instruction)
        elif receives := [part for part in instruction if isinstance(part, Receive)]:
            message, peer = receives[0].message, receives[0].peer
            # A gradient's shape is known only after its forward.
            forward = Job(message.target_stage, "F", message.micro_batch)
            if len(instruction) == 1 and between.isdisjoint((forward, peer)):
                moved.insert(place, instruction)
                place += 1
                continue
            between.update(receive.peer for receive in receives)
        else:
            sent = True
        moved.append(instruction)
    return moved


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
        self._strict = strict
        self._at_hand: dict[Message, Tree] = {}
        self._receives: dict[Message, Transfer] = {}
        self._sends: dict[Message, Transfer] = {}  # Posted since the last job.
        self._older_sends: dict[Message, Transfer] = {}
        self._job: Job | None = None

    def run(self, program: Sequence[Instruction]) -> None:
        # A label costs more than all else that the interpreter does for a job.
        run = self._run_labelled if torch._C._autograd._profiler_enabled() else self._worker.run
        transfer = self._exchange if self._strict else self._post
        for instruction in program:
            if isinstance(instruction, Job):
                self._run_job(instruction, run)
            else:
                transfer(instruction)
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
            self._at_hand[message] = output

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
        for transfer, future in zip(transfers, self._transport.post(*map(self._part, transfers))):
            pending = self._sends if isinstance(transfer, Send) else self._receives
            pending[transfer.message] = future

    def _exchange(self, transfers: Transfers) -> None:
        first, parts = transfers[0], map(self._part, transfers)
        self._mark("sending" if isinstance(first, Send) else "receiving", first.message)
        for transfer, received in zip(transfers, self._transport.exchange(*parts)):
            if isinstance(transfer, Receive):
                self._at_hand[transfer.message] = received

    def _part(self, transfer: Send | Receive) -> Outgoing | Incoming:
        peer, message = transfer.peer, transfer.message
        if isinstance(transfer, Send):
            return Outgoing(peer, self._at_hand.pop(message), message)
        return Incoming(peer, None if self._strict else self._worker.layout(message), message)
