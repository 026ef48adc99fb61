"""Reads a folder of measured runs, and sorts them into the groups whose error is reported."""

import json
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple


class Limits(NamedTuple):
    mean: float | None = None
    worst: float | None = None
    allocated_memory: float | None = None


NEMO_DENSE = "NeMo on H100, dense"
NEMO_B200 = "NeMo on B200"
H100_EXPERTS = "Experts across H100 nodes"
EARLIER = "Earlier Bridge releases"

# Any other group is one file, and has its name.
GROUPS = {
    NEMO_DENSE: Limits(0.06),
    "simumax_b200_moe_cp": Limits(0.07, allocated_memory=0.03),
    "foundry": Limits(0.09),
    "torchtitan": Limits(0.10),
    H100_EXPERTS: Limits(0.15),
    "korthikanti2022": Limits(0.03, worst=0.07),
    "narayanan2021": Limits(0.05),
    "qi2024": Limits(0.05),
    "vtrain": Limits(0.09),
    "simumax_b200": Limits(0.05, allocated_memory=0.02),
    NEMO_B200: Limits(),
    EARLIER: Limits(),
}

# A model that a source cut to fewer layers, or gave another vocabulary, is still that model.
_MODEL_KEYS = ("hidden", "heads", "ffn_hidden", "experts")


@dataclass(frozen=True)
class Run:
    source: str
    case: str
    group: str
    software: str
    scenario: dict[str, Any]
    step_ms: float
    allocated_gib: float | None
    reserved_gib: float | None

    @property
    def model(self) -> str:
        model = self.scenario["model"]
        return model if isinstance(model, str) else str([model.get(key) for key in _MODEL_KEYS])

    @property
    def layout(self) -> str:
        """Equal for runs that differ only in their number of replicas."""
        keys = {key: value for key, value in self.scenario.items() if key != "dp"}
        return json.dumps([self.software, keys], sort_keys=True)


def read_lines(folder: Path) -> list[tuple[str, dict[str, Any]]]:
    """Return each line of each file, with the file's name."""
    return [
        (file.stem, json.loads(line))
        for file in sorted(folder.glob("*.jsonl"))
        for line in file.read_text().splitlines()
        if line.strip()
    ]


def read_runs(folder: Path) -> list[Run]:
    runs = [_run(source, row) for source, row in read_lines(folder) if "measured_step_ms" in row]
    if not runs:
        sys.exit(f"{folder} has no .jsonl file with measured runs.")
    return _with_earlier_releases_apart(runs)


def weights(runs: Sequence[Run]) -> list[float]:
    """Return shares that sum to 1: equal for each model, and within it for each layout."""
    copies = Counter(run.layout for run in runs)
    layouts = Counter(model for model, _ in {(run.model, run.layout) for run in runs})
    return [1 / (len(layouts) * layouts[run.model] * copies[run.layout]) for run in runs]


def by_group(runs: Sequence[Run]) -> dict[str, list[Run]]:
    groups: dict[str, list[Run]] = {name: [] for name in GROUPS}
    for run in runs:
        groups.setdefault(run.group, []).append(run)
    return {name: own for name, own in groups.items() if own}


def _run(source: str, row: dict[str, Any]) -> Run:
    peaks = {"allocated": row.get("measured_peak_allocated_gib"), "reserved": None}
    if "measured_peak_gib" in row:
        peaks[row.get("memory_kind", "allocated")] = row["measured_peak_gib"]
    return Run(
        source,
        row["case"],
        _group(source, row["scenario"]),
        row.get("software", ""),
        row["scenario"],
        row["measured_step_ms"],
        peaks["allocated"],
        peaks["reserved"],
    )


def _group(source: str, scenario: dict[str, Any]) -> str:
    if source not in ("dgxc", "megatron_bridge", "megatron_moe"):
        return source
    if scenario["device"] == "b200":
        return NEMO_B200
    return H100_EXPERTS if "experts" in scenario["model"] else NEMO_DENSE


def _with_earlier_releases_apart(runs: list[Run]) -> list[Run]:
    """Megatron-Bridge timed a model on a device in several releases. The latest one counts."""
    releases = defaultdict(list)
    for run in runs:
        if run.source == "megatron_bridge":
            releases[run.model, run.scenario["device"]].append(run)
    earlier = {
        run.case
        for own in releases.values()
        for run in sorted(own, key=lambda run: run.software.split()[-1])[:-1]
    }
    return [replace(run, group=EARLIER) if run.case in earlier else run for run in runs]
