"""Finds the network interface on which the other ranks can reach this one.

By default, gloo listens on the address of the host's own name, which is often loopback.
"""

import os
import socket
from collections.abc import Sequence
from ipaddress import ip_address

import psutil

GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"
_ANY_PORT = 9


def address_towards(host: str | None) -> str | None:
    """Return this machine's address on the route to `host`, or None if there is no route."""
    try:
        candidates = socket.getaddrinfo(host, _ANY_PORT, type=socket.SOCK_DGRAM) if host else []
    except (OSError, UnicodeError):
        return None
    # gloo takes an interface's first address, and IPv4 ones are listed first.
    for family, kind, _, _, target in sorted(candidates, key=lambda found: found[0]):
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(target)  # On UDP this only looks up the route. Nothing is sent.
                return str(probe.getsockname()[0])
        except OSError:
            continue
    return None


def address_towards_master() -> str | None:
    """Return what this rank contributes to `choose_interface`. None leaves the choice to gloo."""
    if os.environ.get(GLOO_INTERFACE):
        return None
    return address_towards(os.environ.get("MASTER_ADDR"))


def choose_interface(own: str | None, of_all_ranks: Sequence[str | None]) -> str | None:
    """Return this rank's interface, from each rank's address on its route to MASTER_ADDR."""
    if own is not None and _is_loopback(own):
        # On the master's machine its name may resolve to loopback, so take the route to another.
        if outside := [other for other in of_all_ranks if other and not _is_loopback(other)]:
            own = address_towards(outside[0])
        elif None in of_all_ranks:
            return None
    return None if own is None else _interface_of(own)


def _interface_of(address: str) -> str | None:
    for name, entries in psutil.net_if_addrs().items():
        held = [
            entry.address.partition("%")[0]
            for entry in entries
            if entry.family in (socket.AF_INET, socket.AF_INET6)
        ]
        # A routed address may be kept on the loopback interface, where gloo would not take it.
        if address.partition("%")[0] in held and _is_loopback(held[0]) == _is_loopback(address):
            return name
    return None


def _is_loopback(address: str) -> bool:
    return ip_address(address).is_loopback
