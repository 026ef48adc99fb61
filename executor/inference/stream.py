"""Streams passes through the stages, in an order of transfers that cannot deadlock.

Count time in ticks. At most one pass enters at each, and stage `s` runs it `s` ticks later. Within
a tick the stages go in order, each followed by the transfer of its output. Every rank runs its part
of that one order, so it completes even when every operation blocks, and a receive is posted before
the job that runs while its message is made. Ticks are no barriers: a rank waits only for messages.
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
class Pass:
    """One micro-batch's way through all stages. Every rank describes it alike."""

    name: str
    tokens: Tensor
    positions: Tensor | None
    mask: Tensor | None
    caches: Mapping[int, Cache]  # By stage. Empty for no cache.
    finish: Callable[[Tensor], Tensor | None]  # Takes the logits, on the last stage.
    # If set, `finish` gets only the last token's logits, and the tokens that it returns go to
    # every rank: the first stage embeds them, and the others must know if the sequences go on.
    chooses: bool = False
    # Waits for what the stage before a stage made. After the last stage, that is the tokens.
    inputs: dict[int, Callable[[], Tensor]] = field(default_factory=dict)


class Stream:
    """Every rank of the world makes one together. A process that is alone has no `groups`."""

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
        self._listeners = [rank for rank in range(plan.setup.pp) if rank != self._placement[-1]]
        last = self.depth - 1
        self._watched = sorted({last, *stages, *(index - 1 for index in stages if index)})
        self._sending: deque[tuple[int, Callable[[], Tensor]]] = deque()
        self._tick = 0
        self._stage = next(iter(stages.values()))
        if groups is not None:
            links = {ends for ends in pairwise(self._placement) if ends[0] != ends[1]}
            links |= {(self._placement[-1], rank) for rank in self._listeners}
            wire = Wire(groups, scatter_gather=plan.setup.scatter_gather)
            self._transport = Transport(groups, links, wire)

    @property
    def device(self) -> torch.device:
        return next(self._stage.parameters()).device

    def make_caches(self, batch: int, max_length: int) -> dict[int, Cache]:
        return {index: stage.make_cache(batch, max_length) for index, stage in self.stages.items()}

    def chosen(self, done: Pass) -> Tensor:
        """Wait for the tokens of a pass that entered at least `depth` ticks before the next."""
        return done.inputs.pop(self.depth)()

    def run(self, entering: Iterator[Pass | None], lead: int) -> None:
        """`entering` gives each tick's pass. A rank runs at most `lead` ticks ahead of the next."""
        under_way: dict[int, Pass | None] = {}
        pulled, ended = 0, False
        with self._running():
            for self._tick in count():
                for index in self._watched:
                    entered = self._tick - index
                    # Asked for only now, since the answer may wait for tokens.
                    while pulled <= entered and not ended:
                        try:
                            under_way[pulled] = next(entering)
                            pulled += 1
                        except StopIteration:
                            ended = True
                    if current := under_way.get(entered):
                        self._visit(current, index)
                under_way.pop(self._tick - self.depth + 1, None)
                if ended and not under_way:
                    break
                self._await_sends(self._tick - lead)
            self._await_sends(self._tick)

    @contextmanager
    def _running(self) -> Iterator[None]:
        rank = str(self._groups or "rank 0")
        try:
            with naming_faults(rank, lambda: self.activity), torch.no_grad():
                yield
        finally:
            self.activity = None

    def _visit(self, current: Pass, index: int) -> None:
        """Take this rank's part in one stage's job, and in the transfer of its output."""
        is_last, source = index == self.depth - 1, self._placement[index]
        targets = [self._placement[index + 1]] if not is_last else []
        if is_last and current.chooses:
            targets = [*self._listeners, source]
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

    def _compute(self, current: Pass, index: int) -> Tensor | None:
        inputs = current.inputs.pop(index)() if index else current.tokens
        self.activity = Activity(f"running stage {index} on {current.name}")
        stage = self.stages[index]
        output: Tensor = stage(
            inputs,
            positions=current.positions,
            mask=current.mask,
            cache=current.caches.get(index),
            last_only=current.chooses,
        )
        return current.finish(stage.whole_logits(output)) if stage.stage.has_head else output

    def _output_spec(self, current: Pass, is_last: bool) -> TensorSpec:
        if is_last:
            return TensorSpec((len(current.tokens),), torch.long)
        stage = self._stage
        dtype = torch.float32 if stage.setup.fp32_residual else next(stage.parameters()).dtype
        return TensorSpec((*current.tokens.shape, stage.model.hidden), dtype)

    def _post(self, part: Outgoing | Incoming) -> Callable[[], Tensor]:
        """Start a transfer, and return what waits for it."""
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
