"""Sends and receives, alone or fused, as futures or blocking.

Messages on a link match by their order. Nothing here relies on tags or on a send being buffered,
and nothing synchronises the device: on NCCL a wait only orders the current stream.
"""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from torch import Tensor
from torch.distributed import Work

from pipeloom.executor.faults import PeerError
from pipeloom.executor.groups import Groups
from pipeloom.executor.transport.headers import header_tensors, receive_header
from pipeloom.executor.transport.links import Ends, separate_links, shared_links
from pipeloom.executor.transport.wire import Wire
from pipeloom.executor.trees import Layout, TensorSpec, Tree, layout_of, leaves, with_leaves
from pipeloom.simulator.errors import RunError


class Outgoing(NamedTuple):
    peer: int | None  # A pipeline rank. None, as beyond the pipeline's ends, sends nothing.
    tree: Tree
    identity: object = ""  # Its text is verified in strict mode.


class Incoming(NamedTuple):
    peer: int | None  # None receives nothing, and gives None.
    layout: Layout = None  # Strict mode takes it from the header.
    identity: object = ""


class Transfer:
    """A posted send or receive. It must be awaited, and holds its buffers until then."""

    def __init__(self, peer: int = -1, layout: Layout = None, wire: Wire | None = None) -> None:
        self.works: list[Work] = []
        self.buffers: list[Tensor] = []
        self._peer = peer  # In the world.
        self._layout = layout
        self._wire = wire  # Set until a receive has been unpacked.
        self._received: Tree = None

    def wait(self) -> Tree:
        """Return what was received, or None for a send."""
        # On gloo, a second wait for the same work never returns.
        works, self.works = self.works, []
        try:
            for work in works:
                work.wait()
        except RuntimeError as error:
            raise PeerError(self._peer, error) from error
        buffers, self.buffers = self.buffers, []
        if self._wire is not None:
            tensors = [*map(self._wire.unpack, buffers, leaves(TensorSpec, self._layout))]
            self._received, self._wire = with_leaves(TensorSpec, self._layout, tensors), None
        return self._received


class Transport:
    """Every rank of the world makes this together, with all the links that any of them uses."""

    def __init__(self, groups: Groups, links: Iterable[Ends], wire: Wire | None = None) -> None:
        links = set(links)
        self.wire = wire or Wire(groups)
        self.rank = groups.pp.position
        self.previous = self.rank - 1 if self.rank > 0 else None
        self.next = self.rank + 1 if self.rank + 1 < groups.pp.size else None
        self._world_ranks = groups.pp.ranks
        self._header_links = shared_links(groups, links)
        on_nccl = groups.backend.name == "nccl"
        self._links = separate_links(groups, links) if on_nccl else self._header_links

    def post(self, *parts: Outgoing | Incoming) -> list[Transfer]:
        """Start all parts, so that none waits behind another, and return their futures."""
        if len(parts) == 1:
            return [self._start(parts[0])]
        started = {index: self._start(parts[index]) for index in self._launch_order(parts)}
        return [started[index] for index in range(len(parts))]

    def exchange(self, *parts: Outgoing | Incoming) -> list[Tree]:
        """Strict mode: block until all parts are done, and return what each received.

        A header goes ahead of each message, so the peers must be in `exchange` too.
        """
        started: dict[int, Transfer] = {}
        by_source: dict[int | None, dict[int, Incoming]] = {}
        for index in self._launch_order(parts):
            if isinstance(part := parts[index], Outgoing):
                started[index] = self._start(part, with_header=True)
            else:
                by_source.setdefault(part.peer, {})[index] = part

        def accept(incoming: dict[int, Incoming]) -> None:
            for index, part in incoming.items():
                started[index] = self._start(part, with_header=True)

        # One sender may be unable to start until another is through, so none may come first.
        with ThreadPoolExecutor(max(1, len(by_source))) as threads:
            list((threads.map if len(by_source) > 1 else map)(accept, by_source.values()))
        return [started[index].wait() for index in range(len(parts))]

    def _launch_order(self, parts: Sequence[Outgoing | Incoming]) -> list[int]:
        """NCCL needs all ranks to launch on their communicators in one order."""

        def ends(index: int) -> Ends:
            part = parts[index]
            peer = part.peer or 0
            return (self.rank, peer) if isinstance(part, Outgoing) else (peer, self.rank)

        return sorted(range(len(parts)), key=ends)

    def _start(self, part: Outgoing | Incoming, with_header: bool = False) -> Transfer:
        if part.peer is None:
            return Transfer()
        if isinstance(part, Outgoing):
            return self._send(part.peer, part, with_header)
        layout = self._verified_layout(part.peer, part) if with_header else part.layout
        return self._receive(part.peer, layout)

    def _send(self, peer: int, part: Outgoing, with_header: bool) -> Transfer:
        transfer, ends = Transfer(self._world_ranks[peer]), (self.rank, peer)
        header = header_tensors(str(part.identity), layout_of(part.tree)) if with_header else []
        packed = [self.wire.pack(tensor) for tensor in leaves(Tensor, part.tree) if tensor.numel()]
        transfer.buffers = header + packed
        try:
            transfer.works += map(self._header_links[ends].send, header)
            transfer.works += map(self._links[ends].send, packed)
        except RuntimeError as error:
            raise PeerError(self._world_ranks[peer], error) from error
        return transfer

    def _receive(self, peer: int, layout: Layout) -> Transfer:
        transfer = Transfer(self._world_ranks[peer], layout, self.wire)
        transfer.buffers = [self.wire.buffer(spec) for spec in leaves(TensorSpec, layout)]
        link = self._links[peer, self.rank]
        try:
            transfer.works = [link.receive(buffer) for buffer in transfer.buffers if buffer.numel()]
        except RuntimeError as error:
            raise PeerError(self._world_ranks[peer], error) from error
        return transfer

    def _verified_layout(self, peer: int, part: Incoming) -> Layout:
        try:
            identity, layout = receive_header(self._header_links[peer, self.rank])
        except RuntimeError as error:
            raise PeerError(self._world_ranks[peer], error) from error
        if identity != str(part.identity):
            raise RunError(
                f"rank {self._world_ranks[peer]} sent {identity} in place of {part.identity}."
            )
        return layout
