"""Sends and receives, alone or fused, as futures or blocking.

Messages on a link match by their order. Nothing here relies on tags or on a send being buffered,
and nothing synchronises the device: on NCCL a wait only orders the current stream.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from torch import Tensor
from torch.distributed import Work

from pipeloom.executor.base.trees import Layout, TensorSpec, Tree, layout_of, leaves, with_leaves
from pipeloom.executor.comm.faults import peer_error
from pipeloom.executor.comm.groups import Groups
from pipeloom.executor.comm.transport.headers import header_tensors, receive_header
from pipeloom.executor.comm.transport.launch_order import in_order_once_ready
from pipeloom.executor.comm.transport.links import Ends, separate_links, shared_links
from pipeloom.executor.comm.transport.wire import Wire
from pipeloom.simulator.base.errors import RunError

# How long a strict transfer whose peer is ready waits for those before it in launch order.
_ORDER_WAIT_S = 1.0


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

    def __init__(
        self,
        peer: int = -1,
        buffers: Sequence[Tensor] = (),
        post: Callable[[Tensor], Work] | None = None,
        layout: Layout = None,
        wire: Wire | None = None,
    ) -> None:
        """Call `post` on each buffer that is not empty. A receive has a `layout` and a `wire`."""
        self.buffers = buffers
        self._peer = peer  # A global rank.
        self._layout = layout
        self._wire = wire  # Set until a receive has been unpacked.
        self._received: Tree = None
        try:
            self._works = [*map(post, filter(Tensor.numel, buffers))] if post else []
        except RuntimeError as error:
            raise peer_error(peer, error) from error

    def wait(self) -> Tree:
        """Return what was received, or None for a send."""
        # On gloo, a second wait for the same work never returns.
        works, self._works = self._works, []
        try:
            for work in works:
                work.wait()
        except RuntimeError as error:
            raise peer_error(self._peer, error) from error
        buffers, self.buffers = self.buffers, ()
        wire, self._wire = self._wire, None
        if wire is not None:
            tensors = [*map(wire.unpack, buffers, leaves(TensorSpec, self._layout))]
            self._received = with_leaves(TensorSpec, self._layout, tensors)
        return self._received


class Transport:
    """Made collectively by all ranks, with every link that any of them uses."""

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
        self._order_wait_s = _ORDER_WAIT_S if on_nccl else 0.0

    def post(self, *parts: Outgoing | Incoming) -> list[Transfer]:
        """Start all parts, so that none waits behind another, and return their futures."""
        if len(parts) == 1:
            return [self._start(parts[0])]
        started = {index: self._start(parts[index]) for index in self._launch_order(parts)}
        return [started[index] for index in range(len(parts))]

    def exchange(self, *parts: Outgoing | Incoming) -> list[Tree]:
        """Strict mode: block until all parts are done, and return what each received.

        A header goes ahead of each message, so the peers must be in `exchange` too. A launch may
        block until the other end's, so a message starts only once its header has passed, and in
        the order that `post` keeps. A late peer delays no other peer's message, since it may be
        waiting for that peer.
        """
        started = {index: Transfer() for index, part in enumerate(parts) if part.peer is None}
        queues: dict[Ends, list[int]] = {}
        for index in self._launch_order(parts):
            if index not in started:
                queues.setdefault(self._ends(parts[index]), []).append(index)
        for index, part in in_order_once_ready(
            [*queues.values()],
            lambda index: self._exchange_header(parts[index]),
            self._order_wait_s,
        ):
            started[index] = self._start(part)
        return [started[index].wait() for index in range(len(parts))]

    def _launch_order(self, parts: Sequence[Outgoing | Incoming]) -> list[int]:
        """NCCL needs all ranks to launch on their communicators in one order."""
        return sorted(range(len(parts)), key=lambda index: self._ends(parts[index]))

    def _ends(self, part: Outgoing | Incoming) -> Ends:
        peer = part.peer or 0
        return (self.rank, peer) if isinstance(part, Outgoing) else (peer, self.rank)

    def _start(self, part: Outgoing | Incoming) -> Transfer:
        peer, wire = part.peer, self.wire
        if peer is None:
            return Transfer()
        if isinstance(part, Outgoing):
            packed = [*map(wire.pack, leaves(Tensor, part.tree))]
            return Transfer(self._world_ranks[peer], packed, self._links[self.rank, peer].send)
        buffers = [*map(wire.buffer, leaves(TensorSpec, part.layout))]
        receive = self._links[peer, self.rank].receive
        return Transfer(self._world_ranks[peer], buffers, receive, part.layout, wire)

    def _exchange_header(self, part: Outgoing | Incoming) -> Outgoing | Incoming:
        """Send or receive the header, which waits for the peer. A receive gets its layout."""
        assert part.peer is not None
        peer, link = self._world_ranks[part.peer], self._header_links[self._ends(part)]
        if isinstance(part, Outgoing):
            header = header_tensors(str(part.identity), layout_of(part.tree))
            Transfer(peer, header, link.send).wait()
            return part
        try:
            identity, layout = receive_header(link)
        except RuntimeError as error:
            raise peer_error(peer, error) from error
        if identity != str(part.identity):
            raise RunError(f"rank {peer} sent {identity} in place of {part.identity}.")
        return part._replace(layout=layout)
