"""The executor runs the collectives that the plan lists, along the axes that parameters name."""

from dataclasses import replace
from typing import get_args
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

from pipeloom.executor import Pipeline
from pipeloom.executor.parallel.axes import ParameterAxes, set_axes
from pipeloom.executor.runtime.collectives import IMPLEMENTATIONS, Implementation
from pipeloom.simulator.plan.collectives import Collective, GroupAction, RunPurpose
from pipeloom.simulator.schedules.jobs import Job
from tests.ranks import run_on_ranks
from tests.toy_stages import batch, mlp, plan_of, squared_error

TIED = [[(0, "1.weight"), (1, "1.weight")]]
TIED_MODEL = {"layers": 2, "hidden": 8, "heads": 2, "vocab": 16, "tied_embeddings": True}


def test_every_purpose_that_runs_has_one_implementation():
    assert set(IMPLEMENTATIONS) == {*get_args(RunPurpose), "optimizer"}


def _done(pipeline):
    return [
        subject if state == "running" else subject.description
        for state, subject, _ in pipeline.recording.marks()
        if state in ("running", "closing")
    ]


def _listed(pipeline):
    return [
        action if isinstance(action, Job) else action.purpose
        for action in pipeline.plan.programs[pipeline.rank]
        if isinstance(action, Job | GroupAction)
    ]


def _runs_what_is_listed():
    plain = plan_of(pp=2, dp=2, micro_batches=2, schedule="ZBH1")
    full = plan_of(pp=2, dp=2, micro_batches=2, zero=1, model=TIED_MODEL, seq_len=4)
    probe, probes = Collective("probe", "all_reduce", ("pp", "dp")), []
    probed = [(probe, *own[:3], replace(probe, axes=("dp",)), *own[3:]) for own in plain.programs]
    reordered = [(*own[:-2], own[-1], own[-2]) for own in full.programs]
    with mock.patch.dict(IMPLEMENTATIONS, probe=Implementation(probes.append, peers=lambda _: ())):
        for plan in (
            plain,
            full,
            replace(plain, programs=probed),
            replace(full, programs=reordered),
        ):
            options = {"tied": TIED, "shard_gradients": True} if plan.setup.zero else {}
            pipeline, norms = Pipeline(plan, mlp, squared_error, **options), []
            listed = _listed(pipeline)
            for _ in range(2):  # Strict, and then with early receives.
                pipeline.step(*batch(2))
                assert _done(pipeline) == listed[: listed.index("grad_norm")]
                assert pipeline.finish_step(norms.append) == norms[-1] == pipeline.grad_norm()
                assert _done(pipeline) == listed
            pipeline.wait_for_parameters()
    assert len(probes) == 4
    assert listed[-5:-3] == ["gradients", "tied_embedding"]

    pipeline = Pipeline(plain, mlp, squared_error, tied=TIED, shard_gradients=True)
    pipeline.step(*batch(2))
    pipeline.finish_step(norms.append)
    pipeline.wait_for_parameters()
    assert _listed(pipeline)[-3:] == ["gradients", "grad_norm", "optimizer"]
    added = ["gradients", "tied_embedding", "grad_norm", "optimizer", "parameters"]
    assert _done(pipeline)[-5:] == added


def test_a_step_runs_what_the_plan_lists_in_its_order():
    run_on_ranks(4, _runs_what_is_listed)


class Scaled(nn.Module):
    """Its gradients are its input's mean, whatever the weights are."""

    def __init__(self, layouts):
        super().__init__()
        self.weights = nn.ParameterList(torch.full((3,), float(dist.get_rank())) for _ in layouts)
        for weight, axes in zip(self.weights, layouts):
            set_axes(weight, axes)

    def forward(self, x):
        return x * sum(weight.sum() for weight in self.weights)


def _follows_each_parameters_axes():
    rank = dist.get_rank()  # 2 * dp + tp.
    dp, tp = divmod(rank, 2)
    terms = torch.tensor([[1.0, 2], [3, 4]]) / 2  # By dp and tp; the mean is over two replicas.
    cases = {  # The value that it starts from, its gradient, and the whole model's gradients.
        ParameterAxes(("tp",), ("dp",)): (tp, terms[:, tp].sum(), terms.sum(0)),
        ParameterAxes(("dp",), ("tp",)): (rank, terms[dp].sum(), terms.sum(1)),
        ParameterAxes(("dp", "tp"), ()): (rank, terms[dp, tp], terms.flatten()),
        ParameterAxes((), ("dp", "tp")): (tp, terms.sum(), terms.sum()[None]),
    }
    plan = plan_of(dp=2, tp=2, micro_batches=1)
    for zero in (False, True):
        pipeline = Pipeline(
            plan, lambda _: Scaled(cases), lambda output, _: output.mean(), shard_gradients=zero
        )
        pipeline.step(torch.full((1, 1), rank + 1.0))
        for weight, (axes, (start, grad, _)) in zip(pipeline.parameters(), cases.items()):
            rows = pipeline.owned_rows(weight)
            assert (rows == slice(0, 3)) == (not zero or "dp" not in axes.summed)
            assert weight.tolist() == [start] * 3
            assert set(weight.grad[rows].tolist()) == {float(grad)}
        whole = torch.cat([grads for _, _, grads in cases.values()]).repeat(3)
        torch.testing.assert_close(pipeline.grad_norm(), whole.norm())


def test_sums_the_norm_and_the_first_values_follow_each_parameters_axes():
    run_on_ranks(4, _follows_each_parameters_axes)
