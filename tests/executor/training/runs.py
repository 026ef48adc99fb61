"""Runs as `pipeloom run` makes them, but on the shared pool of ranks."""

import pytest
import torch
import torch.distributed as dist

from pipeloom.executor.comm.mesh import Backend
from pipeloom.executor.launch import World
from pipeloom.executor.models import build_whole
from pipeloom.executor.training.checkpoint import find_checkpoint, load_slots
from pipeloom.executor.training.preparing import prepare, source_to_resume
from pipeloom.executor.training.request import Request
from pipeloom.executor.training.running import sum_up
from pipeloom.executor.training.session import run_on_rank
from pipeloom.executor.training.slots import whole_slot
from pipeloom.simulator import InputError, Scenario
from pipeloom.simulator.results.run_folder import RunFolder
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
    run = prepare(source, Request(**flags))
    return sum_up(run, run_on_ranks(run.ranks, _on_rank, run, timeout_s=limit_s)[0]).to_dict()


def _refusal_on_rank(run):
    with pytest.raises(InputError) as refused:
        _on_rank(run)
    return str(refused.value)


def refusal(source, **flags):
    """Return the message with which every rank refuses a run."""
    run = prepare(source, Request(**flags))
    [message] = set(run_on_ranks(run.ranks, _refusal_on_rank, run))
    return message


def resume(folder, keys=None, **flags):
    """Go on with `pipeloom run --resume folder`, under other scenario keys."""
    source = source_to_resume(Request(resume=folder), keys or {})
    return execute(source, resume=folder, **flags)


def load_weights(folder, stages):
    slots = [whole_slot(*named) for stage in stages for named in stage.named_parameters()]
    load_slots(find_checkpoint(folder), slots)


def saved_weights(folder):
    whole = build_whole(RunFolder(folder).plan(), dtype=torch.float32, initialize=False)
    load_weights(folder, [whole])
    return {name: parameter.detach() for name, parameter in whole.named_parameters()}
