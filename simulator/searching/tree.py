"""The first levels of the search: sheets of layouts, and each layout's schedules."""

from collections.abc import Iterator, Sequence
from functools import partial
from math import inf, log, prod
from typing import NamedTuple

import numpy as np

from pipeloom.simulator.searching.bounds import Bound, Want
from pipeloom.simulator.searching.branches import Branch, Level, Opening
from pipeloom.simulator.searching.options import Options, along
from pipeloom.simulator.searching.pairs import gains_from_pairs, planner_work
from pipeloom.simulator.searching.pricing import Pricing
from pipeloom.simulator.searching.rows import Rows
from pipeloom.simulator.searching.sheet import Figures, bound_layouts, floors_for
from pipeloom.simulator.searching.sketch import MeanRank, sketched
from pipeloom.simulator.searching.space import Space
from pipeloom.simulator.searching.timing import Timing
from pipeloom.simulator.spec.setup import Setup

_FEW_CANDIDATES = 5_000  # So many are pruned by true bounds alone.
_MANY_CANDIDATES = 100_000
_LITTLE_PLANNER_WORK = 40_000_000  # Over all candidates, most of which will be pruned.
_BAND = 1.2  # Regroupings whose times are within about this factor are bounded together.
# In a pipeline only some ranks are full, and the others can take layers from them.
_SHARE_OF_RECOMPUTING_SEEN = 0.75


class _Sheet(NamedTuple):
    layout: Setup
    options: Options
    schedules: tuple[str, ...]
    each: int  # The candidates of one layout.

    @property
    def size(self) -> int:
        return prod(map(len, self.options)) * self.each


class Tree:
    def __init__(self, space: Space) -> None:
        self._space = space
        self._sheets = []
        for layout, options in space.sheets():
            orders = space.orders(layout)
            each = len(orders) * len(space.splits(layout))
            self._sheets.append(_Sheet(layout, options, tuple(dict(orders)), each))
        self.candidates = sum(sheet.size for sheet in self._sheets)
        self.is_large = self.candidates > _MANY_CANDIDATES
        self._estimates = self.candidates > _FEW_CANDIDATES
        estimates_pairs = self.is_large or self._planner_work() > _LITTLE_PLANNER_WORK
        self.timing = Timing(space, estimates_pairs, self.is_large)
        self._pricing = Pricing(space, self.timing, self._estimates)
        self._floors = floors_for(space.question.base, space.recomputes, self.is_large)

    @property
    def proves(self) -> bool:
        """Whether only true bounds rule candidates out."""
        return not (self._estimates or self.timing.estimates_pairs)

    @property
    def layouts(self) -> list[Setup]:
        """One of each sheet."""
        return [sheet.layout for sheet in self._sheets]

    def tries(self, key: str, value: object) -> bool:
        """Say whether the search tries plans with and without this value of a pairing's key."""
        pairings = (keys for sheet in self._sheets for keys in sheet.options.pairings)
        is_open = key not in self._space.question.fixed
        return is_open and any(keys.get(key) == value for keys in pairings)

    def roots(self, cap_gib: float) -> Iterator[Branch]:
        """Leave out the layouts that nothing would bring below the cap."""
        for sheet in self._sheets:
            if len(sheet.options.regroupings) == 1 or not self.is_large:
                yield from self._rows(sheet, cap_gib)
                continue
            for part, bound in self._parts(sheet, cap_gib):
                opening = partial(self._rows, part, cap_gib)
                yield Branch(
                    Level.LAYOUTS, part.layout, part.schedules, part.size, bound, False, opening
                )

    def _planner_work(self) -> int:
        return sum(
            each * prod(map(len, options[1:-1])) * planner_work(layout.replace(**shape, **pairing))
            for layout, options, _, each in self._sheets
            for shape in options.shapes
            for pairing in options.pairings
        )

    def _figures(self, layout: Setup, options: Options) -> Figures:
        return bound_layouts(layout, options, self._floors, self.timing.estimates_pairs)

    def _parts(self, sheet: _Sheet, cap_gib: float) -> Iterator[tuple[_Sheet, Bound]]:
        """Group the regroupings by their time with the largest micro-batch, which is the least.

        Most groups are then too slow to need the bounds of their other micro-batches.
        """
        layout, options = sheet.layout, sheet.options
        size, count = (options.shapes[-1][key] for key in ("micro_batch_size", "micro_batches"))
        largest = [shape for shape in options.shapes if shape["micro_batch_size"] == size]
        figures = self._figures(layout, options._replace(shapes=largest))
        scale = layout.global_batch_size / (layout.dp * size * count)
        _, _, resident_gib, *_ = figures.bound
        mean_ms, uneven_ms, *_, saved_gib, _, _, _ = figures.mean_rank
        working_gib = (
            resident_gib - figures.held_gib + saved_gib * min(count, max(1, layout.pp / 2))
        )
        step_ms, held_gib, each_gib = (
            np.broadcast_to(each.min(axis=(0, 1, 2, 4)), len(options.regroupings)).tolist()
            for each in ((mean_ms + uneven_ms) * scale, figures.held_gib, working_gib / size)
        )
        bands: dict[int, list[int]] = {}
        for index, ms in enumerate(step_ms):
            if held_gib[index] <= cap_gib:
                bands.setdefault(int(log(ms + 1e-9, _BAND)), []).append(index)
        for band in bands.values():
            ms, gib, sequence_gib = (
                min(figure[index] for index in band) for figure in (step_ms, held_gib, each_gib)
            )
            shapes = [
                shape
                for shape in options.shapes
                if gib + shape["micro_batch_size"] * sequence_gib <= cap_gib
            ]
            if shapes:
                regroupings = tuple(options.regroupings[index] for index in band)
                part = options._replace(shapes=shapes, regroupings=regroupings)
                yield sheet._replace(options=part), Bound(ms, gib)

    def _rows(self, sheet: _Sheet, cap_gib: float) -> Iterator[Branch]:
        space, layout, options = self._space, sheet.layout, sheet.options
        bound, rank, _ = self._figures(layout, options)
        ms, gib, resident_gib, activation_gib_ms, redo_ms = bound
        size, count = (
            along(0, [shape.get(key, getattr(layout, key)) for shape in options.shapes])
            for key in ("micro_batch_size", "micro_batches")
        )
        if self._sketches(layout):  # No schedule holds fewer micro-batches than about half of pp.
            step_ms, uneven_ms, *_, usual_gib, saved_gib, _, _, _ = rank
            ms = np.maximum(ms, step_ms + uneven_ms)
            resident_gib = np.maximum(resident_gib, usual_gib)
            gib = np.maximum(
                gib, resident_gib + saved_gib * np.minimum(count, max(1, layout.pp / 2))
            )
        mends = along(
            2, [space.may_mend("recompute") and each == "none" for each in options.recomputes]
        )
        seen = _SHARE_OF_RECOMPUTING_SEEN if layout.pp > 1 else 1.0
        redo_ms = np.where(mends, seen * redo_ms, inf)
        figures = [ms, gib, resident_gib, activation_gib_ms, redo_ms, *rank]
        may_fit = np.broadcast_to(
            np.where(mends, resident_gib, gib) <= cap_gib, [*map(len, options)][::-1]
        )
        optional = [space.only_adds_pairs(layout.replace(**keys)) for keys in options.pairings]
        for is_optional in sorted(set(optional)):
            rows = Rows(
                figures, layout.dp * size * count, may_fit & (along(4, optional) == is_optional)
            )
            own = sheet
            if is_optional and self.timing.estimates_pairs:
                paired = layout.replace(**options.pairings[-1])
                own = sheet._replace(
                    schedules=tuple(n for n in sheet.schedules if gains_from_pairs(paired, n))
                )
            if own.schedules:
                yield self._over(own, rows, is_optional)

    def _sketches(self, layout: Setup) -> bool:
        is_even = layout.layer_split in ("balanced", "even")
        return self._estimates and is_even and layout.own_jobs is None

    def _over(self, sheet: _Sheet, rows: Rows, is_optional: bool) -> Branch:
        size, opening = rows.left * sheet.each, partial(self._take, sheet, rows, is_optional)
        return Branch(
            Level.LAYOUTS, sheet.layout, sheet.schedules, size, rows, is_optional, opening
        )

    def _take(
        self, sheet: _Sheet, rows: Rows, is_optional: bool, want: Want | None
    ) -> Iterator[Branch]:
        indexes, figures = rows.take(want)
        yield self._over(sheet, rows, is_optional)
        if (layout := self._space.layout(sheet.layout, sheet.options, indexes)) is None:
            return
        fields, orders = len(Bound._fields), self._space.orders(layout)
        wider, rank = Bound(*figures[:fields]), MeanRank(*figures[fields:])
        if is_optional and self.timing.estimates_pairs:
            orders = [order for order in orders if gains_from_pairs(layout, order[0])]
        sketches = self._sketches(layout) and orders
        bounds = sketched(layout, wider, rank, tuple(orders)) if sketches else [wider] * len(orders)
        by_schedule: dict[str, list[tuple[Bound, int]]] = {}
        for (name, count), bound in zip(orders, bounds):
            by_schedule.setdefault(name, []).append((bound, count))
        for name, counts in by_schedule.items():
            yield self._over_counts(layout, name, sorted(counts), is_optional)

    def _over_counts(
        self, layout: Setup, name: str, counts: Sequence[tuple[Bound, int]], is_optional: bool
    ) -> Branch:
        """Return one branch for a schedule's numbers of stages per rank, the fastest first."""
        (bound, count), *others = counts

        def parted() -> Iterator[Branch]:
            for each in counts:
                yield self._over_counts(layout, name, [each], is_optional)

        opening: Opening = partial(self._pricing.place, layout, (name, count), bound)
        if others:
            bound, opening = bound._replace(gib=min(each.gib for each, _ in counts)), parted
        size = len(counts) * len(self._space.splits(layout))
        return Branch(Level.LAYOUTS, layout, (name,), size, bound, is_optional, opening)
