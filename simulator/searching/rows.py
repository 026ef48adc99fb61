"""The layouts of a sheet that are yet to be opened, with their bounds."""

from collections.abc import Sequence
from math import inf

import numpy as np
from numpy.typing import NDArray

from pipeloom.simulator.searching.bounds import Bound, Want
from pipeloom.simulator.searching.floors import Array


class Rows:
    """Bounds them as `Bound` bounds one. Times are per sequence."""

    def __init__(self, figures: Sequence[Array], batch: Array, kept: NDArray[np.bool_]) -> None:
        """`figures` start with `Bound`'s fields, and `kept` says which layouts to hold."""
        self._shape = kept.shape
        self._places = np.flatnonzero(kept).astype(np.int32)
        self._figures = [np.broadcast_to(each.astype(np.float32), kept.shape) for each in figures]
        self._table = np.array([each[kept] for each in self._figures[: len(Bound._fields)]])
        self._table[[0, 3, 4]] /= np.broadcast_to(batch, kept.shape)[kept]
        self._known: dict[tuple[float, bool], tuple[float, int]] = {}
        self.left = len(self._places)
        self.ms, self.gib = self._table[:2].min(axis=1, initial=inf).tolist()

    def ms_for(self, want: Want) -> float:
        return self._best(want)[0] if self.left else inf

    def take(self, want: Want | None) -> tuple[tuple[int, ...], list[float]]:
        """Remove the best layout, or without a want the leanest. Return its indexes and figures.

        The indexes are in the order of `Options`.
        """
        row = int(self._table[1].argmin()) if want is None else self._best(want)[1]
        self._table[:3, row] = inf
        self._known.clear()
        self.left -= 1
        self.ms, self.gib = self._table[:2].min(axis=1).tolist()
        indexes = tuple(map(int, np.unravel_index(self._places[row], self._shape)))
        return indexes[::-1], [float(each[indexes]) for each in self._figures]

    def _best(self, want: Want) -> tuple[float, int]:
        if (key := (want.cap_gib, want.mends)) not in self._known:
            least_ms, gib, resident_gib, activation_gib_ms, redo_ms = self._table
            room_gib = want.cap_gib - resident_gib
            with np.errstate(divide="ignore", invalid="ignore"):
                ms = np.fmax(least_ms, activation_gib_ms / room_gib)
                ms[gib > want.cap_gib] = inf
                if want.mends:
                    needed_gib = np.fmax(gib - resident_gib, activation_gib_ms / least_ms)
                    mended_ms = least_ms + redo_ms * np.fmax(1 - room_gib / needed_gib, 0)
                    ms = np.where(room_gib > 0, np.fmin(ms, mended_ms), ms)
            row = int(ms.argmin())
            self._known[key] = float(ms[row]), row
        return self._known[key]
