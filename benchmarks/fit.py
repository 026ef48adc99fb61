"""Fits the presets' free constants to measured runs, and reports the error on unseen models.

    python benchmarks/fit.py FOLDER [--rounds N]

FOLDER is the one that accuracy.py reads. A round linearises the logarithm of each step time in the
logarithms of the constants, first around the presets' values, and solves that. Each model is then
left out in turn: the constants are fitted without any run of it, and its runs are priced with them.
"""

import argparse
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np
from free_constants import FREE, chip_of
from measured_runs import EARLIER, NEMO_B200, Run, by_group, read_runs, weights
from scipy.optimize import least_squares

from pipeloom.simulator import Scenario
from pipeloom.simulator.costs.prices import price
from pipeloom.simulator.engine.scorer import score
from pipeloom.simulator.plan.draft import Draft
from pipeloom.simulator.planning.overlap.pairs import with_priced_pairs
from pipeloom.simulator.planning.planner import make_draft
from pipeloom.simulator.spec.resolver import resolve

NOISE = 0.03  # Larger errors count by their size, not its square, so outliers weigh less.
PULL = 0.015  # A constant that moves by its spread costs what this error in one model does.
WEIGHTS = {NEMO_B200: 0.2}  # These ran with MXFP8 or CUDA graphs, which have no price.
STEP = 0.05  # Of a logarithm, for a derivative.

START, LOWEST, HIGHEST = np.log([(free.start, free.lowest, free.highest) for free in FREE]).T
SPREAD = np.log([free.spread for free in FREE])


def log_error(run: Run, draft: Draft, logs: np.ndarray) -> float:
    setup = draft.setup
    for free, value in zip(FREE, np.exp(logs).tolist()):
        setup = free.applied(setup, value)
    repriced = replace(draft, setup=setup, costs=price(setup, draft.stages))
    return float(np.log(score(with_priced_pairs(repriced, draft.pairs)) / run.step_ms))


def linearise(
    runs: Sequence[Run], drafts: Sequence[Draft], logs: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the errors at `logs` and their derivatives, which a layout's runs share."""
    errors = np.array([log_error(run, draft, logs) for run, draft in zip(runs, drafts)])
    layouts = defaultdict(list)
    for row, run in enumerate(runs):
        layouts[run.layout].append(row)
    slopes = np.zeros((len(runs), len(FREE)))
    for column, free in enumerate(FREE):
        moved = logs + STEP * (np.arange(len(FREE)) == column)
        for rows in layouts.values():
            row = rows[len(rows) // 2]
            if free.touches(drafts[row].setup):
                change = log_error(runs[row], drafts[row], moved) - errors[row]
                slopes[rows, column] = change / STEP
    return errors, slopes


def fit_weights(runs: Sequence[Run]) -> np.ndarray:
    """Each group weighs the root of its number of models."""
    shares = {}
    for name, own in by_group(runs).items():
        total = len({run.model for run in own}) ** 0.5 * WEIGHTS.get(name, 1)
        shares |= {id(run): total * share for run, share in zip(own, weights(own))}
    return np.array([shares[id(run)] for run in runs])


def solve(errors: np.ndarray, slopes: np.ndarray, at: np.ndarray, shares: np.ndarray) -> np.ndarray:
    def residuals(logs: np.ndarray) -> np.ndarray:
        moved = errors + slopes @ (logs - at)
        softened = moved * np.sqrt(2 / (1 + np.hypot(1, moved / NOISE)))
        return np.concatenate([np.sqrt(shares) * softened, PULL * (logs - START) / SPREAD])

    return np.asarray(least_squares(residuals, START, bounds=(LOWEST, HIGHEST)).x)


def print_errors(title: str, groups: dict[str, list[Run]], *columns: dict[int, float]) -> None:
    print(f"\n{title:<36}{'runs':>5}{'models':>8}{'fitted':>9}{'left out':>10}")
    for name, own in groups.items():
        means = (fmean([errors[id(run)] for run in own], weights(own)) for errors in columns)
        cells = "".join(f"{mean:>9.1%} " for mean in means).rstrip()
        print(f"{name:<36}{len(own):>5}{len({run.model for run in own}):>8}{cells}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Fit the presets' constants to measured runs.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=1, help="more, if the constants move far")
    arguments = parser.parse_args()
    runs = [run for run in read_runs(arguments.folder) if run.group != EARLIER]
    drafts = [make_draft(resolve(Scenario(**run.scenario))) for run in runs]
    shares = fit_weights(runs)
    logs = np.log([free.preset_value() for free in FREE])
    for _ in range(max(1, arguments.rounds)):
        at = logs
        errors, slopes = linearise(runs, drafts, at)
        logs = solve(errors, slopes, at, shares)
    for free, value in zip(FREE, np.exp(logs)):
        print(f"{', '.join(free.presets)}: {free.key}: {value:.3g} (is {free.preset_value():.3g})")

    without = {
        model: solve(errors, slopes, at, shares * [run.model != model for run in runs])
        for model in {run.model for run in runs}
    }
    fitted, left_out = {}, {}
    kinds = defaultdict(list)
    for run, draft in zip(runs, drafts):
        fitted[id(run)] = abs(np.expm1(log_error(run, draft, logs)))
        left_out[id(run)] = abs(np.expm1(log_error(run, draft, without[run.model])))
        setup = draft.setup
        kind = "experts" if "experts" in run.scenario["model"] else "dense"
        kinds[f"{chip_of(setup)}, {setup.framework.name}, {kind}"].append(run)
    print_errors("Mean absolute error", by_group(runs), fitted, left_out)
    print_errors("For measured_errors", dict(sorted(kinds.items())), fitted, left_out)


if __name__ == "__main__":
    main()
