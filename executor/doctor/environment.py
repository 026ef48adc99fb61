"""Which versions and which backend the ranks have, and whether they go together."""

from collections import Counter
from collections.abc import Mapping, Sequence

from pipeloom.executor.base.clocks import has_one_work_queue
from pipeloom.executor.doctor.cluster import Cluster
from pipeloom.executor.doctor.report import Check, failed, listing, passed


def check_versions(cluster: Cluster) -> Check:
    found = [describe_versions(rank.versions) for rank in cluster.ranks]
    usual, others = _usual_and_others(cluster, found)
    if others:
        return failed(
            "versions",
            f"The ranks differ. Most have {usual}, but {others}.",
            "Give every node the same environment or container image.",
        )
    return passed("versions", f"{usual}.")


def describe_versions(versions: Mapping[str, str]) -> str:
    return ", ".join(f"{name} {number}" for name, number in versions.items())


def check_backend(cluster: Cluster) -> Check:
    backend = cluster.world.backend
    usual, others = _usual_and_others(cluster, [rank.gpu or "no GPU" for rank in cluster.ranks])
    nodes = len({rank.node for rank in cluster.ranks})
    detail = (
        f"{backend}, because {backend.reason}. Ranks: {len(cluster.ranks)}. Nodes: {nodes}. "
        f"Devices: {', '.join(sorted({rank.gpu or 'CPU' for rank in cluster.ranks}))}."
    )
    if others and not cluster.on_gpus:
        return failed(
            "backend",
            f"{detail} Most ranks have {usual}, but {others}.",
            "Where a GPU is missing, look at nvidia-smi, CUDA_VISIBLE_DEVICES and the GPUs that "
            "the job asked for.",
        )
    if others:
        detail += f" A step goes at the pace of the slowest, and {others}."
    if cluster.on_gpus and has_one_work_queue():
        detail += " Unset CUDA_DEVICE_MAX_CONNECTIONS: it makes measured timelines coarser."
    return passed("backend", detail)


def _usual_and_others(cluster: Cluster, values: Sequence[str]) -> tuple[str, str]:
    """Return the commonest of the ranks' values, and a clause on the ranks that have another."""
    [(usual, _)] = Counter(values).most_common(1)
    others = [f"{cluster.name(rank)} has {own}" for rank, own in enumerate(values) if own != usual]
    return usual, listing(others, "; ")
