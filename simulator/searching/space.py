"""The candidates of a search: every value of each key that the scenario leaves open.

A layout is a setup with everything chosen but the schedule, the stages per rank and the split.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import product
from math import gcd, isqrt, prod
from operator import getitem
from typing import Any

from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.wording import setting
from pipeloom.simulator.costs.transfers import boundary_ms
from pipeloom.simulator.costs.workload import workload_of
from pipeloom.simulator.planning.drafts import with_schedule
from pipeloom.simulator.planning.overlap.lists import pairs_for_tp
from pipeloom.simulator.schedules import AUTO, SCHEDULES, stages_per_rank
from pipeloom.simulator.schedules.stages import make_stages
from pipeloom.simulator.searching.floors import Regrouping
from pipeloom.simulator.searching.offered import lacked_keys
from pipeloom.simulator.searching.options import Options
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
        self._orders: dict[int, list[tuple[str, int]]] = {}  # By `pp`.
        self._regroupings: dict[int, tuple[Regrouping, ...]] = {}  # By a pipeline rank's GPUs.
        self.clashes: dict[str, str] = {}  # Fixed keys that the framework sets otherwise, and why.

    def sheets(self) -> Iterator[tuple[Setup, Options]]:
        """Yield a layout of each way to share out the GPUs, with the choices that are left."""
        if self._base.costs is not None:  # Given times do not say what another layout would take.
            yield self._base, Options.of(self._base)
            return
        for degrees in self.degrees:
            if not (batches := self.batches(degrees["dp"])):
                continue
            tp, regroupings = degrees["tp"], self.regroupings(degrees)
            plainest = min(regroupings, key=lambda each: (each[1] != tp, each[1] > 1))
            spread = self._base.replace(**degrees, **self.regrouped(tp, plainest))
            shards, zeros = self.shards(spread), self.switches(spread)["zero"]
            sizes = [{"micro_batch_size": size, "micro_batches": n} for size, n in batches]
            # Every framework has one of these, if it runs the layout at all.
            tries: list[dict[str, Any]] = [{}]
            if self._limits:
                whole = [each for each in regroupings if each[1] == 1 and each[0] % tp == 0]
                ways = [self.regrouped(tp, each) for each in {*whole[:1]} - {plainest}] + [{}]
                tries = [way | {"zero": zero} for way in ways for zero in zeros[::-1]]
            layouts = (
                spread.replace(**size, **shard, **keys)
                for size in sizes[::-1]
                for shard in shards[::-1]
                for keys in tries
            )
            plans = (self.plan(each, order) for each in layouts for order in self.orders(each))
            if (plan := next(filter(None, plans), None)) is None:
                continue
            # A framework that sets `tp_overlap` does so under every schedule.
            layout = spread.replace(tp_overlap=plan.tp_overlap)
            if self._limits:  # Each choice that it lacks would be tried in every layout.
                shards = [each for each in shards if self._runs(plan, each)]
                zeros = [zero for zero in zeros if self._runs(plan, {"zero": zero})]
                regroupings = tuple(
                    each for each in regroupings if self._runs(plan, self.regrouped(tp, each))
                )
            shapes = [shard | size for size in sizes for shard in shards]
            pairings = self.pairings(layout, any(ep > 1 for ep, _ in regroupings))
            yield layout, Options(shapes, regroupings, self.recomputes, zeros, pairings)

    def _runs(self, plan: Setup, keys: dict[str, Any]) -> bool:
        """Say whether the framework would run the plan with these keys, and keep their values."""
        with suppress(InputError):
            return vars(self._as_run(plan.replace(**keys))).items() >= keys.items()
        return False

    def layout(self, sheet: Setup, options: Options, indexes: Sequence[int]) -> Setup | None:
        """Return one combination of a sheet's options, unless they do not go together."""
        if sheet.costs is not None:
            return sheet
        shape, regrouping, recompute, zero, pairing = map(getitem, options, indexes)
        keys = shape | self.regrouped(sheet.tp, regrouping) | pairing
        layout = sheet.replace(recompute=recompute, zero=zero, **keys)
        return layout if layout.ep > 1 or not layout.ep_overlap else None

    @cached_property
    def degrees(self) -> list[dict[str, Any]]:
        """The ways to share out the GPUs that the model allows."""
        gpus, found = self.question.gpus, []
        for cp in self._values("cp", _divisors(gpus))[::-1]:  # The plainest gives the refusal.
            for tp in self._values("tp", _divisors(gpus // cp)):
                for pp in self._values("pp", _divisors(gpus // cp // tp or 1)):
                    dp = self._fixed.get("dp", gpus // (cp * tp * pp))
                    degrees = {"tp": tp, "cp": cp, "pp": pp, "dp": dp}
                    if tp * cp * pp * dp != gpus or not (regroupings := self.regroupings(degrees)):
                        continue
                    keys = degrees | self.regrouped(tp, regroupings[0])
                    if self.shards(self._base.replace(**keys)):
                        found.append(degrees)
        return found

    def regroupings(self, degrees: dict[str, int]) -> tuple[Regrouping, ...]:
        """Return the values of `ep` and `expert_tp` that a pipeline rank's GPUs can take."""
        model, tp = self._base.model, degrees["tp"]
        if not (model and model.experts):
            return ((self._base.ep, self._base.expert_tp or tp),)
        if (gpus := tp * degrees["cp"] * degrees["dp"]) not in self._regroupings:
            rank = self._base.replace(tp=1, cp=1, pp=1, dp=gpus, slow_ranks=(), slow_links=())
            found = []
            for ep in self._values("ep", _divisors(gcd(gpus, model.experts)))[::-1]:
                for expert_tp in self._values("expert_tp", _divisors(gpus // ep or 1))[::-1]:
                    if self._allows(rank, ep=ep, expert_tp=expert_tp):
                        found.append((ep, expert_tp))
            self._regroupings[gpus] = tuple(found[::-1])
        return self._regroupings[gpus]

    def regrouped(self, tp: int, regrouping: Regrouping) -> dict[str, Any]:
        ep, expert_tp = regrouping
        follows = expert_tp == tp and "expert_tp" not in self._fixed
        return {"ep": ep, "expert_tp": None if follows else expert_tp}

    def shards(self, setup: Setup) -> list[dict[str, Any]]:
        """Return the ways in which the `tp` and `cp` peers can share a micro-batch."""
        switches = self.switches(setup)
        keys = ("cp_exchange", "sequence_parallel")
        ways = (dict(zip(keys, values)) for values in product(*map(switches.__getitem__, keys)))
        return [way for way in ways if self._allows(setup, **way)]

    def pairings(self, setup: Setup, has_all_to_alls: bool) -> list[dict[str, Any]]:
        """`paddle` never beats `best`, nor does `none` beat `weight_grad`."""
        pairing = self._limits.framework.tp_pairing if self._limits else "any"
        overlaps = (setup.tp_overlap, *(_PAIRINGS[pairing] if setup.tp > 1 else ()))
        if self._limits and self._limits.framework.runtime != "megatron":
            has_all_to_alls = False  # No other overlaps them.
        return [
            {"tp_overlap": tp_overlap, "ep_overlap": ep_overlap}
            for ep_overlap in self._values("ep_overlap", (False, True)[: 1 + has_all_to_alls])
            for tp_overlap in self._values("tp_overlap", overlaps)
        ]

    @cached_property
    def recomputes(self) -> Sequence[Any]:
        """Recomputing flash attention alone saves nothing."""
        base = self._base
        selects = not base.flash_attention or base.framework.selective == "alternate_matmuls"
        return self._values("recompute", ("none", *["selective"] * selects, "full"))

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

        Turning `p2p_overlap` or `dp_overlap` off never saves time or memory, so those are left to
        the scenario or the framework.
        """
        zeros: Sequence[int] = (0, 1, 2, 3)
        if setup.dp * setup.cp == 1 and not (setup.tp > 1 and setup.model and setup.model.experts):
            zeros = (0,)
        elif setup.pp > 1:  # Under a pipeline, 2 is 1 with the gather hidden.
            gains = setup.dp_overlap and not setup.framework.overlaps_weight_gather
            gains = gains or bool(self._limits)  # The framework may have only one of the two.
            is_free = not (self._limits or setup.framework.keeps_weight_shard)
            zeros = (0, 1, 3) if not gains else (0, 2, 3) if is_free else zeros
        options: dict[str, Sequence[Any]] = {
            "recompute": self.recomputes,
            "zero": zeros,
            "sequence_parallel": (False, True)[: 1 + (setup.tp > 1)],
            "cp_exchange": ("ring", "all_to_all")[: 1 + (setup.cp > 1)],
        }
        return {key: self._values(key, values) for key, values in options.items()}

    def transfers(self, layout: Setup) -> list[Setup]:
        """Return the layout with each value of `scatter_gather` that is the faster on some link."""
        matters = min(layout.tp, layout.pp) > 1 and not layout.sequence_parallel
        if "scatter_gather" in self._fixed or layout.costs is not None or not matters:
            return [layout]
        whole = layout.replace(scatter_gather=False)
        work = workload_of(layout)
        ring = make_stages((*range(layout.pp), 0), (1,) * (layout.pp + 1))
        times_ms = zip(*(boundary_ms(setup, work, ring) for setup in (layout, whole)))
        faster = {whole_ms < scattered_ms for scattered_ms, whole_ms in times_ms}
        return [whole if choice else layout for choice in sorted(faster)]

    def orders(self, layout: Setup) -> list[tuple[str, int]]:
        """Return the pairs of a schedule and its stages per rank."""
        if layout.pp not in self._orders:
            self._orders[layout.pp] = self._list_orders(layout)
        return self._orders[layout.pp]

    def _list_orders(self, layout: Setup) -> list[tuple[str, int]]:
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

    def may_mend(self, key: str) -> bool:
        """Say whether `layer_split` or `recompute` may be tuned by stage, to make a plan safe."""
        if self._base.costs is not None or key in self._fixed:
            return False
        return key == "layer_split" or self._limits is None or self.recomputes_evenly

    @property
    def recomputes_evenly(self) -> bool:
        """Megatron takes one number of recomputed layers for all stages, and the others none."""
        return self._limits is not None and self._limits.framework.runtime == "megatron"

    def only_adds_pairs(self, setup: Setup) -> bool:
        """Say whether the space also has the same candidate without its overlapped pairs."""
        return (setup.ep_overlap and "ep_overlap" not in self._fixed) or (
            pairs_for_tp(setup) and "tp_overlap" not in self._fixed
        )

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

    def _allows(self, setup: Setup, **keys: Any) -> bool:
        with self._noting_refusals():
            check_setup(changed := setup.replace(**_SIMPLEST, **keys))
            if changed.cp == 1 and changed.cp_exchange != "ring" and "expert_tp" not in keys:
                raise InputError(f"cp_exchange: {changed.cp_exchange} needs cp above 1.")
            return True
        return False

    def _as_run(self, setup: Setup) -> Setup:
        if self._limits is None:
            return setup
        if reason := self._limits.refusal(setup):
            raise InputError(reason)
        for keys in lacked_keys(self._limits, setup):
            if not self._fixed.keys() >= {*keys}:  # What the user fixed is priced as it is.
                lacked = " with ".join(setting(key, getattr(setup, key)) for key in keys)
                raise InputError(f"{self._limits.title} does not run {lacked} in this layout.")
        for key, value, reason in self._limits.imposed(setup):
            if key in self._fixed:
                self.clashes[key] = why = f"{self._limits.title} {reason}"
                raise InputError(f"{why}. Use {setting(key, value)}, or leave it unset.")
            setup = setup.replace(**{key: value})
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
