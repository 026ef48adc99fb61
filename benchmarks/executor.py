"""Step times of Pipeloom's executor and of torch.distributed.pipelining, on the same modules.

    python benchmarks/executor.py [--only tiny|transformer|split|recording] [--rounds N]

Two ranks run every runner in turn, round after round, and each figure is the median of the
rounds' ratios. It uses the GPUs if there are any. Exit status 1 means that a target was missed.
"""

import argparse
import sys
from collections.abc import Callable
from statistics import median
from time import perf_counter
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining

from pipeloom.executor import Pipeline
from pipeloom.executor.launch import launch
from pipeloom.executor.runtime.recording import Recording
from pipeloom.simulator import Scenario, make_plan

RANKS = 2
NOISE = 0.02  # Allowed on a target of "no slower".
TORCH_SCHEDULES = {
    "1F1B": pipelining.Schedule1F1B,
    "Interleaved1F1B": pipelining.ScheduleInterleaved1F1B,
    "InterleavedZeroBubble": pipelining.ScheduleInterleavedZeroBubble,
    "ZBV": pipelining.ScheduleZBVZeroBubble,
}
loss_fn = nn.functional.mse_loss


class Block(nn.Module):
    """A pre-norm transformer layer."""

    def __init__(self, hidden, heads=4):
        super().__init__()
        self.heads = heads
        self.norm, self.qkv = nn.LayerNorm(hidden), nn.Linear(hidden, 3 * hidden)
        self.out = nn.Linear(hidden, hidden)
        up, down = nn.Linear(hidden, 4 * hidden), nn.Linear(4 * hidden, hidden)
        self.mlp = nn.Sequential(nn.LayerNorm(hidden), up, nn.GELU(), down)

    def forward(self, x):
        qkv = self.qkv(self.norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(*qkv, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Workload(NamedTuple):
    build_stage: Callable[[int], nn.Module]  # From the number of stages.
    micro_batches: int
    micro_batch_shape: tuple[int, ...]


TINY = Workload(lambda stages: nn.Sequential(nn.Linear(32, 32), nn.ReLU()), 32, (4, 32))
TRANSFORMER = Workload(
    lambda stages: nn.Sequential(*(Block(256) for _ in range(8 // stages))), 8, (1, 128, 256)
)


class Figure(NamedTuple):
    name: str
    ratio: float
    target: float
    detail: str


class Runner:
    """One way to run a workload's step. `modules` holds this rank's stages."""

    def __init__(self, work, schedule, device, pp=RANKS):
        self.plan = make_plan(Scenario(pp=pp, micro_batches=work.micro_batches, schedule=schedule))
        self.work, self.device = work, device
        rows, *rest = work.micro_batch_shape
        torch.manual_seed(0)
        self.inputs, self.targets = torch.randn(2, work.micro_batches * rows, *rest).to(device)
        self.modules = {}

    def build_stage(self, index):
        torch.manual_seed(index)
        self.modules[index] = self.work.build_stage(len(self.plan.stages)).to(self.device)
        return self.modules[index]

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

    def grads(self):
        return [p.grad for module in self.modules.values() for p in module.parameters()]


class PipeloomRunner(Runner):
    def __init__(self, work, schedule, device, **options):
        super().__init__(work, schedule, device)
        self.pipeline = Pipeline(self.plan, self.build_stage, loss_fn, **options)

    def step(self):
        self.pipeline.step(self.inputs, self.targets)


class Unrecorded(PipeloomRunner):
    """Also drops the marks that `record=False` keeps, without times, for fault messages."""

    def __init__(self, *args):
        super().__init__(*args, record=False)

    def step(self):
        mark, Recording.mark = Recording.mark, lambda *_: None
        super().step()
        Recording.mark = mark


class TorchRunner(Runner):
    def __init__(self, work, schedule, device):
        super().__init__(work, schedule, device)
        count = len(self.plan.stages)
        stages = [
            pipelining.PipelineStage(self.build_stage(index), index, count, device)
            for index, rank in enumerate(self.plan.placement)
            if rank == dist.get_rank()
        ]
        own = stages[0] if schedule == "1F1B" else stages
        self.schedule = TORCH_SCHEDULES[schedule](own, work.micro_batches, loss_fn=loss_fn)
        self.arguments = (self.inputs,) if 0 in self.modules else ()
        self.keywords = {"target": self.targets} if count - 1 in self.modules else {}

    def step(self):
        self.schedule.step(*self.arguments, **self.keywords, return_outputs=False)


def time_in_turns(runners, rounds):
    """Return each runner's step times. The order alternates, so that none always goes first."""
    times = {name: [] for name in runners}
    for number in range(-2, rounds):
        for name in list(runners)[:: -1 if number % 2 else 1]:
            step_ms = runners[name].timed_step_ms()
            times[name] += [step_ms] * (number >= 0)
    return times


def compared(name, times, ours, theirs, target):
    ratio = median(a / b for a, b in zip(times[ours], times[theirs]))
    detail = f"{ours} {median(times[ours]):.1f} ms, {theirs} {median(times[theirs]):.1f} ms"
    return Figure(name, ratio, target, detail)


def time_against_torch(work, ours, torchs, device, rounds):
    runners = {f"our {name}": PipeloomRunner(work, name, device) for name in ours}
    runners |= {f"torch's {name}": TorchRunner(work, name, device) for name in torchs}
    times = time_in_turns(runners, rounds)
    for name in set(ours) & set(torchs):  # The times compare only if both did the same work.
        grads = (runners[f"{whose} {name}"].grads() for whose in ("our", "torch's"))
        torch.testing.assert_close(*grads, rtol=1e-3, atol=1e-5)
    return times


def tiny(device, rounds):
    targets = {"1F1B": 0.90, "Interleaved1F1B": 0.75, "ZBV": 0.75}
    times = time_against_torch(TINY, targets, targets, device, 4 * rounds)
    for name, target in targets.items():
        yield compared(f"Tiny stages, {name}", times, f"our {name}", f"torch's {name}", target)


def transformer(device, rounds):
    ours = ("1F1B", "ZBH1", "ZBH2", "InterleavedZeroBubble", "ZBV")
    times = time_against_torch(TRANSFORMER, ours, TORCH_SCHEDULES, device, rounds)
    for name, target in (("1F1B", 1.0 + NOISE), ("ZBV", 0.85)):
        yield compared(f"Transformer, {name}", times, f"our {name}", f"torch's {name}", target)
    best = (
        min((name for name in times if name.startswith(whose)), key=lambda n: median(times[n]))
        for whose in ("our", "torch's")
    )
    yield compared("Transformer, best against best", times, *best, 0.93)


def split(device, rounds):
    """The jobs' own times, from measured timelines of the same stages."""
    runners = {
        "I + W": PipeloomRunner(TRANSFORMER, "ZBH1", device),
        "B": PipeloomRunner(TRANSFORMER, "1F1B", device),
    }
    times = {name: [] for name in runners}
    time_in_turns(runners, rounds=0)
    for _ in range(rounds):
        for name, runner in runners.items():
            runner.timed_step_ms()
            spans = [span for own in runner.pipeline.timeline().jobs for span in own]
            times[name].append(sum(s.end_ms - s.start_ms for s in spans if s.job.kind != "F"))
    yield compared("Split backward", times, "I + W", "B", 1.05)


def recording(device, rounds):
    """Tiny stages are the worst case: the recording's cost per job is the same for any stage."""
    runners = {
        "recorded": PipeloomRunner(TINY, "1F1B", device),
        "unrecorded": Unrecorded(TINY, "1F1B", device),
    }
    yield compared("Recording", time_in_turns(runners, 20 * rounds), *runners, 1.02)


PARTS = {part.__name__: part for part in (tiny, transformer, split, recording)}


def run_parts(world, names, rounds) -> tuple[str, list[Figure]]:
    figures = [figure for name in names for figure in PARTS[name](world.device, rounds)]
    return str(world.backend), figures


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=PARTS, action="append")
    parser.add_argument("--rounds", type=int, default=21)
    options = parser.parse_args()
    arguments = (options.only or [*PARTS], options.rounds)
    backend, figures = launch(run_parts, arguments, mesh=[("pp", RANKS)])
    print(f"torch {torch.__version__}, {RANKS} ranks on {backend}")
    for name, ratio, target, detail in figures:
        verdict = "met" if ratio <= target else "MISSED"
        print(f"{name:<32}{ratio:6.3f}  target ≤ {target:.2f}  {verdict:<7}{detail}")
    return any(figure.ratio > figure.target for figure in figures)


if __name__ == "__main__":
    sys.exit(main())
