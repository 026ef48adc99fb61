"""Whether a transfer, posted as a pipeline posts it, really proceeds under compute."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from pipeloom.executor.base.trees import layout_of
from pipeloom.executor.comm.collectives import gather_objects
from pipeloom.executor.comm.groups import Groups
from pipeloom.executor.comm.transport import Incoming, Outgoing, Transport
from pipeloom.executor.doctor.cluster import Cluster
from pipeloom.executor.doctor.pairs import Pair, Peer, pairs_by_tier
from pipeloom.executor.doctor.report import Check, failed, not_judged, passed
from pipeloom.executor.launch import World
from pipeloom.executor.runtime.recording import Recording
from pipeloom.simulator.base.wording import duration
from pipeloom.simulator.spec.mesh import Mesh

# A serialised transfer hides none of its time. One that overlaps still slows the compute.
_LEAST_HIDDEN = 1 / 3
_TRANSFER_MS = 10.0
# gloo copies the first few MiB into its socket while it posts, and that part cannot hide.
_FIRST_BYTES = 32 << 20
_MOST_BYTES = {"cpu": _FIRST_BYTES, "cuda": 512 << 20}
_REPEATS = 7
_MOST_MS = 2000.0  # For the repeats, which a slow network must not draw out.
_TRIES = 3


class Times(NamedTuple):
    transfer_ms: float
    compute_ms: float
    both_ms: float

    @property
    def hidden(self) -> float:
        saved_ms = self.transfer_ms + self.compute_ms - self.both_ms
        return min(1.0, max(0.0, saved_ms / min(self.transfer_ms, self.compute_ms)))


def check_overlap(cluster: Cluster) -> Iterator[Check]:
    """Try one link of each tier, since overlap depends on the settings and not on the cable."""
    world = cluster.world
    pairs = {
        tier: pairs[0]
        for tier, pairs in pairs_by_tier([rank.node for rank in cluster.ranks]).items()
    }
    if not pairs:
        yield not_judged("overlap", "One rank has no transfers to hide.")
    elif cluster.shares_gpus or (cluster.on_gpus and world.backend.name != "nccl"):
        yield not_judged("overlap", "Only NCCL with a GPU for each rank can hide a transfer.")
    else:
        world.begin_phase("opening a pipeline's links", open_ended=True)
        mesh = Mesh.of({"pp": world.size})
        transport = Transport(Groups(mesh, world.device, world.group_timeout_s), pairs.values())
        for tier, pair in pairs.items():
            yield _check_pair(cluster, f"overlap {tier}", transport, pair)


def _check_pair(cluster: Cluster, name: str, transport: Transport, pair: Pair) -> Check:
    world, contention = cluster.world, None
    for _ in range(_TRIES):
        world.begin_phase("timing a transfer under compute")
        own = _measure(world, transport, pair) if world.rank in pair else None
        times = gather_objects(own)[pair[0]]
        assert times is not None
        contention = None if cluster.on_gpus else cluster.lacks_cores(threads=2)
        if contention or times.hidden >= _LEAST_HIDDEN:
            break
    assert times is not None
    detail = (
        f"From {cluster.name(pair[0])} to {cluster.name(pair[1])}, a transfer took "
        f"{duration(times.transfer_ms)}, matmuls {duration(times.compute_ms)}, and both at once "
        f"{duration(times.both_ms)}"
    )
    if contention:
        return not_judged(
            name, f"gloo needs a spare core for each rank, but {contention}. {detail}."
        )
    detail += f": {times.hidden:.0%} of the transfer is hidden."
    return (
        passed(name, detail)
        if times.hidden >= _LEAST_HIDDEN
        else failed(name, detail, _advice(cluster))
    )


def _advice(cluster: Cluster) -> str:
    otherwise = "Until it hides, plan with p2p_overlap: false."
    if not cluster.on_gpus:
        return f"Give each rank two cores of its own, and do not pin it to one. {otherwise}"
    serialising = (
        "CUDA_LAUNCH_BLOCKING",
        "CUDA_DEVICE_MAX_CONNECTIONS",
        "TORCH_NCCL_BLOCKING_WAIT",
    )
    if found := [name for name in serialising if os.environ.get(name) == "1"]:
        return f"Try again without {' and '.join(found)}. {otherwise}"
    return f"Try again without your own NCCL_* settings, and with the GPUs to yourself. {otherwise}"


def _measure(world: World, transport: Transport, pair: Pair) -> Times:
    """Return the best of several times. Both ranks get the same ones, and so decide alike."""
    peer, device = Peer(world, pair), world.device
    side, dtype = (4096, torch.float16) if device.type == "cuda" else (256, torch.float32)
    matrix = torch.randn(side, side, dtype=dtype, device=device)
    product = torch.empty_like(matrix)
    message = torch.zeros(_FIRST_BYTES, dtype=torch.uint8, device=device)

    def time_ms(transfers: bool, matmuls: int) -> float:
        def work() -> None:
            part = (
                Outgoing(peer.rank, message)
                if peer.sends_first
                else Incoming(peer.rank, layout_of(message))
            )
            posted = transport.post(part) if transfers else []
            # A job's timing events are part of what may hold it behind a transfer.
            with Recording(device).during("waiting", "computing"):
                for _ in range(matmuls):
                    torch.mm(matrix, matrix, out=product)
            for transfer in posted:
                transfer.wait()

        return peer.time_ms(work)

    with _one_thread():
        time_ms(True, 1)
        while (transfer_ms := min(time_ms(True, 0) for _ in range(2))) < _TRANSFER_MS:
            if len(message) >= _MOST_BYTES[device.type]:
                break
            message = message.repeat(4)
        matmul_ms = min(time_ms(False, 4) for _ in range(2)) / 4
        matmuls = max(1, round(2 * transfer_ms / matmul_ms))
        cases = ((True, 0), (False, matmuls), (True, matmuls))
        samples: list[list[float]] = []
        while len(samples) < _REPEATS and sum(map(sum, samples)) < _MOST_MS:
            samples.append([time_ms(*case) for case in cases])
    return Times(*map(min, zip(*samples)))


@contextmanager
def _one_thread() -> Iterator[None]:
    """Leave the rank's other cores to gloo."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
