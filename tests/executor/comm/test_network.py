"""The choice of gloo's interface, on loopback and on mocked machines."""

import os
import socket
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch.distributed as dist

from pipeloom.executor.comm import network
from pipeloom.executor.comm.mesh import new_group
from pipeloom.executor.comm.network import GLOO_INTERFACE, address_towards_master, choose_interface
from tests.ranks import run_on_ranks

INTERFACES = {
    "lo": ["127.0.0.1", "::1", "192.0.2.200"],
    "docker0": ["198.51.100.1"],
    "eth1": ["192.0.2.1", "fe80::1%eth1"],
    "ib0": ["2001:db8::1"],
}
ROUTES = {"192.0.2.2": "192.0.2.1"}


@pytest.mark.parametrize(
    ("own", "other", "interface"),
    [
        ("192.0.2.1", "127.0.0.1", "eth1"),
        ("127.0.0.1", "192.0.2.2", "eth1"),  # The master, whose name resolves to loopback.
        ("127.0.0.1", "127.0.0.1", "lo"),
        ("2001:db8::1", "2001:db8::2", "ib0"),
        ("fe80::1", "fe80::2", "eth1"),
        ("127.0.0.1", None, None),
        ("127.0.0.1", "203.0.113.9", None),
        ("192.0.2.200", "192.0.2.2", None),
        (None, "192.0.2.2", None),
    ],
)
def test_the_interface_is_one_that_the_other_ranks_reach(monkeypatch, own, other, interface):
    def entry(address):
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        return SimpleNamespace(family=family, address=address)

    held = {name: [*map(entry, addresses)] for name, addresses in INTERFACES.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: held)
    monkeypatch.setattr(network, "address_towards", ROUTES.get)
    assert choose_interface(own, [own, other]) == interface


def test_finding_the_route_sends_nothing(monkeypatch):
    with socket.socket(type=socket.SOCK_DGRAM) as master:
        master.bind(("127.0.0.1", 0))
        master.setblocking(False)
        monkeypatch.setattr(network, "_ANY_PORT", master.getsockname()[1])
        assert network.address_towards("127.0.0.1") == "127.0.0.1"
        with pytest.raises(BlockingIOError):
            master.recv(1)


def test_the_users_interface_or_an_unknown_master_leaves_the_choice_alone(monkeypatch):
    with mock.patch.dict(os.environ, {"MASTER_ADDR": "127.0.0.1", GLOO_INTERFACE: "eth7"}):
        assert address_towards_master() is None
    with mock.patch.dict(os.environ, clear=True):
        assert address_towards_master() is None
    monkeypatch.setattr(socket, "getaddrinfo", mock.Mock(side_effect=socket.gaierror))
    assert network.address_towards("head") is None


def _interface_of_a_side_group():
    seen, make = [], dist.new_subgroups_by_enumeration

    def spy(*arguments):
        seen.append(os.environ.get(GLOO_INTERFACE))
        return make(*arguments)

    with (
        mock.patch.dict(os.environ, MASTER_ADDR="127.0.0.1"),
        mock.patch.object(dist, "new_subgroups_by_enumeration", spy),
    ):
        loopback = os.environ.pop(GLOO_INTERFACE)
        dist.barrier(new_group([[0, 1]], 60, "gloo"))
        assert seen == [loopback] and GLOO_INTERFACE not in os.environ


def test_a_side_group_gets_the_interface_and_the_environment_stays_as_it_was():
    run_on_ranks(2, _interface_of_a_side_group)
