"""Simulates one scenario under several schedules, and says which to pick."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.gc_pause import gc_paused
from pipeloom.simulator.planning.drafts import with_schedule
from pipeloom.simulator.planning.planner import make_draft
from pipeloom.simulator.results.choice import in_order
from pipeloom.simulator.results.result import Result, scored
from pipeloom.simulator.results.verdict import standing_of, verdict_among
from pipeloom.simulator.schedules import AUTO, SCHEDULES, canonical_name
from pipeloom.simulator.schedules.torch_csv import is_csv_name
from pipeloom.simulator.spec.resolver import resolve
from pipeloom.simulator.spec.scenario import Scenario
from pipeloom.simulator.spec.setup import Setup


class Skipped(NamedTuple):
    schedule: str
    reason: str


@dataclass(frozen=True)
class Comparison:
    results: list[Result]  # The one to pick. Then safe, tight and too large, each fastest first.
    skipped: list[Skipped]

    @property
    def verdict(self) -> str:
        """A sentence or two on which plan to pick, and why."""
        return verdict_among(self.results)

    def to_dict(self, jobs: bool = True) -> dict[str, Any]:
        """Return what `pipeloom compare --json` prints."""
        best = self.results[0]
        return {
            "verdict": self.verdict,
            "results": [result.to_dict(jobs, remedy=result is best) for result in self.results],
            "skipped": [skipped._asdict() for skipped in self.skipped],
        }


@gc_paused()
def compare(
    scenario: Scenario,
    schedules: Iterable[str] | None = None,
    *,
    progress: Callable[[int, int], None] | None = None,
) -> Comparison:
    """Rank `schedules`: by default every named one, and the scenario's own.

    `progress(done, total)` is called as they are simulated.
    """
    base = resolve(scenario)
    if schedules is None:
        names = [*SCHEDULES, base.schedule]
    else:
        names = [name if is_csv_name(name) else canonical_name(name) for name in schedules]
    if not names:
        raise InputError("there are no schedules to compare.", "schedules")
    results, skipped = [], []
    names, report = list(dict.fromkeys(names)), progress or (lambda *_: None)
    for done, name in enumerate(names):
        report(done, len(names))
        try:
            results.append(scored(make_draft(_setup_for(name, base, scenario))))
        except InputError as error:
            if is_csv_name(name):
                raise
            skipped.append(Skipped(name, str(error)))
    report(len(names), len(names))
    if not results:
        raise InputError(f"{skipped[0].schedule} cannot run this scenario: {skipped[0].reason}")
    return Comparison(ranked(results), skipped)


def ranked(results: Iterable[Result]) -> list[Result]:
    # Of plans that tie in time and in their fullest rank, the leanest over all ranks comes first.
    leanest_first = sorted(results, key=lambda result: round(sum(result.peak_memory_gib), 6))
    return in_order(leanest_first, standing_of)


def _setup_for(schedule: str, base: Setup, scenario: Scenario) -> Setup:
    if schedule == base.schedule:
        return base
    if is_csv_name(schedule):
        batch = {"pp": base.pp, "micro_batches": base.micro_batches}
        alone = resolve(Scenario(schedule=schedule, **batch))
        return replace(with_schedule(base, schedule, alone.virtual_stages), own_jobs=alone.own_jobs)
    any_placement = schedule == AUTO and scenario.virtual_stages is None
    return replace(with_schedule(base, schedule), any_placement=any_placement)
