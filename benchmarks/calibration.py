"""Calibrates to a few runs, and reports the error on the others.

    python benchmarks/calibration.py FOLDER [--draws N] [--all-sources]

FOLDER is the one that accuracy.py reads. It has no crashed runs, so the second part invents
software, and prices layout sweeps under it in place of running them.
"""

import argparse
import json
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

from measured_runs import read_runs

from pipeloom.simulator import InputError, Result, Scenario, calibrate, make_plan, simulate

Row = dict[str, Any]

# Unfused kernels, 16-bit gradients, an fp32 loss and a wasteful allocator, on a slow network.
SOFTWARE = {
    "framework": {"base": "torchtitan", "runtime": "megatron", "attention_speed": 0.7},
    "grad_dtype": "bf16",
    "device": {"base": "h100", "logit_copies": 3, "reserve_share": 0.14},
    "inter_node_gbit_s": 200,
}
TIME_NOISE, MEMORY_NOISE = 0.03, 0.015
SWEEPS = list(product(("llama3-8b", "qwen2.5-32b", "llama3-70b"), (4096, 8192), (64, 128)))


def priced(scenario: Row, **keys: Any) -> Result:
    return simulate(make_plan(Scenario(**scenario | keys)))


def error(rows: Sequence[Row], **keys: Any) -> float:
    timed = [row for row in rows if "measured_step_ms" in row]
    return fmean(
        abs(priced(row["scenario"], **keys).step_ms / row["measured_step_ms"] - 1) for row in timed
    )


def published(folder: Path, draws: int, all_sources: bool) -> None:
    sets = defaultdict(list)
    for run in read_runs(folder):
        if run.source == "foundry" or all_sources:
            scenario = run.scenario | ({"framework": "megatron"} if run.source == "foundry" else {})
            row = {"scenario": scenario, "measured_step_ms": run.step_ms}
            sets[run.source, json.dumps(run.scenario["device"]).strip('"')].append(row)
    print(f"{'Error on the other runs':<34}{'runs':>5}{'before':>8}{'after':>8}{'worst':>8}  harm")
    for (source, device), rows in sets.items():
        for count in (size for size in (3, 6, 12) if size + 3 <= len(rows)):
            pairs = []
            for seed in range(draws):
                order = random.Random(seed).sample(rows, len(rows))
                others, fitted = order[count:][:30], calibrate(order[:count]).device
                pairs.append((error(others), error(others, device=fitted)))
            before, after = zip(*pairs)
            harm = max(0, *(new - old for old, new in pairs))
            cells = f"{fmean(before):>8.1%}{fmean(after):>8.1%}{max(after):>8.1%}{harm:>6.1%}"
            print(f"{f'{source}, {device}':<34.33}{count:>5}{cells}", flush=True)


def sweep(model: str, seq_len: int, gpus: int, rng: random.Random) -> Iterator[Row]:
    layouts = product((1, 2, 4, 8), (1, 2, 4, 8), (1, 2, 4), ("none", "full"))
    for tp, pp, size, recompute in layouts:
        scenario = {"model": model, "device": "h100", "seq_len": seq_len, "zero": 1}
        scenario |= {"tp": tp, "pp": pp, "dp": gpus // (tp * pp), "micro_batch_size": size}
        scenario |= {"recompute": recompute, "sequence_parallel": tp > 1, "global_batch_size": 256}
        try:
            truth = priced(scenario, **SOFTWARE)
        except InputError:
            continue
        peak_gib = max(truth.peak_memory_gib) * rng.gauss(1, MEMORY_NOISE)
        limit_gib = 80 * (1 - 0.14)
        if peak_gib <= limit_gib:
            step_ms = truth.step_ms * rng.gauss(1, TIME_NOISE)
            yield {"scenario": scenario, "measured_step_ms": step_ms}
        elif peak_gib < 2 * limit_gib:  # Nobody tries the others.
            yield {"scenario": scenario, "out_of_memory": True}


def judge(sweeps: Sequence[Sequence[Row]], seen: Sequence[Row], device: Any) -> list[float]:
    """Return the error, the wrong verdicts, the picks that crash, and the picks' lost time."""
    errors, wrong, crashes, losses = [], 0, 0, []
    for rows in sweeps:
        results = [(priced(row["scenario"], device=device), row) for row in rows]
        for result, row in (each for each in results if each[1] not in seen):
            wrong += result.fits == ("out_of_memory" in row)
            if "measured_step_ms" in row:
                errors.append(abs(result.step_ms / row["measured_step_ms"] - 1))
        safe = [each for each in results if each[0].fit == "safe"]
        _, pick = min(safe, key=lambda each: each[0].step_ms)
        best_ms = min(row.get("measured_step_ms", 1e12) for row in rows)
        crashes += "out_of_memory" in pick
        losses += [pick["measured_step_ms"] / best_ms - 1] if "measured_step_ms" in pick else []
    return [fmean(errors), wrong, crashes, fmean(losses or [0])]


def invented(draws: int) -> None:
    rng = random.Random(0)
    sweeps = [list(sweep(*each, rng)) for each in SWEEPS]
    rows = [row for each in sweeps for row in each]
    timed, crashed = ([r for r in rows if ("out_of_memory" in r) == oom] for oom in (False, True))
    print(f"\nInvented software: {len(sweeps)} sweeps, {len(timed)} timed, {len(crashed)} crashed")
    print(f"{'':<30}{'error':>8}{'wrong verdicts':>16}{'picks that crash':>18}{'pick slower':>13}")
    for draw in range(draws + 1):
        seen = [*rng.sample(timed, 20), *rng.sample(crashed, 20)] if draw else []
        mean, wrong, crashes, loss = judge(sweeps, seen, calibrate(seen).device if seen else "h100")
        title = f"20 timed, 20 crashed, draw {draw}" if draw else "The preset"
        print(f"{title:<30}{mean:>8.1%}{wrong:>16}{crashes:>18}{loss:>13.1%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Calibrate to a few runs; judge on the others.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--draws", type=int, default=8, help="of the runs to calibrate to")
    parser.add_argument("--all-sources", action="store_true", help="also those fitted already")
    arguments = parser.parse_args()
    published(arguments.folder, arguments.draws, arguments.all_sources)
    invented(arguments.draws)


if __name__ == "__main__":
    main()
