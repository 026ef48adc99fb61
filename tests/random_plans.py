"""Seeded job orders that are valid but follow no schedule."""

import random

from pipeloom.simulator import Scenario
from pipeloom.simulator.planning.drafts import draft_jobs
from pipeloom.simulator.planning.lowering import lower
from pipeloom.simulator.schedules.jobs import Job
from pipeloom.simulator.spec.resolver import resolve


def random_jobs(rng, placement, micro_batches):
    """Take jobs one at a time from those whose inputs exist, so some order must complete."""
    last = len(placement) - 1
    jobs = [[] for _ in set(placement)]
    ready = [Job(0, "F", index) for index in range(micro_batches)]
    while ready:
        stage, kind, index = job = ready.pop(rng.randrange(len(ready)))
        jobs[placement[stage]].append(job)
        if kind == "F" and stage < last:
            ready.append(Job(stage + 1, "F", index))
        elif kind == "F" or (kind != "W" and stage > 0):
            ready.append(Job(stage - (kind != "F"), rng.choice("BI"), index))
        if kind == "I":
            ready.append(Job(stage, "W", index))
    return jobs


def random_draft(seed, max_pp=4, **keys):
    rng = random.Random(seed)
    pp = keys.pop("pp", None) or rng.randint(1, max_pp)
    virtual_stages = keys.pop("virtual_stages", None) or rng.randint(1, 3)
    placement = rng.sample([*range(pp)] * virtual_stages, pp * virtual_stages)
    halves = ("forward_ms", "backward_input_ms", "backward_weight_ms", "activation_gib")
    costs = {key: [rng.choice([0, 1, 1, 2.5, 7]) for _ in placement] for key in halves}
    defaults = {
        "micro_batches": rng.randint(1, 6),
        "p2p_overlap": rng.random() < 0.7,
        "costs": None if "model" in keys else costs | {"p2p_ms": rng.choice([0, 0.5, 4])},
    }
    setup = resolve(
        Scenario(pp=pp, virtual_stages=virtual_stages, schedule="Auto", **defaults | keys)
    )
    return draft_jobs(setup, placement, random_jobs(rng, placement, setup.micro_batches))


def random_plan(seed, max_pp=4, **keys):
    """Return a plan with any placement, B or I and W, and micro-batches in any order."""
    return lower(random_draft(seed, max_pp, **keys))
