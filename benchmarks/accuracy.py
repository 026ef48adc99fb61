"""The cost model's error against published training runs, each beside its limit.

    python benchmarks/accuracy.py FOLDER [--only TEXT ...] [--rows] [--parts]

FOLDER holds one JSON Lines file per source. A line has `case`, `scenario`, `measured_step_ms` and,
for some, `measured_peak_gib` with its `memory_kind`, `allocated` or `reserved`. The exit status is
1 if a limit is missed or a run cannot be priced.
"""

import argparse
import re
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from measured_runs import GROUPS, Limits, Run, by_group, read_lines, read_runs, weights

from pipeloom.simulator import InputError, Scenario, simulate
from pipeloom.simulator.costs.fit import FITS, fit_of
from pipeloom.simulator.engine.memory import peak_memory_gib, usable_gib
from pipeloom.simulator.engine.scorer import score
from pipeloom.simulator.plan.draft import Draft
from pipeloom.simulator.planning.planner import make_draft
from pipeloom.simulator.results.step_figures import step_figures
from pipeloom.simulator.schedules import SCHEDULES
from pipeloom.simulator.spec.resolver import resolve
from pipeloom.simulator.spec.typical_error import memory_error


class Prediction(NamedTuple):
    run: Run
    draft: Draft
    step_ms: float
    peak_gib: float

    @property
    def error(self) -> float:
        return self.step_ms / self.run.step_ms - 1

    @property
    def fits(self) -> bool:
        return self.peak_gib <= usable_gib(self.draft)


def predict(run: Run) -> Prediction:
    draft = make_draft(resolve(Scenario(**run.scenario)))
    return Prediction(run, draft, score(draft), max(peak_memory_gib(draft)))


def print_row(one: Prediction, with_parts: bool) -> None:
    run = one.run
    memory = f"{one.peak_gib:6.1f} GiB"
    for kind, gib in (("allocated", run.allocated_gib), ("reserved", run.reserved_gib)):
        if gib:
            memory += f", {one.peak_gib / gib - 1:+.1%} of {gib:.1f} {kind}"
    times = f"{one.step_ms:>9,.0f} for{run.step_ms:>9,.0f} ms{one.error:>+8.1%}"
    print(f"  {run.case:<58}{times}  {memory}{'' if one.fits else '  DOES NOT FIT'}")
    if with_parts:
        parts = step_figures(one.draft).breakdown_ms.items()
        shown = (f"{name} {ms:,.0f}" for name, ms in parts if ms > 0.002 * one.step_ms)
        print(f"      {', '.join(shown)}")


def report(
    name: str, runs: Sequence[Run], errors: Sequence[float], mean: float | None, worst: float | None
) -> bool:
    """Print one line of the table, and say whether it is within its limits."""
    sizes, shares = [abs(error) for error in errors], weights(runs)
    means = fmean(sizes, shares), fmean(sizes)
    within = max(means) <= (mean or 1e9) and max(sizes) <= (worst or 1e9)
    limits = (f"mean ≤ {mean:.0%}" if mean else "") + (f", worst ≤ {worst:.0%}" if worst else "")
    cells = "".join(f"{figure:>9.1%}" for figure in means)
    cells += "".join(f"{e:>+9.1%}" for e in (fmean(errors, shares), min(errors), max(errors)))
    print(f"{name:<28}{len(runs):>5}{cells}  {limits}{'' if within else '  MISSED'}".rstrip())
    return within


def report_group(name: str, own: Sequence[Prediction]) -> bool:
    limits = GROUPS.get(name, Limits())
    runs, errors = [one.run for one in own], [one.error for one in own]
    within = report(name, runs, errors, limits.mean, limits.worst)
    # A prediction is of allocated memory, so it should lie below a figure of reserved memory.
    for kind, limit in (("allocated", limits.allocated_memory), ("reserved", None)):
        if known := [(one, gib) for one in own if (gib := getattr(one.run, f"{kind}_gib"))]:
            runs = [one.run for one, _ in known]
            errors = [one.peak_gib / gib - 1 for one, gib in known]
            within &= report(f"  against {kind} memory", runs, errors, limit, None)
    return within


def report_margin(predictions: Sequence[Prediction]) -> None:
    """Print what a device's `memory_error` rests on, and what it says of runs that did run."""
    excesses = [
        (gib / one.peak_gib - 1, memory_error(one.draft.setup))
        for one in predictions
        if (gib := one.run.allocated_gib or one.run.reserved_gib)
    ]
    if excesses:
        print(
            f"{len(excesses)} measured peaks differ by {fmean(abs(e) for e, _ in excesses):.1%} of "
            f"the prediction. {sum(e > margin for e, margin in excesses)} exceed the safe margin."
        )
    fits = Counter(fit_of(one.draft.setup, one.peak_gib) for one in predictions)
    print(f"The runs' fits: {', '.join(f'{fits[fit]} {fit}' for fit in FITS)}.")


def report_bubbles(rows: Sequence[dict[str, Any]]) -> None:
    """Compare with the bubbles that a paper simulated from its measured job times."""
    differences = []
    for row in rows:
        scenario = row["scenario"]
        job_ms = sum(ms for key, ms in scenario["costs"].items() if key != "p2p_ms")
        for schedule in row["span_bubble"].keys() & SCHEDULES:
            span_ms = simulate(Scenario(**scenario, schedule=schedule)).rank_span_ms
            bubble = 1 - scenario["micro_batches"] * job_ms / span_ms
            differences.append(abs(bubble - row["span_bubble"][schedule]))
    if differences:
        print(f"{len(differences)} published bubbles differ by at most {max(differences):.4f}.")


def main() -> int:
    parser = argparse.ArgumentParser(description="Compare the cost model with measured runs.")
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--only", nargs="+", default=[""], metavar="REGEX", help="match a file, a group or a case"
    )
    parser.add_argument("--rows", action="store_true", help="also print every run")
    parser.add_argument("--parts", action="store_true", help="and where its step's time goes")
    arguments = parser.parse_args()
    chosen = re.compile("|".join(arguments.only)).search
    runs = [
        run for run in read_runs(arguments.folder) if chosen(f"{run.source} {run.group} {run.case}")
    ]

    groups: dict[str, list[Prediction]] = {}
    refused: dict[str, list[str]] = {}
    for name, own in by_group(runs).items():
        for run in own:
            try:
                groups.setdefault(name, []).append(predict(run))
            except InputError as error:
                refused.setdefault(str(error), []).append(run.case)
    groups = {name: own for name, own in groups.items() if own}
    if arguments.rows or arguments.parts:
        for name, predictions in groups.items():
            print(name)
            for one in predictions:
                print_row(one, arguments.parts)
        print()

    titles = "".join(f"{t:>9}" for t in ("by model", "by run", "bias", "lowest", "highest"))
    print(f"{'Mean absolute error':<28}{'runs':>5}{titles}  limit")
    within = [report_group(name, own) for name, own in groups.items()]
    lines = read_lines(arguments.folder)
    report_bubbles([row for source, row in lines if "span_bubble" in row and chosen(source)])
    report_margin([one for own in groups.values() for one in own])
    if too_large := [one.run.case for own in groups.values() for one in own if not one.fits]:
        print(f"{len(too_large)} ran but are said not to fit: {', '.join(too_large)}")
    for cause, cases in refused.items():
        print(f"{len(cases)} not priced, such as {cases[0]}: {cause}")
    return 0 if all(within) and not refused else 1


if __name__ == "__main__":
    sys.exit(main())
