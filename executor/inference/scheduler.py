"""Schedules forward passes over the stages, in an order of transfers that cannot deadlock.

At each tick at most one pass starts, and stage `s` runs it `s` ticks later. Within a tick the
stages go in order, each followed by the transfer of its output. Every rank runs its part of that
global order, so it completes even if every operation blocks, and each receive is posted early
enough to overlap with compute. Ticks are not barriers: a rank waits only for its receives.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import count, pairwise

import torch
from torch import Tensor

from pipeloom.executor.base.trees import TensorSpec
from pipeloom.executor.comm.faults import Activity, naming_faults
from pipeloom.executor.comm.groups import Groups
from pipeloom.executor.comm.transport import Incoming, Outgoing, Transport, Wire
from pipeloom.executor.models import Cache, TransformerStage
from pipeloom.simulator.plan.plan import Plan


@dataclass(eq=False)
class ForwardPass:
    """One micro-batch's forward through all stages. Every rank builds the same one."""

    name: str
    tokens: Tensor
    positions: Tensor | None
    mask: Tensor | None
    caches: Mapping[int, Cache]  # By stage. Empty for no cache.
    finish: Callable[[Tensor], Tensor | None]  # Takes the logits, on the last stage.
    # If set, `finish` gets only the last token's logits, and the tokens that it returns go to
    # every rank: the first stage embeds them, and the others must know which sequences end.
    samples: bool = False
    # By stage, a function that waits for its input. After the last stage, for the sampled tokens.
    inputs: dict[int, Callable[[], Tensor]] = field(default_factory=dict)


class PassScheduler:
    """All ranks construct it together. A single process has no `groups`."""

    def __init__(
        self,
        plan: Plan,
        stages: Mapping[int, TransformerStage],
        groups: Groups | None,
        strict: bool,
    ) -> None:
        self.stages, self.depth = stages, len(plan.stages)
        self.activity: Activity | None = None
        self._groups, self._strict, self._placement = groups, strict, plan.placement
        self._rank = groups.pp.position if groups else 0
        self._token_receivers = [
            rank for rank in range(plan.setup.pp) if rank != self._placement[-1]
        ]
        last = self.depth - 1
        self._involved_stages = sorted({last, *stages, *(index - 1 for index in stages if index)})
        self._sending: deque[tuple[int, Callable[[], Tensor]]] = deque()
        self._tick = 0
        self._stage = next(iter(stages.values()))
        if groups is not None:
            links = {ends for ends in pairwise(self._placement) if ends[0] != ends[1]}
            links |= {(self._placement[-1], rank) for rank in self._token_receivers}
            wire = Wire(groups, scatter_gather=plan.setup.scatter_gather)
            self._transport = Transport(groups, links, wire)

    @property
    def device(self) -> torch.device:
        return next(self._stage.parameters()).device

    def make_caches(self, batch: int, max_length: int) -> dict[int, Cache]:
        return {index: stage.make_cache(batch, max_length) for index, stage in self.stages.items()}

    def sampled_tokens(self, done: ForwardPass) -> Tensor:
        """Wait for the tokens of a pass that started at least `depth` ticks before the next."""
        return done.inputs.pop(self.depth)()

    def run(self, passes: Iterator[ForwardPass | None], max_lead: int) -> None:
        """Start one of `passes` per tick. A rank is at most `max_lead` ticks ahead of the next."""
        in_flight: dict[int, ForwardPass | None] = {}
        pulled, ended = 0, False
        with self._running():
            for self._tick in count():
                for index in self._involved_stages:
                    started = self._tick - index
                    # Fetched as late as possible, since that may wait for sampled tokens.
                    while pulled <= started and not ended:
                        try:
                            in_flight[pulled] = next(passes)
                            pulled += 1
                        except StopIteration:
                            ended = True
                    if current := in_flight.get(started):
                        self._run_stage(current, index)
                in_flight.pop(self._tick - self.depth + 1, None)
                if ended and not in_flight:
                    break
                self._await_sends(self._tick - max_lead)
            self._await_sends(self._tick)

    @contextmanager
    def _running(self) -> Iterator[None]:
        rank = str(self._groups or "rank 0")
        try:
            with naming_faults(rank, lambda: self.activity), torch.no_grad():
                yield
        finally:
            self.activity = None

    def _run_stage(self, current: ForwardPass, index: int) -> None:
        """Run the stage and send its output if it is on this rank, else post any receive."""
        is_last, source = index == self.depth - 1, self._placement[index]
        targets = [self._placement[index + 1]] if not is_last else []
        if is_last and current.samples:
            targets = [*self._token_receivers, source]
        what = f"the output of stage {index} for {current.name}"
        if source != self._rank:
            if self._rank in targets:
                spec = self._output_spec(current, is_last)
                current.inputs[index + 1] = self._post(Incoming(source, spec, what))
            return
        output = self._compute(current, index)
        for target in targets:
            assert output is not None
            if target == source:
                current.inputs[index + 1] = output.detach
            else:
                self._sending.append((self._tick, self._post(Outgoing(target, output, what))))

    def _compute(self, current: ForwardPass, index: int) -> Tensor | None:
        inputs = current.inputs.pop(index)() if index else current.tokens
        self.activity = Activity(f"running stage {index} on {current.name}")
        stage = self.stages[index]
        output: Tensor = stage(
            inputs,
            positions=current.positions,
            mask=current.mask,
            cache=current.caches.get(index),
            last_only=current.samples,
        )
        return current.finish(stage.whole_logits(output)) if stage.stage.has_head else output

    def _output_spec(self, current: ForwardPass, is_last: bool) -> TensorSpec:
        if is_last:
            return TensorSpec((len(current.tokens),), torch.long)
        stage = self._stage
        dtype = torch.float32 if stage.setup.fp32_residual else next(stage.parameters()).dtype
        return TensorSpec((*current.tokens.shape, stage.model.hidden), dtype)

    def _post(self, part: Outgoing | Incoming) -> Callable[[], Tensor]:
        """Start a transfer, and return a function that waits for it."""
        assert self._groups is not None and part.peer is not None
        verb = "sending" if isinstance(part, Outgoing) else "waiting for"
        activity = Activity(f"{verb} {part.identity}", (self._groups.pp.ranks[part.peer],))
        self.activity = activity
        if self._strict:
            (received,) = self._transport.exchange(part)
            return lambda: received
        (transfer,) = self._transport.post(part)
        return partial(self._wait, transfer.wait, activity)

    def _wait(self, wait: Callable[[], Tensor], activity: Activity) -> Tensor:
        self.activity = activity
        return wait()

    def _await_sends(self, up_to_tick: int) -> None:
        while self._sending and self._sending[0][0] <= up_to_tick:
            self._sending.popleft()[1]()
