"""Step times of Pipeloom's executor and of torch.distributed.pipelining, on the same modules.

    python benchmarks/executor.py [--only tiny|transformer|split|recording] [--rounds N]
                                  [--release COMMIT]

Two ranks run every runner in turn, round after round, and each figure is the median of the
rounds' ratios. With `--release`, that commit's executor takes its turns too. It uses the GPUs if
there are any. Exit status 1 means that a target was missed.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import torch
from races import (
    RANKS,
    TORCH_SCHEDULES,
    Runner,
    TorchRunner,
    best_against_best,
    compared,
    report,
    run_parts,
    time_in_turns,
)
from torch import nn

from pipeloom.executor.launch import launch
from pipeloom.executor.runtime.recording import Recording

NOISE = 0.02  # Allowed on a target of "no slower".
RELEASED = "pipeloom_released"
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


def prepared(work, schedule, device, package="pipeloom"):
    """Return a plan, its stages' builder, the loss and a batch."""
    simulator = import_module(f"{package}.simulator")
    keys = {"pp": RANKS, "micro_batches": work.micro_batches, "schedule": schedule}
    plan = simulator.make_plan(simulator.Scenario(**keys))

    def build_stage(index):
        torch.manual_seed(index)
        return work.build_stage(len(plan.stages)).to(device)

    rows, *rest = work.micro_batch_shape
    torch.manual_seed(0)
    batch = torch.randn(2, work.micro_batches * rows, *rest).to(device).unbind()
    return plan, build_stage, loss_fn, batch


class PipeloomRunner(Runner):
    def __init__(self, work, schedule, device, package="pipeloom", **options):
        super().__init__(device)
        *arguments, self.batch = prepared(work, schedule, device, package)
        self.pipeline = import_module(f"{package}.executor").Pipeline(*arguments, **options)
        self.modules = self.pipeline.stages

    def step(self):
        self.pipeline.step(*self.batch)


class Unrecorded(PipeloomRunner):
    """Also drops the marks that `record=False` keeps, without times, for fault messages."""

    def __init__(self, *args):
        super().__init__(*args, record=False)

    def step(self):
        mark, Recording.mark = Recording.mark, lambda *_: None
        super().step()
        Recording.mark = mark


def time_against_torch(work, ours, torchs, device, rounds, release):
    runners = {f"our {name}": PipeloomRunner(work, name, device) for name in ours}
    for name in torchs:
        runners[f"torch's {name}"] = TorchRunner(*prepared(work, name, device), device)
    if release:
        sys.path.append(release)
        for name in ours:
            runners[f"the release's {name}"] = PipeloomRunner(work, name, device, RELEASED)
    times = time_in_turns(dict(sorted(runners.items(), key=lambda e: e[0].split()[-1])), rounds)
    for name in set(ours) & set(torchs):  # The times compare only if both did the same work.
        grads = (
            [p.grad for module in runner.modules.values() for p in module.parameters()]
            for runner in (runners[f"our {name}"], runners[f"torch's {name}"])
        )
        torch.testing.assert_close(*grads, rtol=1e-3, atol=1e-5)
    return times


def against_torch_and_release(title, times, targets):
    for name, target in targets.items():
        yield compared(f"{title}, {name}", times, f"our {name}", f"torch's {name}", target)
        if (released := f"the release's {name}") in times:
            yield compared("  against the release", times, f"our {name}", released, 1 + NOISE)


def tiny(device, rounds, release):
    targets = {"1F1B": 0.90, "Interleaved1F1B": 0.75, "ZBV": 0.75}
    times = time_against_torch(TINY, targets, targets, device, 4 * rounds, release)
    yield from against_torch_and_release("Tiny stages", times, targets)


def transformer(device, rounds, release):
    ours = ("1F1B", "ZBH1", "InterleavedZeroBubble", "ZBV")
    times = time_against_torch(TRANSFORMER, ours, TORCH_SCHEDULES, device, rounds, release)
    yield from against_torch_and_release("Transformer", times, {"1F1B": 1 + NOISE, "ZBV": 0.85})
    yield best_against_best("Transformer, best against best", times, 0.93)


def split(device, rounds, _):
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


def recording(device, rounds, _):
    """Tiny stages are the worst case: the recording's cost per job is the same for any stage."""
    runners = {
        "recorded": PipeloomRunner(TINY, "1F1B", device),
        "unrecorded": Unrecorded(TINY, "1F1B", device),
    }
    yield compared("Recording", time_in_turns(runners, 20 * rounds), *runners, 1.02)


PARTS = {part.__name__: part for part in (tiny, transformer, split, recording)}


def extract_release(commit, folder):
    """Write the commit's source under another package name, so that one process can run both."""
    package = Path(folder) / RELEASED
    package.mkdir()
    run = partial(subprocess.run, cwd=Path(__file__).parents[1], check=True, capture_output=True)
    archive = run(["git", "archive", commit, "simulator", "executor"]).stdout
    run(["tar", "-x", "-C", package], input=archive)
    for file in package.rglob("*.py"):
        file.write_text(file.read_text().replace("pipeloom.", f"{RELEASED}."))
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=PARTS, action="append")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--release", metavar="COMMIT")
    options = parser.parse_args()
    parts = [PARTS[name] for name in options.only or PARTS]
    with tempfile.TemporaryDirectory() as folder:
        release = options.release and extract_release(options.release, folder)
        return report(*launch(run_parts, (parts, options.rounds, release), mesh=[("pp", RANKS)]))


if __name__ == "__main__":
    sys.exit(main())
