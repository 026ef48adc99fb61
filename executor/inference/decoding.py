"""The decode loop: each micro-batch makes one pass per token, until all its sequences end."""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from pipeloom.executor.inference.sampling import Sampling
from pipeloom.executor.inference.scheduler import ForwardPass, PassScheduler

Prompts = Mapping[int, Sequence[int]]  # Each prompt's tokens, by its number.


class DecodeOptions(NamedTuple):
    max_new_tokens: int
    sampling: Sampling
    end_tokens: Collection[int]
    on_token: Callable[[int, int], None] | None
    prompt_count: int  # A prompt with a higher number is a filler, and gets no tokens.
    # Takes whether this replica's micro-batch goes on, and returns whether any replica's does.
    any_replica: Callable[[bool], bool] = bool


def decode(
    scheduler: PassScheduler, prompts: Prompts, options: DecodeOptions, size: int, in_flight: int
) -> dict[int, list[int]]:
    """Return each prompt's new tokens, on every rank of the pipeline."""
    new: dict[int, list[int]] = {number: [] for number in prompts}
    waiting = deque(_micro_batches(prompts, size, in_flight))
    in_flight = min(in_flight, len(waiting))
    # At least one slot per stage, so that a micro-batch's tokens are back before its next pass.
    slots: list[_MicroBatch | None] = [None] * max(in_flight, scheduler.depth)

    def passes() -> Iterator[ForwardPass | None]:
        while waiting or any(slots):
            for index, batch in enumerate(slots):
                following = batch.next_pass() if batch else None
                if following is None:
                    batch = None
                    if waiting and index < in_flight:
                        batch = _MicroBatch(scheduler, options, waiting.popleft(), new)
                        following = batch.current
                    slots[index] = batch
                yield following

    scheduler.run(passes(), max_lead=len(slots))
    return new


def _micro_batches(prompts: Prompts, size: int, in_flight: int) -> Iterator[Prompts]:
    """Batch prompts of similar length, but only among those that are in flight together."""
    numbers, window = list(prompts), size * in_flight
    for first in range(0, len(numbers), window):
        by_length = sorted(numbers[first : first + window], key=lambda number: len(prompts[number]))
        for start in range(0, len(by_length), size):
            yield {number: prompts[number] for number in by_length[start : start + size]}


class _MicroBatch:
    """A sequence that has ended keeps its row until all have, and its tokens are dropped."""

    def __init__(
        self,
        scheduler: PassScheduler,
        options: DecodeOptions,
        prompts: Prompts,
        new: Mapping[int, list[int]],
    ) -> None:
        self._scheduler, self._options, self._new = scheduler, options, new
        self._numbers = list(prompts)
        self._unfinished = {number for number in prompts if number < options.prompt_count}
        self._generators = [options.sampling.generator_for(number) for number in prompts]
        self._generated = 0
        self._head = scheduler.stages.get(scheduler.depth - 1)
        longest = max(map(len, prompts.values()))
        self._caches = scheduler.make_caches(len(prompts), longest + options.max_new_tokens)
        # Padded on the left, so that every sequence's newest token is in the last column.
        rows = [[-1] * (longest - len(prompt)) + list(prompt) for prompt in prompts.values()]
        tokens = torch.tensor(rows, device=scheduler.device)
        is_padded = any(row[0] < 0 for row in rows)
        self.current = self._pass(tokens.clamp(min=0), tokens >= 0 if is_padded else None)

    def next_pass(self) -> ForwardPass | None:
        """Wait for the current pass's tokens. Return None once every sequence has ended."""
        tokens = self._scheduler.sampled_tokens(self.current)
        if self._head is None:
            self._record(tokens)
        if not self._options.any_replica(bool(self._unfinished)):
            self._caches.clear()
            return None
        self.current = self._pass(tokens.unsqueeze(1), None)
        return self.current

    def _pass(self, tokens: Tensor, mask: Tensor | None) -> ForwardPass:
        name = f"token {self._generated + 1} of prompt {self._numbers[0] + 1}'s micro-batch"
        return ForwardPass(name, tokens, None, mask, self._caches, self._sample, samples=True)

    def _sample(self, logits: Tensor) -> Tensor:
        assert self._head is not None
        sampling, peers = self._options.sampling, self._head.peers
        tokens = sampling.sample(logits[:, -1], self._generators)
        if peers.size > 1 and not sampling.is_greedy:  # CUDA's cumsum is not deterministic.
            dist.broadcast(tokens, group=peers.group, group_src=0)
        self._record(tokens, self._options.on_token if peers.rank == 0 else None)
        return tokens

    def _record(self, tokens: Tensor, on_token: Callable[[int, int], None] | None = None) -> None:
        self._generated += 1
        for number, token in zip(self._numbers, tokens.tolist()):
            if number not in self._unfinished:
                continue
            self._new[number].append(token)
            if token in self._options.end_tokens or self._generated == self._options.max_new_tokens:
                self._unfinished.remove(number)
            if on_token is not None:
                on_token(number, token)
