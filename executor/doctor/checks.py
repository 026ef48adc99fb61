"""What each rank does: the checks in their order, until the time is up."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from pipeloom.executor.comm.collectives import gather_objects
from pipeloom.executor.doctor.cluster import Cluster, RankInfo
from pipeloom.executor.doctor.environment import check_backend, check_versions
from pipeloom.executor.doctor.gradients import check_gradients
from pipeloom.executor.doctor.links import check_links
from pipeloom.executor.doctor.overlap import check_overlap
from pipeloom.executor.doctor.plans import gradient_scenarios
from pipeloom.executor.doctor.report import Check, Options, not_judged
from pipeloom.executor.doctor.step import check_step
from pipeloom.executor.launch import World
from pipeloom.simulator.base.errors import InputError

_GRADIENTS_SHARE = 0.75  # Of the time. The rest is kept for the checks that follow them.


class Remaining(NamedTuple):
    """An event: the first of these checks starts now."""

    backend: str
    names: list[str]


class _Pending(NamedTuple):
    name: str
    run: Callable[[Cluster], Check | Iterable[Check]]
    time_share: float | None = 1.0  # It does not start once this much is spent.


def run_checks(world: World, options: Options) -> bool:
    """Return whether all passed. Rank 0 reports each check as it starts and as it ends."""
    world.begin_phase("comparing the ranks")
    ranks, asked = zip(*gather_objects((RankInfo.of(world), options)))
    for rank, theirs in enumerate(asked):
        if theirs != asked[0]:
            raise InputError(f"rank {rank} has other flags than rank 0. Give every node the same.")
    cluster = Cluster(world, list(ranks), options.seconds)
    report = world.report if world.rank == 0 else lambda event: None
    pending, ok = _pending(cluster, options), True
    for index, (name, run, time_share) in enumerate(pending):
        report(Remaining(str(world.backend), [each.name for each in pending[index:]]))
        world.begin_phase(f"checking {name}")
        if time_share is not None and cluster.has_spent(time_share):
            report(not_judged(name, "There was no time left for it. Raise --seconds."))
            continue
        found = run(cluster)
        for check in [found] if isinstance(found, Check) else found:
            report(check)
            ok &= check.ok
        world.activity = lambda: None  # Frees the check's model.
    return ok


def _pending(cluster: Cluster, options: Options) -> list[_Pending]:
    first = [_Pending("versions", check_versions, None), _Pending("backend", check_backend, None)]
    if len({rank.gpu is None for rank in cluster.ranks}) > 1:
        return first  # No plan runs on CPUs and GPUs at once, as the backend's check says.
    gradients = [
        _Pending(name, partial(check_gradients, name=name, scenario=scenario), _GRADIENTS_SHARE)
        for layout, scenario in gradient_scenarios(len(cluster.ranks), cluster.on_gpus).items()
        for name in [f"gradients {layout}"]
    ]
    groups = {
        "links": [_Pending("links", check_links)],
        "gradients": gradients,
        "overlap": [_Pending("overlap", check_overlap)],
        "step": [_Pending("step", check_step)],
    }
    return first + [each for group in groups if group in options.checks for each in groups[group]]
