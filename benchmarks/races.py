"""Times runners in turns on the same ranks, and compares two of them with an interval."""

from collections.abc import Callable, Mapping, Sequence
from statistics import median
from time import perf_counter
from typing import NamedTuple

import torch
import torch.distributed as dist
from scipy.stats import binom
from torch.distributed import pipelining

RANKS = 2
TORCH_SCHEDULES = {
    "1F1B": pipelining.Schedule1F1B,
    "Interleaved1F1B": pipelining.ScheduleInterleaved1F1B,
    "InterleavedZeroBubble": pipelining.ScheduleInterleavedZeroBubble,
    "ZBV": pipelining.ScheduleZBVZeroBubble,
}


class Figure(NamedTuple):
    name: str
    ratio: float
    low: float  # With `high`, the 95% interval of the median ratio.
    high: float
    target: float
    detail: str

    @property
    def verdict(self) -> str:
        return "met" if self.high <= self.target else "MISSED" if self.low > self.target else "tied"


class Runner:
    """One way to run a step. `modules` holds this rank's stages."""

    def __init__(self, device):
        self.device, self.modules = device, {}

    def timed_step_ms(self):
        for module in self.modules.values():
            module.zero_grad()
        self.barrier()
        start = perf_counter()
        self.step()
        self.barrier()
        return 1000 * (perf_counter() - start)

    def barrier(self):
        dist.all_reduce(torch.zeros(1, device=self.device))
        if self.device.type == "cuda":
            torch.cuda.synchronize()


class TorchRunner(Runner):
    """torch.distributed.pipelining, with the stages placed as `plan` has them."""

    def __init__(self, plan, build_stage, loss_fn, batch, device):
        super().__init__(device)
        name, count = plan.setup.schedule, len(plan.stages)
        own = [index for index, rank in enumerate(plan.placement) if rank == dist.get_rank()]
        self.modules = {index: build_stage(index) for index in own}
        stages = [pipelining.PipelineStage(self.modules[at], at, count, device) for at in own]
        self.schedule = TORCH_SCHEDULES[name](
            stages[0] if name == "1F1B" else stages, plan.setup.micro_batches, loss_fn=loss_fn
        )
        self.arguments = batch[:1] if 0 in own else ()
        self.keywords = {"target": batch[1]} if count - 1 in own else {}

    def step(self):
        self.schedule.step(*self.arguments, **self.keywords, return_outputs=False)


def time_in_turns(runners: Mapping[str, Runner], rounds: int) -> dict[str, list[float]]:
    """Return each runner's step times. The order alternates, so that none always goes first."""
    times = {name: [] for name in runners}
    for number in range(-2, rounds):
        for name in list(runners)[:: -1 if number % 2 else 1]:
            step_ms = runners[name].timed_step_ms()
            times[name] += [step_ms] * (number >= 0)
    return times


def compared(name: str, times, ours: str, theirs: str, target: float) -> Figure:
    """The interval is between two order statistics of the rounds' ratios (the sign test)."""
    ratios = sorted(a / b for a, b in zip(times[ours], times[theirs]))
    outside = max(0, int(binom.ppf(0.025, len(ratios), 0.5)) - 1)
    detail = f"{ours} {median(times[ours]):.1f} ms, {theirs} {median(times[theirs]):.1f} ms"
    return Figure(name, median(ratios), ratios[outside], ratios[-1 - outside], target, detail)


def best_against_best(name: str, times, target: float) -> Figure:
    best = (
        min((key for key in times if key.startswith(whose)), key=lambda key: median(times[key]))
        for whose in ("our", "torch's")
    )
    return compared(name, times, *best, target)


def run_parts(world, parts: Sequence[Callable], *arguments) -> tuple[str, list[Figure]]:
    figures = []
    for part in parts:
        world.begin_phase(part.__name__, open_ended=True)
        figures += part(world.device, *arguments)
    return str(world.backend), figures


def report(backend: str, figures: Sequence[Figure]) -> bool:
    """Print the figures, and say whether a target lies below a whole interval."""
    print(f"torch {torch.__version__}, {RANKS} ranks on {backend}")
    for each in figures:
        interval = f"{each.ratio:6.3f} ({each.low:.3f} to {each.high:.3f})"
        print(f"{each.name:<42}{interval}  ≤ {each.target:.2f} {each.verdict:<7}{each.detail}")
    return any(each.verdict == "MISSED" for each in figures)
