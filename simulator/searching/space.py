"""The candidates of a search: every value of each key that the scenario leaves open.

A layout is a setup with everything chosen but the schedule, the stages per rank and the split.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import product
from math import isqrt, prod
from typing import Any

from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.wording import setting
from pipeloom.simulator.costs.prices import price
from pipeloom.simulator.planning.drafts import with_schedule
from pipeloom.simulator.schedules import AUTO, SCHEDULES, stages_per_rank
from pipeloom.simulator.schedules.stages import make_stages
from pipeloom.simulator.searching.question import Question
from pipeloom.simulator.spec.setup import Setup
from pipeloom.simulator.spec.setup_checks import check_setup

# Up to this many stages per rank are always tried; more only if they share the layers evenly.
_FEW_STAGES = 4
_SIZES_WITHOUT_BATCH = (1, 2, 4, 8, 16, 32)
_PAIRINGS = {"none": (), "paddle": ("paddle",), "best": ("best",), "any": ("best",)}
_SIMPLEST: dict[str, Any] = {
    "schedule": AUTO,
    "virtual_stages": 1,
    "layer_split": "even",
    "micro_batches": 1,
    "recompute_layers": None,
}


class Space:
    def __init__(self, question: Question) -> None:
        self.question = question
        self._base, self._fixed = question.base, question.fixed
        self._limits = question.framework
        self._refusal = ""
        self.clashes: dict[str, str] = {}  # Fixed keys that the framework sets otherwise, and why.

    def layouts(self) -> Iterator[Setup]:
        if self._base.costs is not None:  # Given times do not say what another layout would take.
            yield self._base
            return
        for degrees in self.degrees:
            for size, count in self.batches(degrees["dp"]):
                shaped = replace(self._base, micro_batch_size=size, micro_batches=count, **degrees)
                if any(self.plan(shaped, order) for order in self.orders(shaped)):
                    switches = self.switches(shaped)
                    for values in product(*switches.values()):
                        yield replace(shaped, **dict(zip(switches, values)))

    @cached_property
    def degrees(self) -> list[dict[str, Any]]:
        """The ways to share out the GPUs that the model allows."""
        gpus, found = self.question.gpus // self._base.cp, []
        for tp in self._values("tp", _divisors(gpus)):
            for pp in self._values("pp", _divisors(gpus // tp)):
                dp = self._fixed.get("dp", gpus // (tp * pp))
                if tp * pp * dp == gpus:
                    with self._noting_refusals():
                        check_setup(replace(self._base, tp=tp, pp=pp, dp=dp, **_SIMPLEST))
                        found.append({"tp": tp, "pp": pp, "dp": dp})
        return found

    def batches(self, dp: int) -> list[tuple[int, int]]:
        """Return the pairs of a micro-batch size and a number of micro-batches."""
        batch = self.question.global_batch_size
        if batch is None:
            sizes = self._values("micro_batch_size", _SIZES_WITHOUT_BATCH)
            return [(size, self._fixed["micro_batches"]) for size in sizes]
        found = [
            (size, count)
            for size in self._values("micro_batch_size", _divisors(batch))
            for count in self._values("micro_batches", [batch // (dp * size)])
            if dp * size * count == batch
        ]
        if not found:
            self._refusal = self._batch_refusal(batch, dp)
        return found

    def switches(self, setup: Setup) -> dict[str, Sequence[Any]]:
        """Return the values to try, the plainest first.

        Turning `p2p_overlap`, `dp_overlap` or `weight_grad` off never saves time or memory, nor
        does recomputing flash attention alone, and `paddle` never beats `best`. So
        those are left to the scenario or the framework.
        """
        sharded = setup.tp > 1
        selects = not setup.flash_attention or setup.framework.selective == "alternate_matmuls"
        # The pairs of `ep_overlap` hide the tensor-parallel collectives too.
        pairing = "none" if setup.ep_overlap else "any"
        if self._limits and not setup.ep_overlap:
            pairing = self._limits.framework.tp_pairing
        options: dict[str, Sequence[Any]] = {
            "recompute": ("none", *["selective"] * selects, "full"),
            "zero": (0, 1)[: 1 + (setup.dp * setup.cp > 1)],
            "sequence_parallel": (False, True)[: 1 + sharded],
            "tp_overlap": ("weight_grad", *(_PAIRINGS[pairing] if sharded else ())),
        }
        return {key: self._values(key, values) for key, values in options.items()}

    def transfers(self, layout: Setup) -> list[Setup]:
        """Return the layout with each value of `scatter_gather` that is the faster on some link."""
        matters = min(layout.tp, layout.pp) > 1 and not layout.sequence_parallel
        if "scatter_gather" in self._fixed or layout.costs is not None or not matters:
            return [layout]
        whole = replace(layout, scatter_gather=False)
        ring = make_stages((*range(layout.pp), 0), (1,) * (layout.pp + 1))
        times_ms = zip(*(price(setup, ring).transfer_ms for setup in (layout, whole)))
        faster = {whole_ms < scattered_ms for scattered_ms, whole_ms in times_ms}
        return [whole if choice else layout for choice in sorted(faster)]

    def orders(self, layout: Setup) -> list[tuple[str, int]]:
        """Return the pairs of a schedule and its stages per rank."""
        allowed = self._limits.framework.schedules if self._limits else None
        names: Sequence[str] = allowed or tuple(SCHEDULES)
        counts = self._stage_counts(layout)
        if "schedule" in self._fixed:
            names = [self._base.schedule]
        elif layout.pp == 1 and 1 in counts:  # With no pipeline, no order beats this one.
            return [("1F1B", 1)]
        found = [(name, n) for name in names for n in counts if n in stages_per_rank(name)]
        # `plan` says what is wrong with a fixed pair that cannot be.
        return found or [(names[0], counts[0])]

    def splits(self, layout: Setup) -> Sequence[Any]:
        if layout.costs is not None or layout.pp == 1:
            return [layout.layer_split]
        return self._values("layer_split", ("balanced", "even"))

    def plan(self, layout: Setup, order: tuple[str, int]) -> Setup | None:
        """Return the layout under a schedule, as the framework would run it, if it can be run."""
        with self._noting_refusals():
            return self._as_run(with_schedule(layout, *order))
        return None

    def emptiness(self) -> InputError:
        """Return the error for a space that turned out to hold no plan."""
        # A reason that came later is about a candidate that got further.
        return InputError(f"no plan uses exactly {self.question.gpus:,} GPUs: {self._refusal}")

    @contextmanager
    def _noting_refusals(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self._refusal = str(error)

    def _as_run(self, setup: Setup) -> Setup:
        if self._limits is None:
            return setup
        if reason := self._limits.refusal(setup):
            raise InputError(reason)
        for key, value, reason in self._limits.imposed(setup):
            if key in self._fixed:
                self.clashes[key] = why = f"{self._limits.title} {reason}"
                raise InputError(f"{why}. Use {setting(key, value)}, or leave it unset.")
            setup = replace(setup, **{key: value})
        return setup

    def _values(self, key: str, options: Sequence[Any]) -> Sequence[Any]:
        return [self._fixed[key]] if key in self._fixed else options

    def _stage_counts(self, layout: Setup) -> Sequence[int]:
        if "virtual_stages" in self._fixed:
            return [self._fixed["virtual_stages"]]
        for by_stage in (layout.layer_split, layout.recompute_layers):
            if isinstance(by_stage, tuple):
                return [max(1, len(by_stage) // layout.pp)]
        if layout.model is None or layout.costs is not None:
            return sorted({*range(1, _FEW_STAGES + 1), layout.virtual_stages})
        # The embedding and the head may each take a layer's place.
        layers, pp = layout.model.layers, layout.pp
        counts = range(1, max(1, (layers + 2) // pp) + 1)
        return [n for n in counts if n <= _FEW_STAGES or -layers % (n * pp) <= 2]

    def _batch_refusal(self, batch: int, dp: int) -> str:
        factors = {"dp": dp} | {
            key: self._fixed[key]
            for key in ("micro_batch_size", "micro_batches")
            if key in self._fixed
        }
        unit = prod(factors.values())
        arithmetic = " × ".join(f"{key} {value}" for key, value in factors.items())
        if len(factors) == 3:
            return f"global_batch_size {batch} is not {arithmetic} = {unit}."
        nearest = " or ".join(str(n * unit) for n in (batch // unit, batch // unit + 1) if n)
        return f"global_batch_size {batch} is not a multiple of {arithmetic}. Use {nearest}."


def _divisors(number: int) -> list[int]:
    small = [factor for factor in range(1, isqrt(number) + 1) if number % factor == 0]
    return sorted({*small, *(number // factor for factor in small)})
