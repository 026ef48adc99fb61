"""The cost model's error against published training runs, each beside its limit.

    python benchmarks/accuracy.py FOLDER [--rows]

FOLDER holds one JSON Lines file per source. A line has `case`, `scenario`, `measured_step_ms` and,
for some, `measured_peak_allocated_gib`. The exit status is 1 if a limit is missed.
"""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from pipeloom.simulator import Scenario
from pipeloom.simulator.engine.memory import peak_memory_gib
from pipeloom.simulator.engine.scorer import score
from pipeloom.simulator.plan.draft import Draft
from pipeloom.simulator.planning.planner import make_draft
from pipeloom.simulator.spec.resolver import resolve

MEAN_LIMITS = {
    "korthikanti2022": 0.03,
    "narayanan2021": 0.05,
    "qi2024": 0.05,
    "vtrain": 0.09,
    "simumax_b200": 0.05,
}
WORST_LIMITS = {"korthikanti2022": 0.07}
MEMORY_LIMIT = 0.02


class Run(NamedTuple):
    source: str
    case: str
    fitted: bool
    draft: Draft
    step_ms: float
    peak_gib: float | None


def is_fitted(line: int) -> bool:
    """Pick one of each two lines: 0, 3, 5, 6, 9, ...

    Taking every other line would leave out a whole setting wherever a table alternates it.
    """
    return line.bit_count() % 2 == 0


def read_runs(folder: Path) -> list[Run]:
    runs = []
    for file in sorted(folder.glob("*.jsonl")):
        rows = [json.loads(line) for line in file.read_text().splitlines() if line.strip()]
        runs += [
            Run(
                file.stem,
                row["case"],
                is_fitted(line),
                make_draft(resolve(Scenario(**row["scenario"]))),
                row["measured_step_ms"],
                row.get("measured_peak_allocated_gib"),
            )
            for line, row in enumerate(rows)
            if "measured_step_ms" in row
        ]
    if not runs:
        sys.exit(f"{folder} has no .jsonl file with measured runs.")
    return runs


def report(
    name: str,
    errors: Sequence[tuple[Run, float]],
    mean_limit: float | None,
    worst_limit: float | None = None,
) -> bool:
    """Print one line of the table, and say whether it is within its limits."""
    sizes = [abs(error) for _, error in errors]
    halves = ([abs(e) for run, e in errors if run.fitted == half] for half in (True, False))
    figures = [fmean(sizes), *(fmean(half) if half else None for half in halves), max(sizes)]
    within = fmean(sizes) <= (mean_limit or 1e9) and max(sizes) <= (worst_limit or 1e9)
    limits = f"mean ≤ {mean_limit:.0%}" if mean_limit else "none"
    limits += f", worst ≤ {worst_limit:.0%}" if worst_limit else ""
    cells = "".join(f"{'-' if figure is None else f'{figure:.2%}':>10}" for figure in figures)
    print(f"{name:<28}{len(sizes):>5}{cells}  {limits}{'' if within else '  MISSED'}")
    return within


def main() -> int:
    parser = argparse.ArgumentParser(description="Compare the cost model with measured runs.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", action="store_true", help="also print every run's error")
    arguments = parser.parse_args()
    errors = [(run, score(run.draft) / run.step_ms - 1) for run in read_runs(arguments.folder)]
    if arguments.rows:
        for run, error in errors:
            half = "fitted" if run.fitted else "held out"
            print(f"{run.source:<18}{run.case:<42}{half:<10}{run.step_ms:>10,.0f} ms{error:>+9.1%}")
        print()

    titles = "".join(f"{title:>10}" for title in ("mean", "fitted", "held out", "worst"))
    print(f"{'Absolute error':<28}{'runs':>5}{titles}  limit")
    within = []
    for source in dict.fromkeys(run.source for run, _ in errors):
        own = [(run, error) for run, error in errors if run.source == source]
        within.append(report(source, own, MEAN_LIMITS.get(source), WORST_LIMITS.get(source)))
        memory = [
            (run._replace(fitted=False), max(peak_memory_gib(run.draft)) / run.peak_gib - 1)
            for run, _ in own
            if run.peak_gib
        ]
        if memory:
            within.append(report(f"{source}, peak memory", memory, MEMORY_LIMIT))
    return 0 if all(within) else 1


if __name__ == "__main__":
    sys.exit(main())
