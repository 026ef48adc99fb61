"""What a search hands back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from pipeloom.simulator.base.wording import duration, memory, percent, setting
from pipeloom.simulator.results.choice import tight_offer
from pipeloom.simulator.results.remedy import Remedy
from pipeloom.simulator.results.result import Result
from pipeloom.simulator.results.summary import budget_figures, expert_axes
from pipeloom.simulator.results.verdict import excess, shortfall, tight_warning
from pipeloom.simulator.searching.near_misses import NearMiss
from pipeloom.simulator.spec.setup import Setup

_SWITCHES = (
    "cp_exchange",
    "recompute",
    "recompute_layers",
    "zero",
    "sequence_parallel",
    "tp_overlap",
    "p2p_overlap",
    "scatter_gather",
    "ep_overlap",
    "fp8",
)


class Ranked(NamedTuple):
    """A plan, and how it stands against the best."""

    result: Result
    slowdown: float  # Per sequence: 0.1 is 10%.
    tie: bool  # Closer to the best than the cost model's error. The best ties if another does.
    why_lost: str | None

    @property
    def label(self) -> str:
        setup = self.result.setup
        parts = [f"tp {setup.tp}", f"pp {setup.pp}", f"dp {setup.dp}"]
        parts += [f"cp {setup.cp}"] * (setup.cp > 1) + [*expert_axes(setup), schedule_label(setup)]
        if setup.model is not None:
            batches = "micro-batch" if setup.micro_batches == 1 else "micro-batches"
            parts.append(f"{setup.micro_batches} {batches} of {setup.micro_batch_size}")
        return " · ".join(
            parts + [setting(key, getattr(setup, key)) for key in setup.changed(_SWITCHES)]
        )

    def to_dict(self) -> dict[str, Any]:
        standing = {"slowdown": self.slowdown, "tie": self.tie, "why_lost": self.why_lost}
        return self.result.to_dict(jobs=False, remedy=False) | {"label": self.label, **standing}


def schedule_label(setup: Setup) -> str:
    return setup.schedule + (f" × {setup.virtual_stages}" if setup.virtual_stages > 1 else "")


@dataclass(frozen=True)
class Search:
    """The answer to "what should I launch?"."""

    gpus: int
    framework: str | None
    near_misses: list[NearMiss]
    notes: list[str]
    tie_margin: float
    candidates: int
    scored: int
    # Internal: these may change between releases.
    ranked: list[Ranked] = field(repr=False)
    ranked_frontier: list[Ranked] = field(repr=False)
    ranked_tight: Ranked | None = field(default=None, repr=False)
    find_larger: Callable[[], Result | None] = field(
        default=lambda: None, repr=False, compare=False
    )
    proved: bool = False  # Public: whether true bounds alone ruled out the other candidates.

    @property
    def results(self) -> list[Result]:
        """The best plans, best first. If none fits, the one that needs the least memory."""
        return [each.result for each in self.ranked]

    @property
    def frontier(self) -> list[Result]:
        """The best plan, then each time the fastest that needs 10% less memory than the last."""
        return [each.result for each in self.ranked_frontier]

    @property
    def faster_tight(self) -> Result | None:
        """The fastest plan that is tight, if it beats the best one, which is safe."""
        return self.ranked_tight and self.ranked_tight.result

    @cached_property
    def _larger(self) -> Result | None:
        """The best plan on the fewest GPUs that fit, unless changing a fixed key is enough."""
        best = self.results[0]
        return None if best.remedy and best.remedy.gpus == self.gpus else self.find_larger()

    @property
    def verdict(self) -> str:
        best, *others = self.ranked
        result = best.result
        if not result.fits:
            where = "1 GPU" if self.gpus == 1 else f"{self.gpus:,} GPUs"
            if (larger := self._larger) is None:
                return f"Nothing fits on {where}. At its leanest, {shortfall(result)}"
            return (
                f"Nothing fits on {where}. At its leanest, {excess(result)}. With "
                f"{Ranked(larger, 0.0, False, None).label} it fits. That takes "
                f"{larger.setup.gpus:,} GPUs."
            )
        verdict = f"Launch {best.label}: {duration(result.step_ms)} a step"
        if days := budget_figures(result).get("days"):
            verdict += f" and {days} days"
        verdict += f", in {memory(max(result.peak_memory_gib))}." if result.mfu else "."
        if result.fit == "tight":
            verdict += f" {tight_warning(result)}"
        if tight := self.ranked_tight:
            figures = tight.result.step_ms, -tight.slowdown, tight.result.headroom_gib
            verdict += f" {tight_offer(tight.label, *figures)}"
        ties = sum(other.tie for other in others)
        if ties and self.tie_margin:
            verdict += (
                f" {ties} more {'is' if ties == 1 else 'are'} within the cost model's error of "
                f"{percent(self.tie_margin)}, so measure before you rule them out."
            )
        return verdict

    def to_dict(self) -> dict[str, Any]:
        """Return what `pipeloom search --json` prints."""
        results = [each.to_dict() for each in self.ranked]
        if not (best := self.results[0]).fits:
            remedy = _remedy_by(self._larger, best) if self._larger else best.remedy
            results[0]["remedy"] = remedy and remedy._asdict()
        return {
            "verdict": self.verdict,
            "notes": self.notes,
            "gpus": self.gpus,
            "framework": self.framework,
            "tie_margin": self.tie_margin,
            "results": results,
            "frontier": [each.to_dict() for each in self.ranked_frontier],
            "faster_tight": self.ranked_tight and self.ranked_tight.to_dict(),
            "near_misses": [miss._asdict() | {"fit": miss.fit} for miss in self.near_misses],
            "candidates": self.candidates,
            "scored": self.scored,
            "proved": self.proved,
        }


def _remedy_by(larger: Result, result: Result) -> Remedy:
    """Return the changes that turn one result's scenario into the other's."""
    old, new = result.scenario.to_dict(), larger.scenario.to_dict()
    changes = {key: new.get(key) for key in old | new if old.get(key) != new.get(key)}
    return Remedy(changes, larger.step_ms, larger.setup.gpus)
