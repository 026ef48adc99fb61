"""The connection between a rank and the supervisor, with both ends in this process."""

import math
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest

from pipeloom.executor.doctor.checks import Remaining
from pipeloom.executor.doctor.report import Check, failed
from pipeloom.executor.launch.connection import LOOPBACK, Client, Server
from pipeloom.executor.launch.messages import (
    Done,
    Heartbeat,
    ProcessId,
    Registration,
    Shutdown,
    from_json,
    to_json,
)
from pipeloom.executor.launch.world import RankStatus
from pipeloom.executor.profiling.measurements import Measurements
from pipeloom.executor.training.outcome import Metrics, Outcome, Started, Verification
from pipeloom.simulator import InputError, RunError, Scenario, simulate
from pipeloom.simulator.base.errors import DiskFullError
from pipeloom.simulator.costs.link_fit import LinkSample


@pytest.fixture
def server():
    with closing(Server(LOOPBACK)) as server:
        server.start()
        yield server


def _connect(server, rank=3, **changes):
    registration = Registration(rank, 0, ProcessId.current())
    with ThreadPoolExecutor(1) as thread:
        client = thread.submit(Client, server.address._replace(**changes), registration, 10)
        server.poll_sockets(10)
        return client.result()


def test_a_local_run_listens_on_loopback_only(server):
    ports = server.address.port, server.address.store_port
    listening = [c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"]
    assert [own.ip for own in listening if own.port in ports] == [LOOPBACK] * 2


def test_only_a_caller_with_the_key_is_registered(server):
    with socket.create_connection(server.address[:2]) as stranger:
        stranger.sendall(b"GET / HTTP/1.1\r\n\r\n")
        server.poll_sockets(10)
    with pytest.raises(ConnectionError):
        _connect(server, rank=2, key="another run's")
    _connect(server).socket.close()
    server.poll_sockets(10)
    assert list(server.registrations) == server.disconnected == [3]


def test_messages_arrive_whole_and_in_order_past_the_stores_size_limit(server):
    client, received = _connect(server), []
    sent = [Done(result_json=b"7" * (9 << 20)), Heartbeat(status=RankStatus(waits_for=(1, 2)))]
    for message in sent:
        client.send(message)
    while len(received) < 2:
        server.poll_sockets(3600)  # Each message ends this wait.
        received += server.receive()
    assert received == [(3, message) for message in sent]
    client.socket.close()


@pytest.mark.parametrize("error", [RunError("a\nb"), InputError("×", "pp"), DiskFullError("full")])
def test_an_error_keeps_its_class_its_key_and_its_notes(server, error):
    client = _connect(server)
    error.add_note("in /data/\udcff")
    server.send(3)
    server.send(3, Shutdown(error=error, prints_error=True))
    while not (messages := client.receive()):
        pass
    [shutdown] = messages
    client.socket.close()
    assert type(shutdown.error) is type(error) and shutdown.error.args == error.args
    assert vars(shutdown.error) == vars(error) | {"__notes__": [r"in /data/\udcff"]}


def test_results_and_events_come_back_from_json_as_they_were():
    timeline = simulate(Scenario(model="tiny", pp=2, dp=2, schedule="ZBV")).timeline
    row = {"step": 1, "loss": 0.1 + 0.2, "lr": 1.0, "grad_norm": None}
    outcome = Outcome("gloo", [row], {4: [timeline]}, Verification(math.inf, "weight", 1e-4))
    link = LinkSample("message", ranks=2, size_bytes=8, us=1.5)
    for annotation, value in [
        (Outcome, outcome),
        (Started | Metrics, row),
        (Started | Metrics, Started("gloo", "why")),
        (Remaining | Check, Remaining("gloo", ["links"])),
        (Remaining | Check, failed("links", "Slow.", "Look.")),
        (Measurements, Measurements({(0, "F"): 1.5}, {(1, "a,b"): 2.5}, 0.5, 3.0, [link])),
    ]:
        assert repr(from_json(annotation, to_json(annotation, value))) == repr(value)
    assert timeline.step_ms > 0  # A cached property is no field.
    [back] = from_json(Outcome, to_json(Outcome, outcome)).timelines[4]
    assert back.step_ms == timeline.step_ms and repr(back.transfers) == repr([*timeline.transfers])
    assert repr(back.jobs) == repr([[*spans] for spans in timeline.jobs])
