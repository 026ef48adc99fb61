"""Fits a device's free constants to half of the measured runs, and prints them for its file.

    python benchmarks/fit_devices.py FOLDER

FOLDER is the one that accuracy.py reads. Constants that are not listed here keep the values in the
device's file, since the runs cannot tell them apart.
"""

import argparse
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from accuracy import Run, read_runs
from scipy.optimize import least_squares

from pipeloom.simulator.costs.prices import price
from pipeloom.simulator.engine.scorer import score


class Free(NamedTuple):
    start: float
    lowest: float
    highest: float


FREE = {
    "a100-80gb": {
        "matmul_efficiency": Free(0.8, 0.3, 0.87),  # The best matmul seen is 271 of 312 TFLOP/s.
        "matmul_half_outputs": Free(1.8e6, 1e5, 1e7),  # Half a wave: 54 tiles of 128 × 256.
        "softmax_efficiency": Free(0.5, 0.2, 0.9),
        "job_overhead_us": Free(500, 10, 5000),
        "intra_node_efficiency": Free(0.8, 0.3, 0.9),
        "intra_node_latency_us": Free(10, 2, 100),
    },
    "b200": {
        "memory_efficiency": Free(0.6, 0.2, 0.9),
        "intra_node_latency_us": Free(10, 2, 100),
        "collective_launch_us": Free(400, 20, 2000),
    },
}
NOISE = 0.02  # Larger errors count by their size, not its square, so outliers weigh less.
PULL_TO_START = 0.005  # Regularises the constants that the runs do not determine.


def error(run: Run, constants: Mapping[str, float]) -> float:
    draft = run.draft
    setup = replace(draft.setup, device=draft.setup.device.model_copy(update=constants))
    step_ms = score(replace(draft, setup=setup, costs=price(setup, draft.stages)))
    return float(np.log(step_ms / run.step_ms))


def fit(runs: Sequence[Run], free: Mapping[str, Free]) -> dict[str, float]:
    """Each source weighs the same, however many runs it has."""
    start, lowest, highest = np.log(list(free.values())).T
    counts = Counter(run.source for run in runs)
    weights = np.array([counts[run.source] ** -0.5 for run in runs])

    def constants(logs: np.ndarray) -> dict[str, float]:
        return dict(zip(free, np.exp(logs).tolist()))

    def residuals(logs: np.ndarray) -> np.ndarray:
        errors = np.array([error(run, constants(logs)) for run in runs])
        softened = errors * np.sqrt(2 / (1 + np.hypot(1, errors / NOISE)))
        return np.concatenate([weights * softened, PULL_TO_START * (logs - start)])

    return constants(least_squares(residuals, start, bounds=(lowest, highest), ftol=1e-4).x)


def main() -> None:
    parser = argparse.ArgumentParser(description="Fit device constants to measured runs.")
    parser.add_argument("folder", type=Path)
    fitted = [run for run in read_runs(parser.parse_args().folder) if run.fitted]
    for name, free in FREE.items():
        if runs := [run for run in fitted if run.draft.setup.device_name == name]:
            print(f"# {name}, from {len(runs)} runs")
            for key, value in fit(runs, free).items():
                print(f"{key}: {value:.3g}")


if __name__ == "__main__":
    main()
