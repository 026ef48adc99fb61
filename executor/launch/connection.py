"""Carries the messages between the ranks and the supervisor.

The ranks' messages go through a queue in the supervisor's `TCPStore`. A store does not report a
client's death, and a read from a stopped store blocks for ever. So each rank also holds a socket.
Its closing shows a death at once, and a byte on it wakes the supervisor for each message. In the
other direction it carries the heartbeats' acknowledgements, and the supervisor's messages.
"""

import hmac
import secrets
import selectors
import socket
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple

from torch.distributed import DistError, TCPStore  # type: ignore[attr-defined]

from pipeloom.executor.launch.messages import (
    RankMessage,
    Registration,
    SupervisorMessage,
    from_json,
    to_json,
)

LOOPBACK = "127.0.0.1"

_ACK = b"\n"  # An empty line, where each message is a line of JSON.
_WAKE_UP = b"."
_IN_FLIGHT_WAIT_S = 0.001
_CHUNK_BYTES = 4 << 20  # The store takes no value above 8 MiB.
_REGISTRATION_BYTES = 1024
_REGISTRATION_WAIT_S = 1.0


class Address(NamedTuple):
    host: str
    port: int
    store_port: int
    key: str  # A secret that admits a rank, and names the queue.

    def connect_store(self, timeout_s: float) -> TCPStore:
        return TCPStore(self.host, self.store_port, timeout=timedelta(seconds=timeout_s))


class Client:
    """A rank's end."""

    def __init__(self, address: Address, registration: Registration, timeout_s: float) -> None:
        self.socket = socket.create_connection((address.host, address.port), timeout_s)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket.sendall(to_json(tuple[str, Registration], (address.key, registration)) + b"\n")
        self._received = b""
        # This times out if the supervisor is stopped, and the store would not.
        if not self.socket.recv(len(_ACK)):
            raise ConnectionResetError("the connection was closed")
        self._store = address.connect_store(timeout_s)
        self._queue, self._rank = address.key, registration.rank
        self._sending = threading.Lock()

    def send(self, message: RankMessage) -> None:
        """A lost supervisor raises nothing here, since `receive` reports it."""
        data = to_json(RankMessage, message) + b"\n"
        with self._sending, suppress(DistError, OSError):
            for start in range(0, len(data), _CHUNK_BYTES):
                chunk = data[start : start + _CHUNK_BYTES]
                self._store.queue_push(self._queue, b"%d %b" % (self._rank, chunk))
            self.socket.sendall(_WAKE_UP)

    def receive(self) -> list[SupervisorMessage]:
        """Return none for an acknowledgement. Raise `OSError` once the supervisor is gone."""
        if not (data := self.socket.recv(1 << 16)):
            raise ConnectionResetError("the connection was closed")
        *lines, self._received = (self._received + data).split(b"\n")
        return [from_json(SupervisorMessage, line) for line in lines if line]


class Server:
    """The supervisor's end. It has its ports at once, and no thread before `start`."""

    def __init__(self, host: str) -> None:
        self._listener, self._store_listener = _listen(host), _listen(host)
        ports = self._listener.getsockname()[1], self._store_listener.getsockname()[1]
        self.address = Address(host, *ports, secrets.token_hex(16))
        self.registrations: dict[int, Registration] = {}
        self.disconnected: list[int] = []  # In the order in which their sockets closed.
        self._sockets: dict[int, socket.socket] = {}
        self._chunks: defaultdict[int, list[bytes]] = defaultdict(list)
        self._in_flight = 0  # Wake-ups less messages, since either may arrive first.
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)

    def start(self) -> None:
        self._store = TCPStore(
            self.address.host,
            self.address.store_port,
            is_master=True,
            wait_for_workers=False,
            # Left to bind its own port, the store listens on every interface.
            master_listen_fd=self._store_listener.detach(),
        )

    def poll_sockets(self, wait_s: float) -> None:
        """Wait for news, and bring `registrations` and `disconnected` up to date."""
        for key, _ in self._selector.select(_IN_FLIGHT_WAIT_S if self._in_flight > 0 else wait_s):
            if key.data is None:
                self._accept()
            else:
                self._read_wake_ups(key.data)

    def receive(self) -> Iterator[tuple[int, RankMessage]]:
        """Yield the messages that have arrived, each with its rank."""
        for _ in range(self._store.queue_len(self.address.key)):
            sender, _, chunk = self._store.queue_pop(self.address.key).partition(b" ")
            self._chunks[rank := int(sender)].append(chunk)
            if chunk.endswith(b"\n"):
                self._in_flight -= 1
                yield rank, from_json(RankMessage, b"".join(self._chunks.pop(rank)))

    def send(self, rank: int, message: SupervisorMessage | None = None) -> None:
        """Send a message, or else an acknowledgement."""
        data = _ACK if message is None else to_json(SupervisorMessage, message) + b"\n"
        with suppress(OSError):
            self._sockets[rank].sendall(data)

    def close(self) -> None:
        self._selector.close()
        for own in (self._listener, self._store_listener, *self._sockets.values()):
            own.close()
        vars(self).pop("_store", None)  # A store closes with its last reference.

    def _read_wake_ups(self, rank: int) -> None:
        with suppress(OSError):
            if wake_ups := self._sockets[rank].recv(1 << 16):
                self._in_flight += len(wake_ups)
                return
        self._selector.unregister(self._sockets[rank])
        self.disconnected.append(rank)

    def _accept(self) -> None:
        connection, _ = self._listener.accept()
        connection.settimeout(_REGISTRATION_WAIT_S)
        with suppress(OSError, ValueError), connection.makefile("rb") as lines:
            line = lines.readline(_REGISTRATION_BYTES)
            key, registration = from_json(tuple[str, Registration], line)
            if hmac.compare_digest(key.encode(), self.address.key.encode()):
                rank = registration.rank
                self.registrations[rank], self._sockets[rank] = registration, connection
                self._selector.register(connection, selectors.EVENT_READ, rank)
                self.send(rank)
                return
        connection.close()


def _listen(host: str) -> socket.socket:
    """Return a socket on a free port that other processes reach under the name `host`."""
    if host in ("localhost", "::1") or host.startswith("127."):
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
    # A machine's own name may resolve to another address for itself than for its peers.
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    return socket.create_server(
        ("", 0), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both
    )
