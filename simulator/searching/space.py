"""The candidates of a search: every value of each key that the scenario leaves open.

A layout is a setup with everything chosen but the schedule, the stages per rank and the split.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import product
from math import isqrt, lcm, prod
from typing import Any

from pipeloom.simulator.costs.pricing import price
from pipeloom.simulator.drafting import with_schedule
from pipeloom.simulator.errors import InputError, LimitError
from pipeloom.simulator.formats.frameworks import Framework
from pipeloom.simulator.formats.torch_csv import is_csv_name
from pipeloom.simulator.limits import MAX_GPUS
from pipeloom.simulator.resolving import resolve
from pipeloom.simulator.scenario import Scenario
from pipeloom.simulator.schedules import AUTO, SCHEDULES, stages_per_rank
from pipeloom.simulator.setup import Setup
from pipeloom.simulator.setup_checks import check_setup
from pipeloom.simulator.stages import make_stages

# Up to this many stages per rank are always tried; more only if they share the layers evenly.
_FEW_STAGES = 4
_SIZES_WITHOUT_BATCH = (1, 2, 4, 8, 16, 32)
_USUAL_TOKENS_PER_STEP = 1 << 22


class Space:
    def __init__(self, scenario: Scenario, gpus: int | None, framework: Framework | None) -> None:
        self.framework = framework
        self.fixed = {key: getattr(scenario, key) for key in scenario.model_fields_set}
        self.notes: list[str] = []
        self._refusal = ""
        self.gpus = _checked_gpus(scenario, gpus)
        self.base = _base(scenario, self.gpus)
        self.wants_auto = "schedule" in self.fixed and self.base.schedule == AUTO
        if self.wants_auto:
            if framework and (reason := framework.refusal(self.base)):
                raise InputError(reason, "schedule")
            # Auto takes too long to try everywhere, so the named schedules find it a layout.
            del self.fixed["schedule"]
        if self.base.own_jobs is not None:
            in_file = ("pp", "virtual_stages", "micro_batches")
            self.fixed |= {key: getattr(self.base, key) for key in in_file}
        self._batch = self._global_batch()

    def layouts(self) -> Iterator[Setup]:
        if self.base.costs is not None:  # Given times do not say what another layout would take.
            yield self.base
            return
        for degrees in self.degrees:
            for size, count in self.batches(degrees["dp"]):
                shaped = replace(self.base, micro_batch_size=size, micro_batches=count, **degrees)  # type: ignore[arg-type]
                if any(self.plan(shaped, order) for order in self.orders(shaped)):
                    switches = self.switches(shaped)
                    for values in product(*switches.values()):
                        yield replace(shaped, **dict(zip(switches, values)))

    @cached_property
    def degrees(self) -> list[dict[str, int]]:
        """The ways to share out the GPUs that the model allows."""
        simplest = {
            "schedule": AUTO,
            "virtual_stages": 1,
            "layer_split": "even",
            "micro_batches": 1,
        }
        found = []
        for tp in self._values("tp", _divisors(self.gpus)):
            for pp in self._values("pp", _divisors(self.gpus // tp)):
                sizes = {"tp": tp, "pp": pp, "dp": self.gpus // (tp * pp)}
                if prod(sizes.values()) == self.gpus and sizes["dp"] in self._values(
                    "dp", [sizes["dp"]]
                ):
                    with self._noting_refusals():
                        check_setup(replace(self.base, **sizes, **simplest))  # type: ignore[arg-type]
                        found.append(sizes)
        return found

    def batches(self, dp: int) -> list[tuple[int, int]]:
        """Return the pairs of a micro-batch size and a number of micro-batches."""
        if self._batch is None:
            sizes = self._values("micro_batch_size", _SIZES_WITHOUT_BATCH)
            return [(size, self.fixed["micro_batches"]) for size in sizes]
        sizes = self._values("micro_batch_size", _divisors(self._batch))
        counts = ((size, self._batch / (dp * size)) for size in sizes)
        found = [
            (size, int(n)) for size, n in counts if self.fixed.get("micro_batches", int(n)) == n
        ]
        if not found:
            self._refusal = (
                f"global_batch_size {self._batch} is not dp {dp} × micro_batch_size × "
                "micro_batches for any values that the scenario allows."
            )
        return found

    def switches(self, setup: Setup) -> dict[str, Sequence[Any]]:
        """Return the values to try, the plainest first.

        Turning `p2p_overlap`, `dp_overlap` or `weight_grad` off never saves time or memory, nor
        does selective recomputation under flash attention, and `paddle` never beats `best`. So
        those are left to the scenario or the framework.
        """
        sharded = setup.tp > 1
        pairing = self.framework.pairing if self.framework else "best"
        options: dict[str, Sequence[Any]] = {
            "recompute": ("none", *["selective"] * (not setup.flash_attention), "full"),
            "zero": (0, 1)[: 1 + (setup.dp > 1)],
            "sequence_parallel": (False, True)[: 1 + sharded],
            "tp_overlap": ("weight_grad", pairing)[: 1 + (sharded and pairing is not None)],
        }
        return {key: self._values(key, values) for key, values in options.items()}

    def transfers(self, layout: Setup) -> list[Setup]:
        """Return the layout with each value of `scatter_gather` that is the faster on some link."""
        matters = min(layout.tp, layout.pp) > 1 and not layout.sequence_parallel
        if "scatter_gather" in self.fixed or layout.costs is not None or not matters:
            return [layout]
        whole = replace(layout, scatter_gather=False)
        ring = make_stages((*range(layout.pp), 0), (1,) * (layout.pp + 1))
        times_ms = zip(*(price(setup, ring).transfer_ms for setup in (layout, whole)))
        faster = {whole_ms < scattered_ms for scattered_ms, whole_ms in times_ms}
        return [whole if choice else layout for choice in sorted(faster)]

    def orders(self, layout: Setup) -> list[tuple[str, int]]:
        """Return the pairs of a schedule and its stages per rank."""
        names: Sequence[str] = (self.framework and self.framework.schedules) or tuple(SCHEDULES)
        counts = self._stage_counts(layout)
        if "schedule" in self.fixed:
            names = [self.base.schedule]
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
        return InputError(f"no plan uses exactly {self.gpus:,} GPUs: {self._refusal}")

    @contextmanager
    def _noting_refusals(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self._refusal = str(error)

    def _as_run(self, setup: Setup) -> Setup:
        if self.framework is None:
            return setup
        if reason := self.framework.refusal(setup):
            raise InputError(reason)
        for key, value, reason in self.framework.imposed(setup):
            if key in self.fixed:
                raise InputError(f"{self.framework.title} {reason}. Leave {key} unset.")
            setup = replace(setup, **{key: value})  # type: ignore[arg-type]
        return setup

    def _values(self, key: str, options: Sequence[Any]) -> Sequence[Any]:
        return [self.fixed[key]] if key in self.fixed else options

    def _stage_counts(self, layout: Setup) -> Sequence[int]:
        if "virtual_stages" in self.fixed:
            return [self.fixed["virtual_stages"]]
        if isinstance(layout.layer_split, tuple):
            return [max(1, len(layout.layer_split) // layout.pp)]
        if layout.model is None or layout.costs is not None:
            return sorted({*range(1, _FEW_STAGES + 1), layout.virtual_stages})
        # The embedding and the head may each take a layer's place.
        layers, pp = layout.model.layers, layout.pp
        counts = range(1, max(1, (layers + 2) // pp) + 1)
        return [n for n in counts if n <= _FEW_STAGES or -layers % (n * pp) <= 2]

    def _global_batch(self) -> int | None:
        fixed = self.fixed
        if "global_batch_size" in fixed or self.base.costs is not None:
            return fixed.get("global_batch_size")
        if "micro_batches" in fixed:
            self.notes.append(
                "With micro_batches fixed, the global batch differs between plans, so they are "
                "ranked by tokens per second. Set global_batch_size to compare equal steps."
            )
            return None
        batch = 4 * self.gpus
        while batch * self.base.seq_len > _USUAL_TOKENS_PER_STEP and batch % 2 == 0:
            if 8 * batch <= self.gpus:
                break
            batch //= 2
        dp = fixed.get("dp", 1)
        if "tp" in fixed and "pp" in fixed:
            dp = self.gpus // (fixed["tp"] * fixed["pp"])
        batch = lcm(batch, dp * fixed.get("micro_batch_size", 1))
        self.notes.append(
            f"No global_batch_size was given, so every plan takes {batch:,} sequences a step. "
            "The best plan depends on it."
        )
        return batch


def _checked_gpus(scenario: Scenario, gpus: int | None) -> int:
    given = {key: getattr(scenario, key) for key in ("tp", "pp", "dp")}
    given = {key: size for key, size in given.items() if key in scenario.model_fields_set}
    used = scenario.tp * scenario.pp * scenario.dp
    if gpus is None and not given:
        raise InputError("search needs to know how many GPUs to use, as in --gpus 64.", "gpus")
    gpus = used if gpus is None else gpus
    if gpus < 1:
        raise InputError(f"gpus should be at least 1; it is {gpus}.", "gpus")
    if gpus > MAX_GPUS:
        raise LimitError(f"gpus: {gpus:,} is above the limit of {MAX_GPUS:,}.", "gpus")
    if gpus % used or (len(given) == 3 and gpus != used):
        degrees = " × ".join(f"{key} {size}" for key, size in given.items())
        raise InputError(
            f"the scenario fixes {degrees}, which cannot make {gpus:,} GPUs. Change gpus, or "
            "remove a degree so that the search can choose it.",
            "gpus",
        )
    return gpus


def _base(scenario: Scenario, gpus: int) -> Setup:
    """Resolve what all candidates share. Keys that only fit some of them are put back unchecked."""
    if scenario.mode != "training":
        raise InputError("search finds training plans. For inference, use simulate.", "mode")
    if scenario.model is None and scenario.costs is None:
        raise InputError("search needs a model, as in --model llama3-70b, or costs.", "model")
    given = scenario.model_fields_set
    if "schedule" not in given:
        scenario = scenario.replace(schedule=AUTO)  # It takes any number of stages.
    if scenario.costs is not None:
        free = next((key for key in ("pp", "dp", "tp") if key not in given), None)
        rest = gpus // (scenario.tp * scenario.pp * scenario.dp)
        return replace(
            resolve(scenario.replace(**{free: rest} if free else {})), any_placement=False
        )
    later = ["global_batch_size", "micro_batches", "virtual_stages", "layer_split"]
    later += ["slow_ranks", "slow_links"]
    if is_csv_name(scenario.schedule):  # The file is checked against these.
        later = ["global_batch_size"]
    return replace(
        resolve(scenario.replace(**dict.fromkeys(later))),
        any_placement=False,
        layer_split=scenario.layer_split,
        slow_ranks=tuple(sorted(scenario.slow_ranks.items())),
        slow_links=tuple(sorted(scenario.slow_links.items())),
    )


def _divisors(number: int) -> list[int]:
    small = [factor for factor in range(1, isqrt(number) + 1) if number % factor == 0]
    return sorted({*small, *(number // factor for factor in small)})
