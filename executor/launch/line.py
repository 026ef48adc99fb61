"""The line between a rank and the supervisor, and what is said on it.

It is a plain TCP connection, so that its closing tells of a death at once, on any backend.
"""

import hmac
import os
import pickle
import secrets
import socket
import struct
import threading
from pathlib import Path
from typing import Any, NamedTuple, Self

from pipeloom.executor.launch.world import Status
from pipeloom.simulator.base.errors import InputError, RunError

LOOPBACK = "127.0.0.1"

_LENGTH = struct.Struct("!Q")
_KEY_BYTES = 16
_KEY_WAIT_S = 1.0


class Process(NamedTuple):
    machine: str  # Equal for two processes only if their pids mean the same.
    pid: int

    @classmethod
    def current(cls) -> Self:
        try:
            boot = Path("/proc/sys/kernel/random/boot_id").read_text()
            machine = f"{boot} {Path('/proc/self/ns/pid').readlink()}"
        except OSError:
            machine = secrets.token_hex()
        return cls(machine, os.getpid())


class Hello(NamedTuple):
    rank: int
    node: int
    process: Process


class Event(NamedTuple):
    content: Any


class Done(NamedTuple):
    value: Any


class Failed(NamedTuple):
    error: InputError | RunError
    status: Status
    foreseen: bool  # Whether the error's message already says all that a user needs.


class Heard(NamedTuple):
    """The supervisor's answer to a status."""


class Verdict(NamedTuple):
    """The supervisor's last word. Without an error, every rank is done."""

    error: InputError | RunError | None = None
    speak: bool = False  # Whether this rank prints the error for its node.


class Address(NamedTuple):
    host: str
    port: int
    key: bytes


class Line:
    """Both methods raise `OSError` once the other end is gone."""

    def __init__(self, connection: socket.socket, timeout_s: float) -> None:
        connection.settimeout(timeout_s)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connection = connection
        self._sending = threading.Lock()

    @classmethod
    def to(cls, address: Address, timeout_s: float) -> Self:
        connection = socket.create_connection((address.host, address.port), timeout_s)
        connection.sendall(address.key)
        return cls(connection, timeout_s)

    def send(self, message: object) -> None:
        data = pickle.dumps(message)
        with self._sending:
            self._connection.sendall(_LENGTH.pack(len(data)) + data)

    def receive(self) -> Any:
        (length,) = _LENGTH.unpack(_read(self._connection, _LENGTH.size))
        return pickle.loads(_read(self._connection, length))

    def fileno(self) -> int:
        return self._connection.fileno()

    def close(self) -> None:
        self._connection.close()


class Listener:
    """Takes calls on a free port, and reads nothing from a caller that lacks the key."""

    def __init__(self, host: str) -> None:
        self.socket = listen(host)
        self.address = Address(host, self.socket.getsockname()[1], secrets.token_bytes(_KEY_BYTES))

    def accept(self, timeout_s: float) -> Line | None:
        connection, _ = self.socket.accept()
        connection.settimeout(_KEY_WAIT_S)
        try:
            if hmac.compare_digest(_read(connection, _KEY_BYTES), self.address.key):
                return Line(connection, timeout_s)
        except OSError:
            pass
        connection.close()
        return None


def is_loopback(host: str) -> bool:
    return host in ("localhost", "::1") or host.startswith("127.")


def listen(host: str) -> socket.socket:
    """Return a socket on a free port that other processes reach under the name `host`."""
    if is_loopback(host):
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
    # A machine's own name may resolve to another address for itself than for its peers.
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    return socket.create_server(
        ("", 0), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both
    )


def _read(connection: socket.socket, count: int) -> bytes:
    data = bytearray()
    while len(data) < count:
        chunk = connection.recv(min(count - len(data), 1 << 20))
        if not chunk:
            raise ConnectionResetError
        data += chunk
    return bytes(data)
