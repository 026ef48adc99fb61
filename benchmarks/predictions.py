"""How close predictions and replays come to real runs. Run it on an idle machine.

python benchmarks/predictions.py rehearsal
python benchmarks/predictions.py real
python benchmarks/predictions.py trace TRACE
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from statistics import fmean, median

from pipeloom.executor.launch.local_device import plan_for_this_machine
from pipeloom.executor.profiling.profiler import profile
from pipeloom.executor.training.launcher import launch_run
from pipeloom.executor.training.resolver import resolve_run
from pipeloom.simulator import Scenario
from pipeloom.simulator.analysis import analyze
from pipeloom.simulator.base.text import read_text
from pipeloom.simulator.schedules import AUTO, SCHEDULES
from pipeloom.simulator.spec.device import device_to_dict
from pipeloom.simulator.spec.run_options import RunOptions

SLEEPS = {"forward_ms": 10, "backward_input_ms": 10, "backward_weight_ms": 10, "p2p_ms": 2}
MODEL = {"layers": 8, "hidden": 256, "heads": 4, "vocab": 2048}
# The profile runs none of these orders or batch counts.
REAL_RUNS = [
    ("FThenB", 6),
    ("1F1B", 3),
    ("1F1B", 8),
    ("Eager1F1B", 12),
    ("Interleaved1F1B", 6),
    ("ZBH1", 8),
    ("ZBV", 6),
    ("DualPipeV", 8),
]


def run(scenario: Scenario, **flags: object) -> tuple[float, float]:
    """Return the predicted and the measured step."""
    summary = launch_run(resolve_run(scenario, RunOptions.parse(flags)), lambda _: None)
    return summary.predicted.step_ms, summary.measured_step_ms


def report(what: str, errors: list[float], target: float) -> None:
    sizes = list(map(abs, errors))
    print(
        f"{what}: median error {median(sizes):.1%}, mean {fmean(sizes):.1%}, "
        f"worst {max(sizes):.1%} (target {target:.0%})"
    )


def rehearse(options: argparse.Namespace) -> None:
    for pp in options.pp:
        errors = []
        for schedule in [*SCHEDULES, AUTO]:
            scenario = Scenario(pp=pp, micro_batches=2 * pp, schedule=schedule, costs=SLEEPS)
            if schedule == AUTO:  # Two stages on a rank would halve its jobs.
                scenario = scenario.replace(virtual_stages=1, auto_budget_s=0)
            predicted, measured = run(scenario, rehearse=True, steps=4)
            errors.append(measured / predicted - 1)
            print(f"pp {pp} {schedule:22}{predicted:8.0f} ms{measured:8.0f} ms{errors[-1]:+8.1%}")
        report(f"Rehearsal at {pp} ranks", errors, 0.05)


def train(options: argparse.Namespace) -> None:
    scenario = Scenario(model=options.model or MODEL, pp=2, seq_len=options.seq_len)
    device = profile(plan_for_this_machine(scenario).setup, options.seconds).device
    scenario = scenario.replace(device=device_to_dict(device))
    print(f"{'':22}{'measured':>11}{'predicted':>11}{'replayed':>11}")
    predictions, replays = [], []
    for schedule, micro_batches in REAL_RUNS:
        with tempfile.TemporaryDirectory() as out:
            variant = scenario.replace(schedule=schedule, micro_batches=micro_batches)
            predicted, measured = run(variant, steps=options.steps, out=out, no_save=True)
            replayed = analyze(out).replayed_step_ms
        predictions.append(predicted / measured - 1)
        replays.append(replayed / measured - 1)
        name = f"{schedule} × {micro_batches}"
        print(f"{name:22}{measured:8.0f} ms{predictions[-1]:+11.1%}{replays[-1]:+11.1%}")
    report(f"Prediction on {device.name}", predictions, 0.10)
    report("Replay", replays, 0.04)


def replay(options: argparse.Namespace) -> None:
    _replay(options.trace, "The trace")
    with tempfile.TemporaryDirectory() as folder:
        wide = Path(folder) / "wide.json"
        events = _repeated(json.loads(read_text(options.trace)), options.copies)
        wide.write_text(json.dumps(events))
        _replay(wide, f"With its replicas repeated, {len(events):,} events")


def _repeated(events: list[dict], copies: int) -> list[dict]:
    replicas = 1 + max(event["pid"] for event in events)
    return [
        event | {"pid": event["pid"] + copy * replicas}
        for copy in range(copies)
        for event in events
        if event["name"] != "process_name"
    ]


def _replay(trace: Path, what: str) -> None:
    start = time.perf_counter()
    found = analyze(trace).to_dict()
    seconds = time.perf_counter() - start
    error = found["replayed_step_ms"] / found["measured_step_ms"] - 1
    ranks = found["scenario"]["pp"] * found["scenario"]["dp"]
    print(
        f"{what}, {ranks} ranks: measured {found['measured_step_ms']:,.0f} ms, replay {error:+.1%} "
        f"(target 3%), slowest {found['slowest']}, in {seconds:.1f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parts = parser.add_subparsers(required=True)
    part = parts.add_parser("rehearsal", help="sleeping jobs against the simulator")
    part.add_argument("--pp", type=int, nargs="+", default=[4, 8])
    part.set_defaults(work=rehearse)
    part = parts.add_parser("real", help="2-rank training against its profile and its replay")
    part.add_argument("--model")
    part.add_argument("--seq-len", type=int, default=128)
    part.add_argument("--seconds", type=float, default=8.0)
    part.add_argument("--steps", type=int, default=11)
    part.set_defaults(work=train)
    part = parts.add_parser("trace", help="a cluster's trace against its replay")
    part.add_argument("trace", type=Path)
    part.add_argument("--copies", type=int, default=18)
    part.set_defaults(work=replay)
    options = parser.parse_args()
    options.work(options)


if __name__ == "__main__":
    main()
