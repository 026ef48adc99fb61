"""Why one plan is slower or larger than another, part by part."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pipeloom.simulator.base.schema import input_errors
from pipeloom.simulator.base.wording import duration, memory, percent
from pipeloom.simulator.engine.memory import held_gib, resident_gib
from pipeloom.simulator.plan.plan import Plan
from pipeloom.simulator.results.result import Result, simulate
from pipeloom.simulator.results.summary import part_label
from pipeloom.simulator.spec.scenario import Scenario

_ROUNDING = 1e-9
_NAMED_SHARE = 0.2  # A second cause is named if it is at least this share of the first.


@dataclass(frozen=True)
class Diff:
    """Two results. Every difference is `b` minus `a`."""

    a: Result
    b: Result
    changes: dict[str, dict[str, Any]]  # {key: {"a": value, "b": value}}, for keys that were set.
    implied: dict[str, dict[str, Any]]  # The same for defaults that follow from those.

    @property
    def step_ms(self) -> float:
        return self.b.step_ms - self.a.step_ms

    @property
    def parts_ms(self) -> dict[str, float]:
        """By part of `breakdown_ms`. They sum to `step_ms`."""
        return _minus(self.b.breakdown_ms, self.a.breakdown_ms)

    @cached_property
    def memory_gib(self) -> dict[str, dict[str, float]]:
        """For `a` and for `b`: the parts of the fullest rank's peak."""
        return {"a": _peak_parts(self.a), "b": _peak_parts(self.b)}

    @property
    def peak_gib(self) -> float:
        return max(self.b.peak_memory_gib) - max(self.a.peak_memory_gib)

    @property
    def parts_gib(self) -> dict[str, float]:
        """By part of the fullest rank's peak. They sum to `peak_gib`."""
        return _minus(self.memory_gib["b"], self.memory_gib["a"])

    @property
    def notes(self) -> list[str]:
        """What makes the two steps unequal work, and each result's own notes."""
        notes, (a, b) = [], (self.a.setup, self.b.setup)
        tokens = [setup.global_batch_size * setup.seq_len for setup in (a, b)]
        if tokens[0] != tokens[1] and self.a.tokens_per_s and self.b.tokens_per_s:
            notes.append(
                f"A step is {tokens[0]:,} tokens in A and {tokens[1]:,} in B, so compare tokens "
                f"per second: {self.a.tokens_per_s:,.0f} and {self.b.tokens_per_s:,.0f}."
            )
        elif tokens[0] != tokens[1]:
            sequences = f"{a.global_batch_size:,} sequences in A and {b.global_batch_size:,} in B"
            notes.append(f"The steps are not the same work: {sequences}.")
        if a.gpus != b.gpus:
            notes.append(f"The GPUs differ: {a.gpus:,} in A and {b.gpus:,} in B.")
        for name, result in (("A", self.a), ("B", self.b)):
            notes += [f"{name}: {note}" for note in result.notes]
        return notes

    @property
    def verdict(self) -> str:
        """The difference in time and in memory, each with its main causes."""
        time = "B takes the same time as A"
        if abs(self.step_ms) > _ROUNDING * self.a.step_ms:
            share = f" ({percent(abs(self.step_ms) / self.a.step_ms)})" if self.a.step_ms else ""
            way = "slower" if self.step_ms > 0 else "faster"
            time = (
                f"B is {duration(abs(self.step_ms))} a step {way}{share}: "
                f"{_causes(self.parts_ms, duration)}"
            )
        size = "It needs the same memory"
        if abs(self.peak_gib) > _ROUNDING:
            size = (
                f"It needs {memory(abs(self.peak_gib))} {'more' if self.peak_gib > 0 else 'less'} "
                f"memory: {_causes(self.parts_gib, memory)}"
            )
        words = {"safe": "is safe", "tight": "is tight", "no": "does not fit"}
        if self.a.fit == self.b.fit == "safe":
            return f"{time}. {size}."
        return f"{time}. {size}. A {words[self.a.fit]}, and B {words[self.b.fit]}."

    def to_dict(self) -> dict[str, Any]:
        """Return what `pipeloom diff --json` prints."""
        results = {"a": self.a, "b": self.b}
        return {name: getattr(self, name) for name in _FIGURES} | {
            name: result.to_dict(jobs=False, remedy=False) for name, result in results.items()
        }


_FIGURES = (
    *("verdict", "changes", "implied", "step_ms", "parts_ms"),
    *("peak_gib", "parts_gib", "memory_gib", "notes"),
)


def diff(a: Plan | Scenario | Result, b: Plan | Scenario | Result) -> Diff:
    """Explain `b`'s step time and memory against `a`'s."""
    with input_errors("A"):
        first = a if isinstance(a, Result) else simulate(a)
    with input_errors("B"):
        second = b if isinstance(b, Result) else simulate(b)
    before, after = _settings(first), _settings(second)
    # A saved plan lists the split that its scenario's rule gave.
    is_listed = any(isinstance(keys["layer_split"], list) for keys in (before, after))
    if is_listed and first.layer_split == second.layer_split:
        before["layer_split"] = after["layer_split"]
    given = {
        key
        for side in (a, b)
        for key in (side if isinstance(side, Scenario) else side.scenario).model_fields_set
    }
    differing = {
        key: {"a": before[key], "b": after[key]} for key in before if before[key] != after[key]
    }
    changes = {key: values for key, values in differing.items() if key in given}
    return Diff(first, second, changes, {k: v for k, v in differing.items() if k not in given})


def _settings(result: Result) -> dict[str, Any]:
    keys = result.setup.to_scenario().model_dump(mode="json")
    return keys | {"global_batch_size": result.setup.global_batch_size}


def _minus(b: Mapping[str, float], a: Mapping[str, float]) -> dict[str, float]:
    return {name: b.get(name, 0.0) - a.get(name, 0.0) for name in {**a, **b}}


def _peak_parts(result: Result) -> dict[str, float]:
    """Return what the fullest rank holds during the job in which it peaks."""
    peaks, draft = result.peak_memory_gib, result.draft
    rank = peaks.index(max(peaks))
    before_gib = always_gib = resident_gib(draft, rank)
    peak_gib = saved_gib = always_gib
    for during_gib, after_gib in held_gib(draft, rank):
        if during_gib > peak_gib:
            peak_gib, saved_gib = during_gib, max(before_gib, after_gib)
        before_gib = after_gib
    passing = {"activations": saved_gib - always_gib, "workspace": peak_gib - saved_gib}
    return {**draft.costs.ranks[rank].resident_gib, **passing}


def _causes(parts: Mapping[str, float], unit: Callable[[float], str]) -> str:
    """Name the largest parts that go the way of the total, and the largest that goes against it."""
    sign = 1 if sum(parts.values()) > 0 else -1
    first, *others = sorted(parts, key=lambda name: -sign * parts[name])
    notable = [name for name in others if abs(parts[name]) >= _NAMED_SHARE * abs(parts[first])]
    along = [first, *[name for name in notable if sign * parts[name] > 0][:2]]
    against = [name for name in notable if sign * parts[name] < 0][-1:]
    words = [f"{part_label(name)} {signed(parts[name], unit)}" for name in along + against]
    return ", ".join(words)


def signed(value: float, unit: Callable[[float], str]) -> str:
    return f"{'−' if value < 0 else '+'}{unit(abs(value))}"
