"""A branch of the search. Opening one gives narrower ones with tighter bounds, down to plans.

a sheet of layouts (`tree`) -> one's stages, split and priced (`pricing`) -> a plan (`timing`)
"""

from collections.abc import Callable, Iterator
from enum import IntEnum, auto
from typing import NamedTuple

from pipeloom.simulator.plan.draft import Draft
from pipeloom.simulator.plan.packed_draft import PackedDraft
from pipeloom.simulator.searching.bounds import Bound, Want
from pipeloom.simulator.searching.rows import Rows
from pipeloom.simulator.spec.setup import Setup


class Level(IntEnum):
    LAYOUTS = auto()  # `Branch.layout` is one of them, and has no schedule yet.
    PLACED = auto()  # It has its schedule and its stages per rank.
    MENDING = auto()  # The branch would make an unsafe plan safe.
    TIMED = auto()


class Branch(NamedTuple):
    level: Level
    layout: Setup
    schedules: tuple[str, ...]
    size: int  # How many candidates it stands for.
    bound: Bound | Rows
    is_optional: bool  # Whether it only adds overlapped pairs to the plans of another.
    open: Callable[..., Iterator["Branch"]] | None
    # In place of `open`, when the bound is this plan's true figures.
    draft: Draft | PackedDraft | None = None

    @property
    def least_ms(self) -> float:
        """Per sequence, whatever is wanted."""
        ms = self.bound.ms
        return ms if isinstance(self.bound, Rows) else ms / self.layout.global_batch_size

    def ms_for(self, want: Want) -> float:
        """Return the least time per sequence."""
        ms = self.bound.ms_for(want)
        return ms if isinstance(self.bound, Rows) else ms / self.layout.global_batch_size

    def opened(self, want: Want | None) -> Iterator["Branch"]:
        """Rows give up only their best layout for `want`, or without one their leanest."""
        assert self.open is not None
        return self.open(want) if isinstance(self.bound, Rows) else self.open()


Opening = Callable[[], Iterator[Branch]]
