"""Times messages and collectives between the ranks, and what a transfer costs the host."""

from collections.abc import Callable
from functools import partial
from math import prod
from statistics import median

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pipeloom.executor.comm.collectives import all_gather_single, reduce_scatter_single
from pipeloom.executor.launch import World
from pipeloom.executor.models.builder import DTYPES
from pipeloom.executor.runtime.pipeline import Pipeline
from pipeloom.executor.runtime.recording import Recording
from pipeloom.simulator.analysis.steps import observed_delays
from pipeloom.simulator.costs.link_fit import LinkSample
from pipeloom.simulator.costs.workload import workload_of
from pipeloom.simulator.planning.planner import make_plan
from pipeloom.simulator.spec.scenario import Scenario
from pipeloom.simulator.spec.setup import Setup

_DEEPEST_PIPELINE = 16  # A pipeline's jobs grow with the square of its depth.


def time_links(world: World, quick: bool) -> list[LinkSample]:
    """Every rank calls this together. Ranks that share a GPU talk through host memory."""
    if world.size == 1:
        return []
    device = world.device if world.backend.name == "nccl" else torch.device("cpu")
    largest = 28 if device.type == "cuda" else 20 if quick else 24
    samples = []
    for exponent in range(8, largest + 1, 4):
        share = torch.zeros(2**exponent // 4 // world.size + 1, device=device)
        whole = share.repeat(world.size)
        timed = partial(_median_us, device=device, repeats=3 if quick else 9)
        sample = partial(LinkSample, ranks=world.size, size_bytes=4 * len(whole))
        samples += [
            sample("message", us=timed(partial(_there_and_back, whole)) / 2),
            sample("all_reduce", us=timed(partial(dist.all_reduce, whole))),
            sample("all_gather", us=timed(partial(all_gather_single, whole, share))),
            sample("reduce_scatter", us=timed(partial(reduce_scatter_single, share, whole))),
            sample("all_to_all", us=timed(partial(dist.all_to_all_single, whole.clone(), whole))),
        ]
    return samples


def time_job_overhead_us(world: World, setup: Setup, steps: int) -> float:
    """Return the host's time between two jobs, in a pipeline that passes the real messages."""
    pp = max(size for size in range(1, _DEEPEST_PIPELINE + 1) if world.size % size == 0)
    plan = make_plan(Scenario(pp=pp, dp=world.size // pp, schedule="Eager1F1B"))
    pipeline = Pipeline(
        plan,
        lambda _: _Scale(),
        lambda output, _: output.mean(),
        device=world.device,
        timeout_s=world.group_timeout_s,
    )
    values = prod(workload_of(setup).residual_shape)
    message = torch.zeros(1, values, dtype=DTYPES[setup.dtype], device=world.device)
    timelines = []
    for _ in range(1 + steps):
        pipeline.step([message] * plan.setup.micro_batches)
        timelines.append(pipeline.timeline().jobs)
    _, overhead_ms = observed_delays(timelines[1:])
    return 1e3 * median(overhead_ms.values())


class _Scale(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.factor = nn.Parameter(torch.ones(()))

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden * self.factor


def _there_and_back(tensor: Tensor) -> None:
    if dist.get_rank() == 0:
        dist.send(tensor, 1)
        dist.recv(tensor, 1)
    elif dist.get_rank() == 1:
        dist.recv(tensor, 0)
        dist.send(tensor, 0)


def _median_us(exchange: Callable[[], object], device: torch.device, repeats: int) -> float:
    exchange()  # The first use of a link or a size sets it up.
    recording = Recording(device, may_serialize=True)
    for _ in range(repeats):
        with recording.during("waiting", "timing a link"):
            exchange()
    marks = recording.marks()
    return 1e3 * median(end.time_ms - start.time_ms for start, end in zip(marks[::2], marks[1::2]))
