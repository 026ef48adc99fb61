"""Seeded trials: stages made of `stage_parts`, run under a plan and in plain torch."""

import random
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from pipeloom.executor import Pipeline
from tests import stage_parts
from tests.random_plans import random_plan
from tests.stage_parts import WIDTH


class Named(NamedTuple):
    hidden: torch.Tensor
    skip: torch.Tensor


@dataclass
class Record:
    hidden: torch.Tensor
    skip: torch.Tensor


# How a stage packs its two outputs, and how the next one takes them out.
BOUNDARIES = {
    "tuple": (lambda *pair: pair, lambda pair: pair),
    "list": (lambda *pair: [*pair], lambda pair: (pair.pop(0), pair.pop())),
    "dict": (
        lambda hidden, skip: OrderedDict(hidden=hidden, skip=skip, note=None),
        lambda given: (given.pop("hidden"), given.popitem(last=False)[1]),
    ),
    "named tuple": (Named, lambda given: (given.hidden, given.skip)),
    "dataclass": (Record, lambda given: (given.hidden, given.skip)),
}


class Stage(nn.Module):
    def __init__(self, parts, taken, given):
        super().__init__()
        self.parts = nn.Sequential(*(part() for part in parts))
        self.taken, self.given = taken, given

    def forward(self, state):
        hidden, skip = BOUNDARIES[self.taken][1](state) if self.taken else (state, state / 2)
        hidden = self.parts(hidden.clone() if hidden.is_leaf and hidden.requires_grad else hidden)
        if not self.given:
            return hidden + skip
        return BOUNDARIES[self.given][0](hidden.sin(), skip + hidden / 3)


class Loss(nn.Module):
    """Under "mean" all targets count, and else the positive ones."""

    def __init__(self, kind, trained):
        super().__init__()
        self.kind = kind
        self.gain = nn.Parameter(torch.linspace(0.5, 1.5, WIDTH).double(), trained)

    def forward(self, output, target):
        errors = (self.gain * output - target).square()
        return (
            errors.mean()
            if self.kind == "mean"
            else ((errors * (target > 0)).sum(), self.count(target))
        )

    def count(self, target):
        return target.numel() if self.kind == "mean" else (target > 0).sum()


@dataclass
class Trial:
    plan: Any
    parts: list  # Of each stage.
    boundaries: list = field(default_factory=list)
    wrapped: set = field(default_factory=set)
    rows: int = 7
    loss: str = "mean"  # Or "sum", or "counted", which gives `count=`.
    trains_loss: bool = False
    trains_input: bool = False
    arms_late: bool = False
    parallel: bool = False
    steps: int = 2

    def build(self, index):
        forms = [None, *(self.boundaries or ["tuple"] * (len(self.parts) - 1)), None]
        with torch.random.fork_rng([]):
            torch.manual_seed(index)
            stage = Stage(self.parts[index], *forms[index : index + 2])
            for part in stage.parts if self.parallel else ():
                stage_parts.make_parallel(part)
        stage.double()
        return checkpoint_wrapper(stage) if index in self.wrapped else stage

    def batch(self, step, replica):
        generator = torch.Generator().manual_seed(10 * step + replica)
        inputs, targets = torch.randn(
            2, self.rows + replica, 3, WIDTH, generator=generator
        ).double()
        return inputs.clone().requires_grad_(self.trains_input), targets.clone()


def random_trial(seed, pp, dp):
    rng = random.Random(seed)
    recompute, loss = rng.choice(["none", "full"]), rng.choice(["mean", "sum", "counted"])
    keys = {"dp": dp, "recompute": recompute, "dp_overlap": rng.random() < 0.7}
    plan = random_plan(seed, pp=pp, costs=None, **keys)
    pool = [stage_parts.Plain, *stage_parts.DEFERRAL_PARTS, *2 * stage_parts.STATEFUL_PARTS]
    if recompute == "full":
        pool.remove(stage_parts.Jacobian)
    if loss != "sum":
        pool += 2 * stage_parts.SCALE_PARTS
    parts = [rng.choices(pool, k=rng.randint(1, 3)) for _ in plan.stages]
    boundaries = rng.choices([*BOUNDARIES], k=len(parts) - 1)
    trial = Trial(plan, parts, boundaries, rows=rng.choice([3, 7, 11, 13]), loss=loss)
    trial.trains_loss, trial.trains_input, trial.arms_late = rng.choices([False, True], k=3)
    # torch's own wrapper replays on whatever state it finds, so it gets stages that have none.
    trial.wrapped = {
        index
        for index, taken in enumerate([None, *boundaries])
        if taken not in ("list", "dict") and rng.random() < 0.3
        if {*parts[index]} <= {stage_parts.Plain, stage_parts.Hooked, stage_parts.AuxiliaryLoss}
    }
    return trial


def _arm(stages):
    for part in nn.ModuleList(stages).modules():
        if hasattr(part, "arm"):
            part.arm()


def _generators():
    return torch.get_rng_state(), random.getstate(), np.random.get_state()


def _set_generators(states):
    for restore, state in zip((torch.set_rng_state, random.setstate, np.random.set_state), states):
        restore(state)


def _seed(number):
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(number)
    return _generators()


def _next_draws():
    return [torch.rand(()).item(), random.random(), np.random.rand()]


def _one_process(trial, stages, loss_fn, inputs, targets, count):
    """Run the forwards in each rank's order, with that rank's generators, and then the backwards.

    Return the loss, and each rank's next random numbers.
    """
    plan = trial.plan
    pieces = [part.tensor_split(plan.setup.micro_batches) for part in (inputs, targets)]
    values = {(0, index): x.clone() for index, x in enumerate(pieces[0]) if len(x)}
    used = [index for _, index in values]
    queues = [[j for j in jobs if j.kind == "F" and j.micro_batch in used] for jobs in plan.jobs]
    generators = [_seed(rank) for rank in range(len(queues))]
    while any(queues):
        for rank, queue in enumerate(queues):
            _set_generators(generators[rank])
            while queue and (queue[0].stage, queue[0].micro_batch) in values:
                stage, _, index = queue.pop(0)
                values[stage + 1, index] = stages[stage](values.pop((stage, index)))
            generators[rank] = _generators()
    total = 0
    for (_, index), output in values.items():
        loss = loss_fn(output, target := pieces[1][index])
        loss = (loss * target.numel() if trial.loss == "mean" else loss[0]) / count
        loss.backward()
        total += loss.detach()
    return total, [_set_generators(own) or _next_draws() for own in generators]


def _dense_sum(grads):
    given = [grad.to_dense() for grad in grads if grad is not None]
    return sum(given) if given else None


def _assert_same(found, expected):
    assert {k for k in found if found[k] is None} == {k for k in expected if expected[k] is None}
    torch.testing.assert_close(found, expected, rtol=1e-7, atol=1e-9)


def _grads(*copies):
    named = zip(*(module.named_parameters() for module in copies))
    return {alike[0][0]: _dense_sum(own.grad for _, own in alike) for alike in named}


def check_trial(trial):
    """Compare every gradient, parameter, buffer and random stream, after each step."""
    plan, dp = trial.plan, trial.plan.setup.dp
    loss_fn, *loss_fns = (Loss(trial.loss, trial.trains_loss) for _ in range(dp + 1))
    replicas = [[trial.build(index) for index in range(len(plan.stages))] for _ in range(dp)]
    _arm(stage for stages in replicas for stage in stages)

    def build(index):
        stage = trial.build(index)
        _arm([] if trial.arms_late else [stage])
        return stage

    options = {"count": loss_fn.count} if trial.loss == "counted" else {}
    pipeline, own = Pipeline(plan, build, loss_fn, **options), dist.get_rank() % dp
    _arm(pipeline.stages.values() if trial.arms_late else [])
    for step in range(trial.steps):
        for module in (
            loss_fn,
            *loss_fns,
            *pipeline.stages.values(),
            *map(nn.ModuleList, replicas),
        ):
            module.zero_grad()
        batches = [trial.batch(step, replica) for replica in range(dp)]
        count = sum(loss_fn.count(targets) for _, targets in batches)
        losses, draws = zip(
            *(
                _one_process(trial, *given, *batch, count)
                for *given, batch in zip(replicas, loss_fns, batches)
            )
        )
        _seed(pipeline.rank)
        inputs, targets = trial.batch(step, own)
        torch.testing.assert_close(pipeline.step(inputs, targets).double(), sum(losses))
        assert _next_draws() == draws[own][pipeline.rank]
        for index, stage in pipeline.stages.items():
            _assert_same(_grads(stage), _grads(*(stages[index] for stages in replicas)))
            _assert_same(stage.state_dict(), replicas[own][index].state_dict())
        if 0 in pipeline.stages:
            _assert_same({"inputs": inputs.grad}, {"inputs": batches[own][0].grad})
        if len(plan.stages) - 1 in pipeline.stages:
            _assert_same(_grads(loss_fn), _grads(*loss_fns))


def check_trials(trials):
    for name, trial in trials.items():
        try:
            check_trial(trial)
        except Exception as error:
            error.add_note(f"In trial {name}, of {[[p.__name__ for p in s] for s in trial.parts]}.")
            raise
