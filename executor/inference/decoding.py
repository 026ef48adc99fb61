"""Generation: micro-batches go round the pipeline, a token at a time, until their sequences end."""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from pipeloom.executor.inference.sampling import Sampling
from pipeloom.executor.inference.stream import Pass, Stream

Prompts = Mapping[int, Sequence[int]]  # Each prompt's tokens, by its number.


class Rules(NamedTuple):
    max_new_tokens: int
    sampling: Sampling
    end_tokens: Collection[int]
    on_token: Callable[[int, int], None] | None


def decode(
    stream: Stream, prompts: Prompts, rules: Rules, size: int, in_flight: int
) -> dict[int, list[int]]:
    """Return each prompt's new tokens, on every rank of the pipeline."""
    new: dict[int, list[int]] = {number: [] for number in prompts}
    waiting = deque(_micro_batches(prompts, size, in_flight))
    in_flight = min(in_flight, len(waiting))
    # A micro-batch's turn comes again once its tokens are back.
    slots: list[_MicroBatch | None] = [None] * max(in_flight, stream.depth)

    def entering() -> Iterator[Pass | None]:
        while waiting or any(slots):
            for index, batch in enumerate(slots):
                following = batch.next_pass() if batch else None
                if following is None:
                    batch = None
                    if waiting and index < in_flight:
                        batch = _MicroBatch(stream, rules, waiting.popleft(), new)
                        following = batch.current
                    slots[index] = batch
                yield following

    stream.run(entering(), lead=len(slots))
    return new


def _micro_batches(prompts: Prompts, size: int, in_flight: int) -> Iterator[Prompts]:
    """Put prompts of like length together, but only among those that are in flight together."""
    numbers, window = list(prompts), size * in_flight
    for first in range(0, len(numbers), window):
        alike = sorted(numbers[first : first + window], key=lambda number: len(prompts[number]))
        for start in range(0, len(alike), size):
            yield {number: prompts[number] for number in alike[start : start + size]}


class _MicroBatch:
    """A sequence that has ended keeps its row until all have, and its tokens are dropped."""

    def __init__(
        self, stream: Stream, rules: Rules, prompts: Prompts, new: Mapping[int, list[int]]
    ) -> None:
        self._stream, self._rules, self._new = stream, rules, new
        self._numbers = list(prompts)
        self._going = set(prompts)
        self._draws = [rules.sampling.draws_for(number) for number in prompts]
        self._chosen = 0
        self._head = stream.stages.get(stream.depth - 1)
        longest = max(map(len, prompts.values()))
        self._caches = stream.make_caches(len(prompts), longest + rules.max_new_tokens)
        # Padded on the left, so that every sequence's newest token is in the last column.
        rows = [[-1] * (longest - len(prompt)) + list(prompt) for prompt in prompts.values()]
        tokens = torch.tensor(rows, device=stream.device)
        is_padded = any(row[0] < 0 for row in rows)
        self.current = self._pass(tokens.clamp(min=0), tokens >= 0 if is_padded else None)

    def next_pass(self) -> Pass | None:
        """Wait for the current pass's tokens. Return None once every sequence has ended."""
        tokens = self._stream.chosen(self.current)
        if self._head is None:
            self._record(tokens)
        if not self._going:
            self._caches.clear()
            return None
        self.current = self._pass(tokens.unsqueeze(1), None)
        return self.current

    def _pass(self, tokens: Tensor, mask: Tensor | None) -> Pass:
        name = f"token {self._chosen + 1} of prompt {self._numbers[0] + 1}'s micro-batch"
        return Pass(name, tokens, None, mask, self._caches, self._choose, chooses=True)

    def _choose(self, logits: Tensor) -> Tensor:
        assert self._head is not None
        sampling, peers = self._rules.sampling, self._head.peers
        tokens = sampling.choose(logits[:, -1], self._draws)
        if peers.size > 1 and not sampling.is_greedy:  # CUDA's running sums are not repeatable.
            dist.broadcast(tokens, group=peers.group, group_src=0)
        self._record(tokens, self._rules.on_token if peers.rank == 0 else None)
        return tokens

    def _record(self, tokens: Tensor, tell: Callable[[int, int], None] | None = None) -> None:
        self._chosen += 1
        for number, token in zip(self._numbers, tokens.tolist()):
            if number not in self._going:
                continue
            self._new[number].append(token)
            if token in self._rules.end_tokens or self._chosen == self._rules.max_new_tokens:
                self._going.remove(number)
            if tell is not None:
                tell(number, token)
