"""Times the links between ranks, and names those that are slower than the rest of their tier.

Noise only ever adds time. So a link is called slow only if its best time stays far above a usual
link's median, each time that the two are timed again in turn with nothing else running.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from statistics import median, median_low
from typing import NamedTuple

import torch

from pipeloom.executor.comm.collectives import gather_objects
from pipeloom.executor.doctor.cluster import Cluster
from pipeloom.executor.doctor.pairs import Pair, Peer, pairs_by_tier, rounds_of
from pipeloom.executor.doctor.report import Check, failed, listing, not_judged, passed
from pipeloom.simulator.base.wording import duration
from pipeloom.simulator.spec.device import load_device

_MIB = 1 << 20
_SLOW_FACTOR = {"nccl": 1.7, "gloo": 3.0}  # gloo's times also depend on where its threads run.
_MOST_MIB = {"nccl": 256, "gloo": 8}
_TRIP_MS = 20.0  # Messages grow until a round trip takes about this long.
_REPEATS = 7
_MOST_MS = 300.0  # For the repeats of one link and size.
_RETESTS = 3
_MOST_CONFIRMED = 3
_TIME_SHARE = 0.4
_ADVICE = {
    "inside a node": "Compare `nvidia-smi topo -m` and `nvidia-smi nvlink -s` with a good node's, "
    "and look for another job on those devices.",
    "between nodes": "Check that node's adapter and cable (`ibstat`, `ethtool`), or leave the node "
    "out. NCCL_DEBUG=INFO shows which interface each rank uses.",
}


class Timing(NamedTuple):
    """One-way times."""

    best_ms: float
    median_ms: float
    latency_ms: float
    intact: bool


def check_links(cluster: Cluster) -> Iterator[Check]:
    tiers = pairs_by_tier([rank.node for rank in cluster.ranks])
    if not tiers:
        yield not_judged("links", "One rank has no links.")
    for tier, pairs in tiers.items():
        yield _check_tier(cluster, tier, pairs)


def _check_tier(cluster: Cluster, tier: str, pairs: Sequence[Pair]) -> Check:
    name, rounds = f"links {tier}", rounds_of(pairs)
    size = _message_bytes(cluster, rounds[0])
    timings: dict[Pair, Timing] = {}
    for together in rounds:
        timings |= _time_round(cluster, together, size)
    usual_ms = median_low(timing.best_ms for timing in timings.values())
    detail = (
        f"{len(pairs)} timed with {size // _MIB} MiB: usually {_rate(size, usual_ms)} and "
        f"{duration(median(timing.latency_ms for timing in timings.values()))} of latency."
        f"{_preset_bandwidth(cluster, tier)}"
    )
    if damaged := [_link_name(cluster, pair) for pair in pairs if not timings[pair].intact]:
        advice = "Do not train on these links. Give this report to the cluster's administrator."
        return failed(name, f"{detail} Data arrived changed: {listing(damaged)}.", advice)
    if len(pairs) == 1:
        return passed(name, f"{detail} There is no other link to compare it with.")
    slow, unsettled = _find_slow(cluster, timings, usual_ms, size)
    if slow:
        named = [f"{_link_name(cluster, pair)} at {_rate(size, ms)}" for pair, ms in slow.items()]
        blame = _ranks_to_blame(cluster, pairs, list(slow))
        return failed(name, f"{detail} Slow: {listing(named)}.{blame}", _ADVICE[tier])
    if unsettled:
        named = [_link_name(cluster, pair) for pair in unsettled]
        return not_judged(
            name, f"{detail} Slow once, with no time left to repeat it: {listing(named)}."
        )
    return passed(name, f"{detail} None is slow.")


def _find_slow(
    cluster: Cluster, timings: Mapping[Pair, Timing], usual_ms: float, size: int
) -> tuple[dict[Pair, float], list[Pair]]:
    """Return the slow links with their times, and the suspects that there was no time for."""
    factor = _SLOW_FACTOR[cluster.world.backend.name]
    best_ms = {pair: timing.best_ms for pair, timing in timings.items()}
    usual = next(pair for pair, ms in best_ms.items() if ms == usual_ms)
    suspects = [pair for pair, ms in best_ms.items() if ms > factor * usual_ms]
    suspects.sort(key=best_ms.__getitem__, reverse=True)

    def stays_slow(pair: Pair) -> bool:
        again, control = (_time_round(cluster, [each], size)[each] for each in (pair, usual))
        best_ms[pair] = min(best_ms[pair], again.best_ms)
        return best_ms[pair] > factor * control.median_ms

    slow: dict[Pair, float] = {}
    while suspects and len(slow) < _MOST_CONFIRMED and not cluster.has_spent(_TIME_SHARE):
        pair = suspects.pop(0)
        if all(stays_slow(pair) for _ in range(_RETESTS)):
            slow[pair] = best_ms[pair]
    # One bad node has dozens of links. Those as slow as the confirmed ones need no repeat.
    least_ms = min(slow.values(), default=float("inf"))
    alike = {pair: best_ms[pair] for pair in suspects if factor * best_ms[pair] > least_ms}
    return slow | alike, suspects


def _message_bytes(cluster: Cluster, together: Sequence[Pair]) -> int:
    """Large enough to show a fast link's rate, and small enough not to wait for a slow one."""
    trip_ms = 2 * median(each.best_ms for each in _time_round(cluster, together, _MIB).values())
    doublings = max(0, int(_TRIP_MS / trip_ms).bit_length() - 1)
    return min(1 << doublings, _MOST_MIB[cluster.world.backend.name]) * _MIB


def _time_round(cluster: Cluster, together: Sequence[Pair], size: int) -> dict[Pair, Timing]:
    world = cluster.world
    own = None
    if pair := next((pair for pair in together if world.rank in pair), None):
        world.begin_phase(f"timing the link {_link_name(cluster, pair)}")
        own = _time_link(Peer(world, pair), size)
        world.begin_phase("waiting for the other links")
    everyone = gather_objects(own)
    timings = {}
    for pair in together:
        first, second = (everyone[rank] for rank in pair)
        assert first and second
        timings[pair] = first._replace(intact=first.intact and second.intact)
    return timings


def _time_link(peer: Peer, size: int) -> Timing:
    ours = torch.arange(size // 4, dtype=torch.int32, device=peer.device)
    theirs = torch.zeros_like(ours)

    def one_way_ms(count: int) -> list[float]:
        trips_ms: list[float] = []
        while len(trips_ms) < _REPEATS and sum(trips_ms) < _MOST_MS:
            trips_ms.append(peer.time_ms(lambda: peer.ping_pong(ours[:count], theirs[:count])))
        return [ms / 2 for ms in trips_ms]

    peer.ping_pong(ours, theirs)  # The first use of a link or a size sets it up.
    latency_ms, whole_ms = min(one_way_ms(1)), one_way_ms(len(ours))
    return Timing(min(whole_ms), median(whole_ms), latency_ms, torch.equal(ours, theirs))


def _ranks_to_blame(cluster: Cluster, pairs: Sequence[Pair], slow: Sequence[Pair]) -> str:
    """Name the ranks that have several links in the tier, and no fast one."""
    total, bad = (Counter(rank for pair in each for rank in pair) for each in (pairs, slow))
    blamed = [cluster.name(rank) for rank in sorted(bad) if bad[rank] == total[rank] > 1]
    return f" All links of {listing(blamed)} are slow." if blamed else ""


def _preset_bandwidth(cluster: Cluster, tier: str) -> str:
    """A network that is slow everywhere has no slow link, so show what predictions assume."""
    if cluster.world.backend.name != "nccl" or cluster.shares_gpus:
        return ""
    device = load_device(cluster.ranks[0].preset)
    inside = device.intra_node_gb_s * device.intra_node_efficiency
    between = device.inter_node_gbit_s * device.inter_node_efficiency / 8
    gb_s = inside if tier == "inside a node" else between
    return f" The {cluster.ranks[0].preset} preset assumes {gb_s:.3g} GB/s."


def _link_name(cluster: Cluster, pair: Pair) -> str:
    return " ↔ ".join(map(cluster.name, pair))


def _rate(size: int, ms: float) -> str:
    return f"{size / ms / 1e6:.3g} GB/s"
