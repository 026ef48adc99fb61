"""Auto's step times and running times, each beside its target.

    python benchmarks/auto.py [--random N]

The exit status is 1 if a target is missed.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from random import Random
from time import perf_counter
from typing import Any, NamedTuple

from pipeloom.simulator import Scenario, compare
from pipeloom.simulator.engine.memory import fits
from pipeloom.simulator.engine.scorer import score
from pipeloom.simulator.planning.auto import draft_auto
from pipeloom.simulator.spec.resolver import resolve

REFERENCE_CASES = Path(__file__).parents[1] / "tests" / "data" / "auto_schedules.jsonl"
BUDGET_S = Scenario().auto_budget_s
PROVED_MARGIN, UNPROVED_MARGIN = 0.005, 0.02


class Answer(NamedTuple):
    heuristic_ms: float
    step_ms: float
    bound_ms: float
    seconds: float
    fits: bool


def answer(keys: dict[str, Any]) -> Answer:
    setup = resolve(Scenario(**keys))
    heuristic_ms = score(draft_auto(setup, use_solver=False))
    start = perf_counter()
    draft = draft_auto(setup)
    seconds = perf_counter() - start
    assert draft.bound is not None
    return Answer(heuristic_ms, score(draft), draft.bound.lower_bound_ms, seconds, fits(draft))


def report(name: str, found: Answer, reference_ms: float, target_ms: float) -> bool:
    met = found.fits and found.step_ms <= target_ms + 1e-6 and found.seconds <= BUDGET_S
    over = [ms / reference_ms - 1 for ms in (found.heuristic_ms, found.step_ms, target_ms)]
    gap = 1 - found.bound_ms / found.step_ms
    shares = "".join(f"{round(share, 6) + 0:>+11.2%}" for share in over)
    print(f"{name:42}{shares}{gap:8.2%}{found.seconds:7.1f} s  {'ok' if met else 'MISSED'}")
    return met


def heading(title: str) -> None:
    print(f"\n{title:42}{'heuristic':>11}{'Auto':>11}{'target':>11}{'gap':>8}{'time':>9}")


def reference_cases() -> Iterator[bool]:
    heading("Over the best known step")
    for case in map(json.loads, REFERENCE_CASES.read_text().splitlines()):
        margin = PROVED_MARGIN if case["proved_optimal"] else UNPROVED_MARGIN
        target_ms = min(case["best_known_ms"] * (1 + margin), case["zero_bubble_heuristic_ms"])
        yield report(case["case"], answer(case["scenario"]), case["best_known_ms"], target_ms)


def random_cases(count: int) -> Iterator[bool]:
    """Cases of the same kinds. Their optimum is not known, but it is no lower than the bound."""
    heading("Over Auto's own bound")
    for seed in range(count):
        name, keys = random_case(Random(seed))
        found = answer(keys)
        proved = found.step_ms - found.bound_ms < 1e-6
        margin = PROVED_MARGIN if proved else UNPROVED_MARGIN
        yield report(name, found, found.bound_ms, found.bound_ms * (1 + margin))


def random_case(dice: Random) -> tuple[str, dict[str, Any]]:
    pp = dice.choice((4, 6, 8))
    micro_batches = dice.randint(2 * pp, 3 * pp)
    cap = dice.choice((pp - 1, pp, pp * 3 // 2, 2 * pp))
    slow, factor = dice.randrange(pp), dice.uniform(1.1, 1.5)
    kinds = {
        "one slow stage": ([factor if stage == slow else 1.0 for stage in range(pp)], 0.5),
        "heavy last stage": ([1.0] * (pp - 1) + [factor], 0.5),
        "uneven stages": ([dice.uniform(0.8, 1.25) for _ in range(pp)], 0.5),
        "slow link": ([1.0] * pp, dice.choice((3.0, 5.0))),
    }
    kind = dice.choice(list(kinds))
    factors, p2p_ms = kinds[kind]
    times = {
        "forward_ms": 10,
        "backward_input_ms": dice.uniform(9, 13),
        "backward_weight_ms": dice.uniform(6, 10),
    }
    costs = {key: [round(ms * each, 1) for each in factors] for key, ms in times.items()}
    return f"{kind}, pp={pp}, m={micro_batches}, cap={cap}", {
        "schedule": "Auto",
        "pp": pp,
        "virtual_stages": 1,
        "micro_batches": micro_batches,
        "memory_gib": cap,
        "costs": costs | {"p2p_ms": p2p_ms, "activation_gib": 1},
    }


def large_cases() -> Iterator[bool]:
    print(f"\npp 32, 256 micro-batches, any placement: the whole command, target {BUDGET_S:.0f} s")
    times = {"forward_ms": 10, "backward_input_ms": 11, "backward_weight_ms": 8, "p2p_ms": 0.5}
    cases: dict[str, dict[str, Any]] = {
        "a slow rank, 3/4 of 1F1B's memory": {
            "costs": times | {"activation_gib": 1},
            "memory_gib": 24,
            "slow_ranks": {9: 1.1},
        },
        "gpt3-175b, tp 8": {"model": "gpt3-175b", "tp": 8, "sequence_parallel": True},
    }
    for name, keys in cases.items():
        scenario = Scenario(pp=32, micro_batches=256, **keys)
        named = compare(scenario).results[0]
        result, seconds = run_command(scenario.replace(schedule="Auto"))
        met = result["fits"] and result["step_ms"] <= named.step_ms + 1e-6 and seconds <= BUDGET_S
        versus = f"{result['step_ms'] / named.step_ms - 1:+.2%} against {named.schedule}"
        figures = f"{versus:33}{result['gap']:8.2%}{seconds:7.1f} s"
        print(f"{name:42}{figures}  {'ok' if met else 'MISSED'}")
        yield met


def run_command(scenario: Scenario) -> tuple[dict[str, Any], float]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "scenario.json")
        path.write_text(json.dumps(scenario.to_dict()))
        command = [sys.executable, "-m", "pipeloom.cli", "simulate", str(path), "--json"]
        start = perf_counter()
        printed = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
        return json.loads(printed), perf_counter() - start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--random", type=int, default=16, help="how many seeded cases to add")
    count = parser.parse_args().random
    met = [*reference_cases(), *random_cases(count), *large_cases()]
    print(f"\n{sum(met)} of {len(met)} targets met")
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
