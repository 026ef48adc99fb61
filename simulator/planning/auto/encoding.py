"""The problem as a CP-SAT model.

CP-SAT counts in whole numbers. Times and sizes are rounded down, so every real order is one of
its solutions and its bound holds. Its orders must be checked under the real costs.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise
from math import floor, gcd, log10
from typing import NamedTuple

from ortools.sat.python import cp_model
from ortools.sat.python.cp_model import IntervalVar, IntVar, LinearExprT

from pipeloom.simulator.planning.auto.bounds import greatest_depths
from pipeloom.simulator.planning.auto.problem import Problem, StageWork
from pipeloom.simulator.schedules.jobs import Job, JobLists

_DIGITS = 7  # Of the step's time, and of a rank's room.


class _Unit(NamedTuple):
    size: float

    @classmethod
    def dividing(cls, amounts: Iterable[float], total: float) -> "_Unit":
        """Return the largest unit that loses nothing within the digits that we keep of `total`."""
        finest = cls(10.0 ** (floor(log10(total)) + 1 - _DIGITS))
        return cls(finest.size * (gcd(*map(finest.count, amounts)) or 1))

    def count(self, amount: float) -> int:
        return floor(amount / self.size + 1e-7)


class _Span(NamedTuple):
    start: LinearExprT
    end: LinearExprT
    interval: IntervalVar


class _Passes(NamedTuple):
    """One micro-batch at one stage."""

    forward: _Span
    backward: _Span  # B, or else I.
    weight: _Span  # Absent after B, when it ends together with that.
    whole: IntVar | bool


class Encoding:
    def __init__(self, problem: Problem, lower_ms: float, upper_ms: float) -> None:
        self._problem = problem
        times = [ms for s in problem.stages for ms in (*s.ms.values(), s.forward_delay_ms)]
        self.time = _Unit.dividing([*times, *problem.closing_ms], upper_ms)
        self._horizon = self.time.count(upper_ms) + 1
        self.model = model = cp_model.CpModel()
        self._passes = [
            [self._new_passes(stage) for _ in range(problem.micro_batches)]
            for stage in problem.stages
        ]
        self._keep_micro_batch_order()
        self._pass_messages()
        step = model.new_int_var(self.time.count(min(lower_ms, upper_ms)), self._horizon, "")
        for rank, own in enumerate(problem.stages_on):
            passes = [each for stage in own for each in self._passes[stage]]
            model.add_no_overlap(
                job.interval
                for each in passes
                for job in (each.forward, each.backward, each.weight)
            )
            for each in passes:
                model.add(step >= each.weight.end + self.time.count(problem.closing_ms[rank]))
            self._limit_memory(rank)
        model.minimize(step)

    def held_to(self, jobs: JobLists) -> cp_model.CpModel:
        """Return a copy, with the same variables, that allows only this order."""
        held = self.model.clone()
        for listed in jobs:
            spans = []
            for stage, kind, micro_batch in listed:
                forward, backward, weight, whole = self._passes[stage][micro_batch]
                work = self._problem.stages[stage]
                if kind in "BI" and not work.splits_for_free:
                    held.add(whole == int(kind == "B"))
                as_halves = [backward, weight] if work.splits_for_free else [backward]
                spans += {"F": [forward], "I": [backward], "W": [weight], "B": as_halves}[kind]
            for earlier, later in pairwise(spans):
                held.add(later.start >= earlier.end)
        return held

    def order(self, solver: cp_model.CpSolver) -> list[list[Job]]:
        def moment(job: Job, span: _Span) -> tuple[int, ...]:
            # Jobs that take no time come in the order of their dependencies.
            turn = job.stage if job.kind == "F" else 2 * len(self._passes) - job.stage
            start, end = solver.value(span.start), solver.value(span.end)
            return start, end, job.micro_batch, turn

        spans: list[dict[Job, _Span]] = [{} for _ in self._problem.room_gib]
        for stage, work in enumerate(self._problem.stages):
            for k, each in enumerate(self._passes[stage]):
                own = spans[work.rank]
                own[Job(stage, "F", k)] = each.forward
                if solver.boolean_value(each.whole):
                    own[Job(stage, "B", k)] = each.backward
                else:
                    own[Job(stage, "I", k)], own[Job(stage, "W", k)] = each.backward, each.weight
        return [[job for job, _ in sorted(own.items(), key=lambda i: moment(*i))] for own in spans]

    def _new_passes(self, stage: StageWork) -> _Passes:
        model, forward = self.model, self._new_span(stage.ms["F"])
        if stage.splits_for_free:
            backward, weight = self._new_span(stage.ms["I"]), self._new_span(stage.ms["W"])
            self._follow(forward, backward)
            self._follow(backward, weight)
            return _Passes(forward, backward, weight, False)
        time = {kind: self.time.count(ms) for kind, ms in stage.ms.items()}
        whole, end = model.new_bool_var(""), self._new_moment()
        size = time["I"] + (time["B"] - time["I"]) * whole
        backward = self._between(self._new_moment(), self._new_moment(), size)
        start = end - time["W"]
        optional = model.new_optional_fixed_size_interval_var(start, time["W"], ~whole, "")
        weight = _Span(start, end, optional)
        self._follow(forward, backward)
        model.add(end == backward.end).only_enforce_if(whole)
        model.add(weight.start >= backward.end).only_enforce_if(~whole)
        return _Passes(forward, backward, weight, whole)

    def _keep_micro_batch_order(self) -> None:
        problem = self._problem
        for stage, passes, depth in zip(problem.stages, self._passes, greatest_depths(problem)):
            for earlier, later in pairwise(passes):
                self._follow(earlier.forward, later.forward)
                self._follow(earlier.backward, later.backward)
            for earlier, later in zip(passes, passes[depth.before_input :]):
                self._follow(earlier.backward, later.forward)
            if stage.splits_for_free:  # Otherwise a whole backward may overtake a held W.
                for earlier, later in pairwise(passes):
                    self._follow(earlier.weight, later.weight)
                for earlier, later in zip(passes, passes[depth.before_weight :]):
                    self._follow(earlier.weight, later.forward)

    def _pass_messages(self) -> None:
        links: dict[tuple[int, int], list[_Span]] = defaultdict(list)
        boundaries = zip(pairwise(self._problem.stages), pairwise(self._passes))
        for (here, there), (near, far) in boundaries:
            ms = here.forward_delay_ms
            routes = [
                ((here.rank, there.rank), [(a.forward, b.forward) for a, b in zip(near, far)]),
                ((there.rank, here.rank), [(b.backward, a.backward) for a, b in zip(near, far)]),
            ]
            for link, messages in routes:
                queues = self._may_queue(link[0])
                for source, target in messages:
                    if queues:
                        links[link].append(transfer := self._new_span(ms))
                        self._follow(source, transfer)
                        self._follow(transfer, target)
                    else:
                        self._follow(source, target, ms)
        for transfers in links.values():
            self.model.add_no_overlap(transfer.interval for transfer in transfers)

    def _may_queue(self, rank: int) -> bool:
        """Whether the rank can make a message in less time than it takes to send one."""
        stages = [self._problem.stages[stage] for stage in self._problem.stages_on[rank]]
        longest_ms = max(max(each.forward_delay_ms, each.backward_delay_ms) for each in stages)
        shortest_ms = min(min(each.least_ms[:2]) for each in stages)
        return self._problem.links_queue and longest_ms > shortest_ms

    def _limit_memory(self, rank: int) -> None:
        problem = self._problem
        stages = {index: problem.stages[index] for index in problem.stages_on[rank]}
        most_gib = sum(max(each.activation_gib, each.weight_grad_gib) for each in stages.values())
        workspace_gib = max(max(each.workspace_gib.values()) for each in stages.values())
        if problem.micro_batches * most_gib + workspace_gib <= problem.room_gib[rank]:
            return
        if len(stages) == 1 and all(map(_depth_says_it_all, stages.values())):
            return
        sizes = [
            gib
            for stage in stages.values()
            for gib in (stage.activation_gib, stage.weight_grad_gib, *stage.workspace_gib.values())
        ]
        unit = _Unit.dividing(sizes, max(problem.room_gib[rank], *sizes))
        held = [
            holding
            for index, stage in stages.items()
            for passes in self._passes[index]
            for holding in self._holdings(stage, passes, unit)
        ]
        intervals, demands = [span.interval for span, _ in held], [demand for _, demand in held]
        self.model.add_cumulative(intervals, demands, unit.count(problem.room_gib[rank]))

    def _holdings(
        self, stage: StageWork, passes: _Passes, unit: _Unit
    ) -> Iterator[tuple[_Span, LinearExprT]]:
        """Yield each span in which a micro-batch holds memory, and how much."""
        forward, backward, weight, whole = passes
        activation, kept = unit.count(stage.activation_gib), unit.count(stage.weight_grad_gib)
        if activation == kept:
            yield self._between(forward.start, weight.end), activation
        else:
            yield self._between(forward.start, backward.end), activation
            yield self._between(backward.end, weight.end), kept
        workspace = {kind: unit.count(gib) for kind, gib in stage.workspace_gib.items()}
        if any(workspace.values()):
            yield forward, workspace["F"]
            yield backward, workspace["I"] + (workspace["B"] - workspace["I"]) * whole
            yield weight, workspace["W"]

    def _new_moment(self) -> IntVar:
        return self.model.new_int_var(0, self._horizon, "")

    def _new_span(self, ms: float) -> _Span:
        start, size = self._new_moment(), self.time.count(ms)
        return _Span(start, start + size, self.model.new_fixed_size_interval_var(start, size, ""))

    def _between(
        self, start: LinearExprT, end: LinearExprT, size: LinearExprT | None = None
    ) -> _Span:
        size = self._new_moment() if size is None else size
        return _Span(start, end, self.model.new_interval_var(start, size, end, ""))

    def _follow(self, earlier: _Span, later: _Span, delay_ms: float = 0.0) -> None:
        self.model.add(later.start >= earlier.end + self.time.count(delay_ms))


def _depth_says_it_all(stage: StageWork) -> bool:
    """Whether a stage that has a rank to itself fits if each forward follows an earlier W."""
    same_size = stage.activation_gib == stage.weight_grad_gib
    return stage.splits_for_free and same_size and not any(stage.workspace_gib.values())
