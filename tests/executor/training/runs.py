"""Runs as `pipeloom run` makes them, but on the shared pool of ranks."""

import pytest
import torch
import torch.distributed as dist

from pipeloom.executor.checkpoints.checkpoint import find_checkpoint, load_weights
from pipeloom.executor.checkpoints.shards import whole_shard
from pipeloom.executor.comm.mesh import Backend
from pipeloom.executor.launch import World
from pipeloom.executor.models import build_whole
from pipeloom.executor.training.loop import run_on_rank
from pipeloom.executor.training.resolver import resolve_run, source_to_resume
from pipeloom.executor.training.summary import summarize
from pipeloom.simulator import InputError, Scenario
from pipeloom.simulator.results.run_folder import RunFolder
from pipeloom.simulator.spec.run_options import RunOptions
from tests.paths import ROOT
from tests.ranks import run_on_ranks

# No tp above 1 divides this vocabulary, and no dp above 1 its shards.
GPT = {"layers": 4, "hidden": 16, "heads": 4, "vocab": 53}
LLAMA = GPT | {"gated_mlp": True, "kv_heads": 2, "ffn_hidden": 24}
STAGES = "tests.executor.training.stages"
EXAMPLE = f"{ROOT}/examples/own_stages.py:describe"


def scenario(model=GPT, **keys):
    return Scenario(model=model, **{"device": "cpu", "seq_len": 8, "global_batch_size": 4} | keys)


def world_of_pool():
    return World(dist.get_rank(), dist.get_world_size(), Backend("gloo", torch.device("cpu")))


def _on_rank(run):
    return run_on_rank(world_of_pool(), run)


def execute(source, limit_s=120, **flags):
    """Return the JSON of a run."""
    run = resolve_run(source, RunOptions(**flags))
    return summarize(run, run_on_ranks(run.ranks, _on_rank, run, timeout_s=limit_s)[0]).to_dict()


def _refusal_on_rank(run):
    with pytest.raises(InputError) as refused:
        _on_rank(run)
    return str(refused.value)


def refusal(source, **flags):
    """Return the message with which every rank refuses a run."""
    run = resolve_run(source, RunOptions(**flags))
    [message] = set(run_on_ranks(run.ranks, _refusal_on_rank, run))
    return message


def resume(folder, keys=None, **flags):
    """Go on with `pipeloom run --resume folder`, under other scenario keys."""
    source = source_to_resume(RunOptions(resume=folder), keys or {})
    return execute(source, resume=folder, **flags)


def load_run_weights(folder, stages):
    shards = [whole_shard(*named) for stage in stages for named in stage.named_parameters()]
    load_weights(find_checkpoint(folder), shards)


def saved_weights(folder):
    whole = build_whole(RunFolder(folder).plan(), dtype=torch.float32, initialize=False)
    load_run_weights(folder, [whole])
    return {name: parameter.detach() for name, parameter in whole.named_parameters()}
