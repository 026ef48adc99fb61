"""What each rank does during a profile."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from statistics import fmean, median
from typing import Annotated, NamedTuple, TypeVar, cast

import torch
import torch.distributed as dist
from pydantic import BeforeValidator, PlainSerializer

from pipeloom.executor.checkpoints.train_state import Progress, TrainingSettings
from pipeloom.executor.data.tokens import SeededTokens
from pipeloom.executor.launch import World
from pipeloom.executor.models.stage import TransformerStage
from pipeloom.executor.profiling.context_ops import time_context_ops
from pipeloom.executor.profiling.links import time_job_overhead_us, time_links
from pipeloom.executor.profiling.op_times import time_ops
from pipeloom.executor.training.run_config import RunConfig
from pipeloom.executor.training.run_data import RunData
from pipeloom.executor.training.trainer import Trainer
from pipeloom.simulator.costs.link_fit import LinkSample
from pipeloom.simulator.engine.timeline import OPTIMIZER, Timeline, work_ms
from pipeloom.simulator.plan.plan import Plan
from pipeloom.simulator.schedules.jobs import Kind
from pipeloom.simulator.spec.run_options import RunOptions
from pipeloom.simulator.spec.setup import Setup

Key = TypeVar("Key")
# Microseconds by the miniature's stage and a key. JSON has no tuple keys, so it holds pairs.
StageTimes = Annotated[
    dict[tuple[int, Key], float],
    PlainSerializer(lambda times: list(times.items())),
    BeforeValidator(lambda pairs: {tuple(key): us for key, us in pairs}),
]

QUICK_S = 1.0  # A profile with no more time than this also tries fewer sizes on the links.
_OPS_SHARE = 0.25  # Of the time, for the ops one by one. Whole jobs get the rest.


class Measurements(NamedTuple):
    """Means over the ranks, of medians over the repeats."""

    job_us: StageTimes[Kind]
    op_us: StageTimes[str]
    optimizer_ns_per_parameter: float
    job_overhead_us: float
    links: list[LinkSample]


def measure(world: World, setup: Setup, miniature: Plan, seconds: float) -> Measurements:
    """Take at least one sample of everything, however long it takes."""
    assert miniature.setup.model is not None
    data = RunData(SeededTokens(0, miniature.setup.model.vocab, miniature.setup.seq_len))
    trainer = Trainer(
        world, RunConfig(miniature, RunOptions(), TrainingSettings(lr=1e-6), Progress(), 1, data)
    )
    world.begin_phase("warming up", open_ended=True)
    trainer.step(1)
    steps = []
    for _ in _together(world, "timing whole jobs", seconds * (1 - _OPS_SHARE)):
        trainer.step(1)
        steps.append(trainer.pipeline.timeline())
    passes = [
        _op_pass(trainer, setup) for _ in _together(world, "timing ops", seconds * _OPS_SHARE)
    ]
    closing_ms = (
        sum(end - start for name, start, end in step.closing[0] if name in (OPTIMIZER, "grad_norm"))
        for step in steps
    )
    parameters = sum(parameter.numel() for parameter in trainer.pipeline.parameters())
    optimizer_ns = 1e6 * median(closing_ms) / parameters
    del trainer
    world.begin_phase("timing the links", open_ended=True)
    is_quick = seconds <= QUICK_S
    return Measurements(
        _over_ranks(_medians(map(_job_us, steps))),
        _over_ranks(_medians(passes)),
        optimizer_ns,
        time_job_overhead_us(world, setup, steps=2 if is_quick else 8),
        time_links(world, is_quick),
    )


def _together(world: World, work: str, seconds: float) -> Iterator[None]:
    """Yield on all ranks equally often, until the time is over."""
    deadline = time.monotonic() + seconds
    go_on = [True]
    while go_on[0]:
        world.begin_phase(work, open_ended=True)
        yield
        go_on = [time.monotonic() < deadline]
        dist.broadcast_object_list(go_on, 0)


def _job_us(step: Timeline) -> dict[tuple[int, Kind], float]:
    times: defaultdict[tuple[int, Kind], list[float]] = defaultdict(list)
    for span in step.jobs[0]:
        times[span.job.stage, span.job.kind].append(1e3 * work_ms(span))
    return {key: fmean(values) for key, values in times.items()}


def _op_pass(trainer: Trainer, profiled: Setup) -> dict[tuple[int, str], float]:
    pipeline = trainer.pipeline
    setup = pipeline.plan.setup
    assert setup.model is not None
    shape = (setup.micro_batch_size, setup.seq_len)
    tokens = inputs = torch.randint(setup.model.vocab, shape, device=pipeline.device)

    def loss(logits: torch.Tensor) -> torch.Tensor:
        total, _ = cast(tuple[torch.Tensor, object], trainer.provider.loss_fn(logits, tokens))
        return total

    times_us: dict[tuple[int, str], float] = {}
    for index, module in pipeline.stages.items():
        stage = cast(TransformerStage, module)
        found = time_ops(stage, inputs, loss if stage.stage.has_head else None)
        if profiled.cp > 1 and stage.stage.layers:
            found |= time_context_ops(stage, profiled)
        times_us |= {(index, name): us for name, us in found.items()}
        if stage.stage.has_embedding:  # Its output does for the head too.
            with torch.no_grad():
                inputs = stage(inputs)
    return times_us


def _medians(samples: Iterable[Mapping[Key, float]]) -> dict[Key, float]:
    listed = list(samples)
    return {key: median(sample[key] for sample in listed) for key in listed[0]}


def _over_ranks(own: dict[Key, float]) -> dict[Key, float]:
    everyone = [own] * dist.get_world_size()
    dist.all_gather_object(everyone, own)
    return {key: fmean(rank[key] for rank in everyone) for key in own}
