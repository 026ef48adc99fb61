"""A wrapper that reduces gradients by itself is refused on all ranks, with its weights intact."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from pipeloom.executor import Pipeline
from pipeloom.simulator import InputError
from tests.ranks import run_on_ranks
from tests.toy_stages import batch, mlp, plan_of, squared_error


def _refusals(plan):
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
    replicas = mesh["dp"]

    def shard_by_hand(stage):
        stage[1].weight = nn.Parameter(distribute_tensor(stage[1].weight, replicas, [Shard(0)]))
        return stage

    def replicate(stage):
        return nn.parallel.DistributedDataParallel(stage, process_group=replicas.get_group())

    for message, wrap in {
        "stage 1's 1.weight is sharded over ranks that are not its tp peers": shard_by_hand,
        "stage 1 is under DistributedDataParallel": replicate,
    }.items():
        index = mesh.get_local_rank("pp")
        stage = wrap(mlp(index)) if index else mlp(index)
        with pytest.raises(InputError, match=message):
            Pipeline(plan, {index: stage}.get, squared_error, mesh=mesh)
        weights = [getattr(p, "full_tensor", p.detach)() for p in stage.parameters()]
        torch.testing.assert_close(weights, [*mlp(index).parameters()])

    pipeline = Pipeline(plan, mlp, squared_error, mesh=mesh)
    fully_shard(pipeline.stages[pipeline.rank], mesh=replicas)
    with pytest.raises(InputError, match="is under fully_shard"):
        pipeline.step(*batch(3))


def test_data_parallel_wrappers_are_refused():
    run_on_ranks(4, _refusals, plan_of(pp=2, dp=2, micro_batches=3))
