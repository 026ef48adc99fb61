"""Expert models on every kind of layout, against one process."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from pipeloom.executor import Pipeline
from pipeloom.executor.models import build_stage, build_whole, make_loss
from pipeloom.simulator import InputError
from pipeloom.simulator.schedules import SCHEDULES
from tests.executor.models.experts.references import (
    LOADED_SPARSE,
    SPARSE,
    check_steps,
    make_pipeline,
    starve,
)
from tests.executor.models.families import batch, plan_for
from tests.executor.models.graphs import counted_graphs
from tests.ranks import run_on_ranks

SEQUENCE = {"tp": 2, "sequence_parallel": True}
LAYOUTS = [
    {"dp": 4},
    {"dp": 4, "ep": 2, "zero": 1},
    {"dp": 4, "ep": 4, "recompute": "full"},
    {"dp": 4, "expert_tp": 2, "micro_batch_size": 1},
    {"dp": 2, "tp": 2},
    {"dp": 2, "tp": 2, "ep": 2, "recompute": "full"},
    {"dp": 2, "tp": 2, "expert_tp": 1, "zero": 1},
    {"dp": 2, "tp": 2, "ep": 2, "expert_tp": 1, "zero": 1},
    {"tp": 4, "ep": 2, "expert_tp": 2},
    {"dp": 2, **SEQUENCE},
    {"dp": 2, "ep": 2, "zero": 1, **SEQUENCE},
    {"dp": 2, "ep": 4, "expert_tp": 1, "recompute": "selective", **SEQUENCE},
    {"pp": 2, "schedule": "ZBH1", "recompute": "full", **SEQUENCE},
    {"pp": 2, "schedule": "ZBV", "tp": 2, "expert_tp": 1},
    {"dp": 4, "ep": 2, "zero": 3, "recompute": "full"},
    {"dp": 4, "ep": 4, "zero": 2},
    {"dp": 2, "tp": 2, "expert_tp": 1, "zero": 3},
    {"pp": 2, "schedule": "ZBH1", "dp": 2, "zero": 3},
    {"pp": 2, "schedule": "ZBH1", "tp": 2, "expert_tp": 1, "zero": 2},
    {"dp": 2, "cp": 2, "ep": 4, "zero": 1, "recompute": ["experts", "norms"]},
    {"cp": 2, "ep": 2, "cp_exchange": "all_to_all", "recompute": ["experts"], **SEQUENCE},
    {"cp": 2, "tp": 2, "zero": 3, "recompute": ["norms"]},
]


def small_plan(model=LOADED_SPARSE, **keys):
    return plan_for(model, **{"global_batch_size": 8, "seq_len": 12} | keys)


def assert_same_balance(loads):
    for load in loads:
        assert load.balance_loss == pytest.approx(loads[0].balance_loss, rel=1e-6)
        assert torch.equal(load.rows, loads[0].rows)


def test_gradients_and_the_balancing_loss_are_the_same_under_every_layout():
    plans = [small_plan(**keys) for keys in LAYOUTS]
    loads = [own for rank in run_on_ranks(4, check_steps, plans, loss_scale=64.0) for own in rank]
    assert_same_balance(loads)
    assert loads[0].rows.sum(1).tolist() == [8 * 12 * 3] * 3  # No token is dropped.


def test_every_schedule_runs_experts_over_replicas():
    model = SPARSE | {"layers": 4, "tied_embeddings": True}
    plans = [
        small_plan(model, pp=2, dp=2, ep=2, micro_batch_size=1, schedule=name) for name in SCHEDULES
    ]
    assert_same_balance(run_on_ranks(4, check_steps, plans)[0])


def test_experts_and_whole_ranks_may_get_no_token():
    layouts = [{"dp": 4, "ep": 4}, {"pp": 2, "dp": 2, "ep": 2, "schedule": "ZBH1"}]
    layouts += [{"dp": 2, "ep": 2, **SEQUENCE}, {"dp": 4}]
    models = [LOADED_SPARSE, LOADED_SPARSE | {"gated_mlp": True, "expert_ffn_hidden": 8}]
    plans = [small_plan(model, **keys) for model in models for keys in layouts]
    loads = run_on_ranks(4, check_steps, plans, prepare=starve)[0]
    assert all(not load.rows[:, 6:].any() for load in loads)
    assert [load.imbalance for load in loads[1:4]] == [2, 2, 1]


def test_sizes_need_not_be_even():
    one_each = SPARSE | {"experts": 2, "experts_per_token": 1, "mlp_bias": True}
    plans = [
        small_plan(SPARSE, dp=2, tp=2, ep=2, seq_len=7),
        small_plan(LOADED_SPARSE, tp=4, expert_tp=1, ep=4, seq_len=5),  # A peer routes no token.
        small_plan(one_each | {"router_unnormalized": True}, dp=2, ep=2, **SEQUENCE),
    ]
    run_on_ranks(4, check_steps, plans)
    run_on_ranks(3, check_steps, [small_plan(SPARSE, dp=3, ep=3, global_batch_size=6)])


def compiled_steps(plans):
    with counted_graphs() as counter:
        check_steps(plans)
    return counter.frame_count


def test_compiled_layers_do_not_compile_for_every_count_of_rows():
    plans = [small_plan(dp=2, ep=2, compile=True, micro_batch_size=1)]
    assert all(0 < count < 15 for count in run_on_ranks(2, compiled_steps, plans, timeout_s=300))


def check_short_batches(plan):
    pipeline, whole = make_pipeline(plan), build_whole(plan)
    for rows in ((4, 1), (0, 3), (4, 4)):
        inputs, targets = batch(sum(rows), 12)
        own = [each.split(rows)[pipeline.mesh.get_local_rank("dp")] for each in (inputs, targets)]
        expected = nn.functional.cross_entropy(whole(inputs).flatten(0, 1), targets.flatten())
        grads = torch.autograd.grad(expected, [*whole.parameters()])
        torch.testing.assert_close(pipeline.evaluate(*own), expected.detach())
        torch.testing.assert_close(pipeline.step(*own), expected.detach())
        torch.testing.assert_close(pipeline.grad_norm(), nn.utils.get_total_norm(grads))
        for stage in pipeline.stages.values():
            stage.zero_grad()


def test_a_replica_with_a_short_batch_still_serves_the_others():
    run_on_ranks(4, check_short_batches, small_plan(pp=2, dp=2, ep=2))
    run_on_ranks(4, check_short_batches, small_plan(cp=2, dp=2, ep=4, zero=3))


def check_refusals():
    plan = small_plan(SPARSE, dp=4, ep=2)
    with pytest.raises(InputError, match="ep: 2 needs the built-in model"):
        Pipeline(plan, lambda _: nn.Linear(2, 2), nn.functional.mse_loss)
    ranks = torch.tensor([0, 2, 1, 3])
    mesh = DeviceMesh.from_group(dist.group.WORLD, "cpu", mesh_dim_names=("dp",))
    with (
        mock.patch.object(type(mesh), "mesh", ranks),
        pytest.raises(InputError, match="orders the ranks"),
    ):
        Pipeline(plan, lambda index: build_stage(plan, index), make_loss(plan.setup), mesh=mesh)


def test_stages_that_cannot_share_experts_as_planned_are_refused():
    run_on_ranks(4, check_refusals)
