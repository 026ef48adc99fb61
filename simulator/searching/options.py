"""The choices that are open within one `tp`, `cp`, `pp` and `dp`, as the axes of an array."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pipeloom.simulator.searching.floors import Array, Regrouping
from pipeloom.simulator.spec.setup import Setup

Keys = dict[str, Any]


class Options(NamedTuple):
    """Every combination of one entry from each list is a layout."""

    shapes: Sequence[Keys]  # The micro-batches, `cp_exchange` and `sequence_parallel`.
    regroupings: tuple[Regrouping, ...]
    recomputes: Sequence[Any]
    zeros: Sequence[int]
    pairings: Sequence[Keys]  # `tp_overlap` and `ep_overlap`.

    @classmethod
    def of(cls, setup: Setup) -> "Options":
        """Return those that leave nothing to choose."""
        regrouping = setup.ep, setup.expert_tp or setup.tp
        return cls([{}], (regrouping,), [setup.recompute], [setup.zero], [{}])


def along(option: int, values: Sequence[float]) -> Array:
    """Lay the values along the axis of that field of `Options`."""
    shape = [-1 if own == option else 1 for own in range(len(Options._fields))]
    return np.array(values, float).reshape(shape[::-1])
