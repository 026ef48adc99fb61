"""What `size` hands back."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from pipeloom.simulator.base.wording import amount, duration
from pipeloom.simulator.results.result import Result
from pipeloom.simulator.results.summary import budget_figures
from pipeloom.simulator.searching.answer import Ranked


class SkippedCount(NamedTuple):
    gpus: int
    reason: str


@dataclass(frozen=True)
class Sizing:
    """The answer to "how many GPUs do I need?". A count is None where none was found."""

    sizes: list[Result]  # The best plan for each count, fewest first. The leanest, if none fits.
    skipped: list[SkippedCount]  # Counts that were asked for, and that no layout can use.
    fewest_to_fit: int | None  # Of all counts, whatever was asked for.
    fewest_safe: int | None  # Likewise.
    deadline_days: float | None
    notes: list[str]

    @property
    def best(self) -> Result | None:
        """The first of `sizes` that fits, and that meets the deadline if there is one."""
        return next(filter(self._answers, self.sizes), None)

    @property
    def fewest_gpus(self) -> int | None:
        """The GPUs of `best`."""
        return self.best.setup.gpus if self.best else None

    def _answers(self, result: Result) -> bool:
        return result.fits and (self.deadline_days is None or meets(result, self.deadline_days))

    @property
    def verdict(self) -> str:
        if self.fewest_to_fit is None:
            return "Nothing fits on any number of GPUs that was tried."
        verdict = f"It fits on {_gpus(self.fewest_to_fit)}"
        if self.fewest_safe != self.fewest_to_fit:
            safely = f"safely on {self.fewest_safe:,}" if self.fewest_safe else "on none safely"
            verdict += f" tightly, and {safely}"
        return f"{verdict}. {self._advice()}".strip()

    def _advice(self) -> str:
        best, fitting = self.best, [result for result in self.sizes if result.fits]
        if not fitting:
            return "It fits on none of the counts that were asked for."
        if self.deadline_days is None:
            safe = next((result for result in fitting if result.fit == "safe"), fitting[0])
            return f"{_outcome(safe)}."
        deadline = f"{amount(self.deadline_days)} days"
        if best is None:
            quickest = min(fitting, key=lambda result: result.days or 0.0)
            return f"No count that was tried meets {deadline}. {_outcome(quickest)}."
        tight = ", though its memory is tight" * (best.fit == "tight")
        return f"The fewest for {deadline} is {best.setup.gpus:,}{tight}. {_outcome(best)}."

    def to_dict(self) -> dict[str, Any]:
        """Return what `pipeloom size --json` prints."""
        return {
            **{name: getattr(self, name) for name in _FIGURES},
            "sizes": [self._entry(result) for result in self.sizes],
            "skipped": [skipped._asdict() for skipped in self.skipped],
        }

    def _entry(self, result: Result) -> dict[str, Any]:
        setup = result.setup
        entry = {"gpus": setup.gpus, "global_batch_size": setup.global_batch_size}
        deadline = {} if self.deadline_days is None else {"meets_deadline": self._answers(result)}
        figures = result.to_dict(jobs=False, remedy=False)
        return entry | {"label": label_of(result)} | deadline | figures


_FIGURES = ("verdict", "fewest_gpus", "fewest_to_fit", "fewest_safe", "deadline_days", "notes")


def meets(result: Result, days: float) -> bool:
    return result.days is not None and result.days <= days


def label_of(result: Result) -> str:
    return Ranked(result, 0.0, False, None).label


def _gpus(count: int) -> str:
    return "1 GPU" if count == 1 else f"{count:,} GPUs"


def _outcome(result: Result) -> str:
    where = f"On {_gpus(result.setup.gpus)}"
    if not (figures := budget_figures(result)):
        batch = result.setup.global_batch_size
        return f"{where}, a step of {batch:,} sequences takes {duration(result.step_ms)}"
    cost = f", at a cost of {figures['cost']}" if "cost" in figures else ""
    return f"{where}, it takes {figures['days']} days and {figures['gpu_hours']} GPU hours{cost}"
