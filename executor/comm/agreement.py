"""Before any rank waits for another's message, all make sure that they run the same plan."""

import hashlib
from collections.abc import Mapping

import torch.distributed as dist

from pipeloom.executor.comm.collectives import gather_objects
from pipeloom.executor.comm.mesh import check_world_size
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.plan.plan import Plan
from pipeloom.simulator.spec.scenario import Use, keys_for

# What only prices a plan, such as its device, may differ from node to node.
_KEYS = keys_for(Use.ALL_RANKS, Use.RUN)
_LONGEST_SHOWN = 40


def check_same_plan(plan: Plan, options: Mapping[str, object]) -> None:
    """Refuse, on every rank, plans or `options` that differ, and a world of the wrong size."""
    if not dist.is_initialized():
        raise InputError("call torch.distributed.init_process_group on every rank first.")
    setup = plan.setup
    facts = {key: getattr(setup, key) for key in _KEYS} | {
        "model": setup.model,
        "stages": plan.stages,
        "job order": (plan.programs, sorted(plan.pairs.values())),
        **options,
    }
    gathered = gather_objects({name: _short(fact) for name, fact in facts.items()})
    for rank, theirs in enumerate(gathered):
        for name, first in gathered[0].items():
            if theirs.get(name) != first:
                raise InputError(
                    f"the ranks have different plans: {name} is {first} on rank 0, but "
                    f"{theirs.get(name)} on rank {rank}. Give every rank the same plan."
                )
    check_world_size(setup)


def _short(fact: object) -> str:
    text = repr(fact)
    if len(text) <= _LONGEST_SHOWN:
        return text
    return f"#{hashlib.sha256(text.encode()).hexdigest()[:12]}"
