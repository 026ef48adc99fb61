"""Tunes the greedy order's policies by hill climbing. It is seeded, so runs repeat."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from heapq import heappop, heappush
from itertools import accumulate
from math import inf
from random import Random
from statistics import fmean
from typing import NamedTuple

from pipeloom.simulator.planning.auto.greedy import Order, Policy, greedy_order
from pipeloom.simulator.planning.auto.problem import Problem
from pipeloom.simulator.planning.auto.tails import Depth, Tails, find_tails

_PATIENCE = 200  # Tries without a gain, after which the climb is over.


class _Params(NamedTuple):
    """One stage's settings. Times are in typical jobs, so that one step size suits them all."""

    forward_bias: float = 0.0
    weight_bias: float = 0.0
    waiting_bias: float = 0.0
    extra_life: float = 0.0  # Added to its activations' lifetime when the room is shared out.
    lent: float = 0.0  # The micro-batches of its share that it does not reserve.
    split_first: float = 0.0  # Backwards that are split although a whole one costs less.
    split_last: float = 0.0


def climb(problem: Problem) -> Iterator[Order | None]:
    """Yield after every try: its order if that is the fastest so far, or else None."""
    builder, rng = _Builder(problem), Random(0)
    starts = _starts(problem)
    best, best_ms, idle_tries = starts[0], inf, 0
    while idle_tries < _PATIENCE:
        params = starts.pop(0) if starts else _perturbed(best, builder.useful_params, rng)
        order = builder.build(params)
        if order is None:
            return
        gained = order.step_ms < best_ms * (1 - 1e-9)
        # Accepting ties gets the search across plateaus.
        if order.step_ms <= best_ms * (1 + 1e-9):
            best, best_ms = params, min(best_ms, order.step_ms)
        idle_tries = 0 if gained else idle_tries + 1
        yield order if gained else None


def _starts(problem: Problem) -> list[list[_Params]]:
    count, ranks = problem.micro_batches, len(problem.room_gib)
    always_split = [_Params(split_last=count) for _ in problem.stages]
    if all(stage.splits_for_free for stage in problem.stages):
        return [always_split]
    # A split pays where the pipeline drains, and more so the farther the gradient has to go.
    draining = [_Params(split_last=min(index, ranks)) for index in range(len(problem.stages))]
    both_ends = [params._replace(split_first=params.split_last / 2) for params in draining]
    return [both_ends, draining, always_split, [_Params() for _ in problem.stages]]


def _perturbed(params: list[_Params], names: Sequence[str], rng: Random) -> list[_Params]:
    """Change a few parameters, each on one stage, on a run of stages or on all of them."""
    params = params.copy()
    for _ in range(rng.randint(1, 3)):
        first, last = sorted(rng.randrange(len(params)) for _ in range(2))
        stages = rng.choice(([first], range(first, last + 1), range(len(params))))
        name, change = rng.choice(names), rng.gauss(0, rng.choice((0.5, 1, 3)))
        afresh = rng.random() < 0.3
        for stage in stages:
            value = 0.0 if afresh else getattr(params[stage], name)
            params[stage] = params[stage]._replace(**{name: value + change})
    return params


class _Builder:
    """Turns parameters into an order."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        stages = problem.stages
        self._job_ms = fmean(ms for stage in stages for ms in stage.least_ms) or 1.0
        trips = (
            stage.ms["F"] + stage.ms["I"] + 2 * stage.forward_delay_ms for stage in stages[::-1]
        )
        self._lives = [
            (trip_ms + stage.ms["W"]) / self._job_ms
            for stage, trip_ms in zip(stages, reversed(list(accumulate(trips))))
        ]
        self._tails = lru_cache(maxsize=4)(self._find_tails)
        self.useful_params = ["forward_bias", "weight_bias", "waiting_bias"]
        if len(stages) > len(problem.room_gib):
            self.useful_params += ["extra_life", "lent"]
        if not all(stage.splits_for_free for stage in stages):
            self.useful_params += ["split_first", "split_last"]

    def build(self, params: Sequence[_Params]) -> Order | None:
        shares = self._share_room(params)
        policies = list(map(self._policy, range(len(params)), params, shares))
        return greedy_order(self._problem, self._tails(shares), policies)

    def _policy(self, stage: int, params: _Params, share: int) -> Policy:
        count = self._problem.micro_batches
        whole = range(round(params.split_first), count - round(params.split_last))
        return Policy(
            reserved=max(1, share - max(0, round(params.lent))),
            whole=range(0) if self._problem.stages[stage].splits_for_free else whole,
            forward_bias_ms=params.forward_bias * self._job_ms,
            weight_bias_ms=params.weight_bias * self._job_ms,
            waiting_bias_ms=params.waiting_bias * self._job_ms,
        )

    def _share_room(self, params: Sequence[_Params]) -> tuple[int, ...]:
        """Give a rank's stages room for micro-batches, in proportion to how long they hold one."""
        problem = self._problem
        lives = [max(life + each.extra_life, 1.0) for life, each in zip(self._lives, params)]
        shares = [1] * len(lives)
        for rank, own in enumerate(problem.stages_on):
            sizes = {stage: problem.stages[stage].activation_gib for stage in own}
            room_gib = problem.safe_room_gib(rank) - sum(sizes.values())
            claims = sorted((1 / lives[stage], stage) for stage in own)
            while claims:
                _, stage = heappop(claims)
                if shares[stage] < problem.micro_batches and sizes[stage] <= room_gib:
                    shares[stage] += 1
                    room_gib -= sizes[stage]
                    heappush(claims, (shares[stage] / lives[stage], stage))
        return tuple(shares)

    def _find_tails(self, shares: tuple[int, ...]) -> Tails:
        problem, depths = self._problem, []
        for stage, share in zip(problem.stages, shares):
            held = problem.copies((share - 1) * stage.activation_gib, stage.least_weight_grad_gib)
            depths.append(Depth(share, min(max(held + 1, share), problem.micro_batches)))
        return find_tails(problem, depths)
