"""The simulator's speed beside torch's own schedule simulator, on the same 1F1B jobs.

python benchmarks/simulator.py
"""

import subprocess
import sys
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from statistics import median

from torch.distributed.pipelining import schedules as torch_schedules

from pipeloom.simulator import Plan, Scenario, make_plan, simulate
from pipeloom.simulator.engine.scorer import score
from pipeloom.simulator.planning.planner import draft_of

PP, MICRO_BATCHES, ROUNDS = 16, 256, 9
DEEPSEEK = (
    "--model deepseek-v3 --pp 16 --dp 128 --ep 64 --zero 1 --global-batch-size 15360 --seq-len 4096"
)
# {label: the flags of `pipeloom simulate`, and the target in seconds}
PROCESSES = {
    "GPT-2": ("--model gpt2 --pp 4", 1),
    "DeepSeek-V3 on 2,048 GPUs": (DEEPSEEK, 2),
    "the same under DualPipeV, with ep_overlap": (
        f"{DEEPSEEK} --schedule DualPipeV --ep-overlap",
        2,
    ),
}


def plan_with(micro_batches: int) -> Plan:
    costs = {"p2p_ms": 0.25, "activation_gib": 1}
    return make_plan(Scenario(pp=PP, micro_batches=micro_batches, costs=costs))


def torch_simulation(plan: Plan) -> Callable[[], object]:
    """torch lowers the jobs itself, outside the timing, as ours are."""
    jobs = {
        rank: [torch_schedules._Action.from_str(str(job)) for job in listed]
        for rank, listed in enumerate(plan.jobs)
    }
    rank_of = plan.placement.__getitem__
    lowered = torch_schedules._add_send_recv(jobs, rank_of, PP)
    return partial(torch_schedules._simulate_comms_compute, lowered, rank_of, PP)


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def peak_bytes(work: Callable[[], object]) -> int:
    tracemalloc.start()
    work()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def main() -> None:
    plan, large = plan_with(MICRO_BATCHES), plan_with(10 * MICRO_BATCHES)
    command = [sys.executable, "-m", "pipeloom.cli", "simulate"]
    run = partial(subprocess.run, check=True, capture_output=True)
    runners: dict[str, Callable[[], object]] = {
        "torch": torch_simulation(plan),
        "score": partial(score, draft_of(plan)),
        "timeline": partial(simulate, plan),
        "large": partial(simulate, large),
        **{label: partial(run, command + flags.split()) for label, (flags, _) in PROCESSES.items()},
    }
    rounds = [{name: seconds(work) for name, work in runners.items()} for _ in range(ROUNDS)]
    took = {name: median(each[name] for each in rounds) for name in runners}
    jobs = sum(map(len, plan.jobs))
    print(f"pp {PP} × {MICRO_BATCHES} micro-batches, {jobs:,} jobs; medians of {ROUNDS} rounds")
    print(f"torch's _simulate_comms_compute  {jobs / took['torch']:>11,.0f} jobs/s")
    for name, label, target in (("score", "Scoring", 5), ("timeline", "The SimPy timeline", 1)):
        ratio = took["torch"] / took[name]
        print(f"{label:32} {jobs / took[name]:>11,.0f} jobs/s  {ratio:.1f} × (target ≥ {target})")
    memory = peak_bytes(runners["large"]) / peak_bytes(runners["timeline"])
    growth = took["large"] / took["timeline"]
    print(f"Ten times the jobs: {growth:.1f} × the time, {memory:.1f} × the memory (target ≤ 13)")
    print("`pipeloom simulate`, whole process:")
    for label, (_, target) in PROCESSES.items():
        print(f"  {label}: {took[label]:.2f} s (target ≤ {target})")


if __name__ == "__main__":
    main()
