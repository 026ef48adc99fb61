from itertools import product
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from pipeloom.executor.base.trees import TensorSpec, layout_of
from pipeloom.executor.comm.groups import Groups
from pipeloom.executor.comm.transport import Incoming, Outgoing, Transport, Wire, transfers
from pipeloom.executor.comm.transport.links import Link, separate_links
from pipeloom.simulator import RunError
from pipeloom.simulator.spec.mesh import Mesh
from tests.executor.comm.every_type import assert_same_values, tensors_of_every_type
from tests.ranks import run_on_ranks

CHAIN = [(0, 1), (1, 0), (1, 2), (2, 1)]


def _groups(tp=1):
    return Groups(Mesh.of({"pp": dist.get_world_size() // tp, "tp": tp}), torch.device("cpu"), 60)


# As torch's `getNcclDataType` has them, without the 8-bit floats, which depend on the GPU.
NCCL_TYPES = (
    "bool",
    "uint8",
    "int8",
    "int32",
    "int64",
    "float16",
    "bfloat16",
    "float32",
    "float64",
)


def _blocking(post):
    def launch(tensors, peer, tag):
        assert str(tensors[0].dtype).removeprefix("torch.") in NCCL_TYPES
        post(tensors, peer, tag).wait()
        return SimpleNamespace(wait=lambda: None)

    return launch


def _transport(links, kind):
    """`separate` links have a group each, as on NCCL. A `blocking` launch waits for its match."""
    groups = _groups()
    transport = Transport(groups, links)
    if kind != "shared":
        transport._links = separate_links(groups, links)
        transport._order_wait_s = transfers._ORDER_WAIT_S
    if kind == "blocking":
        transport._links = {
            ends: Link(
                SimpleNamespace(send=_blocking(group.send), recv=_blocking(group.recv)), peer
            )
            for ends, (group, peer) in transport._links.items()
        }
    return transport


def _every_pairing(strict, kind):
    """Rank 1 fuses every subset of its four transfers, and its neighbours do the other ends."""
    transport = _transport(CHAIN, kind)
    rank, peers = transport.rank, (transport.previous, transport.next)
    for number, chosen in enumerate(product([False, True], repeat=4)):
        used = {ends for ends, is_used in zip(CHAIN, chosen) if is_used}
        parts, expected = [], []
        for peer in peers:
            if peer is None or (rank, peer) in used:
                parts.append(Outgoing(peer, torch.tensor([number, rank, peer or 0]), number))
                expected.append(None)
            if peer is None or (peer, rank) in used:
                parts.append(Incoming(peer, TensorSpec((3,), torch.int64), number))
                expected.append(None if peer is None else [number, peer, rank])
        if strict:
            received = transport.exchange(*parts)
        else:
            received = [future.wait() for future in transport.post(*parts)]
        assert [None if tensor is None else tensor.tolist() for tensor in received] == expected
    return peers


@pytest.mark.parametrize("kind", ["shared", "separate", "blocking"])
@pytest.mark.parametrize("strict", [False, True])
def test_every_pairing_of_sends_and_receives_and_nothing_at_the_ends(strict, kind):
    peers = run_on_ranks(3, _every_pairing, strict, kind, timeout_s=60)
    assert peers == [(None, 1), (0, 2), (1, None)]


def _second_sender_goes_first(kind):
    """Rank 0 sends only once rank 2's blocking send to rank 1 is through."""
    transport, one = _transport([(0, 1), (2, 1), (2, 0)], kind), torch.ones(1)
    if transport.rank == 1:
        return transport.exchange(Incoming(0), Incoming(2))
    if transport.rank == 2:
        return transport.exchange(Outgoing(1, 2 * one)) + transport.exchange(Outgoing(0, one))
    return transport.exchange(Outgoing(1, *transport.exchange(Incoming(2))))


@pytest.mark.parametrize("kind", ["shared", "blocking"])
def test_no_fused_receive_waits_behind_another_in_strict_mode(kind):
    assert run_on_ranks(3, _second_sender_goes_first, kind, timeout_s=60)[1] == [1, 2]


def _answer_follows_the_question(kind):
    """Rank 1 fuses its question with the answer, whose link comes first in the launch order."""
    transport = _transport([(0, 1), (1, 0)], kind)
    if transport.rank == 1:
        return transport.exchange(Outgoing(0, torch.tensor(20)), Incoming(0))
    (question,) = transport.exchange(Incoming(1))
    return transport.exchange(Outgoing(1, question + 1))


@pytest.mark.parametrize("kind", ["shared", "blocking"])
def test_no_fused_send_waits_behind_a_receive_in_strict_mode(kind):
    assert run_on_ranks(2, _answer_follows_the_question, kind, timeout_s=60)[1] == [None, 21]


def _two_messages_round_a_ring(kind):
    transport = _transport([(0, 1), (1, 2), (2, 0)], kind)
    rank = transport.rank
    sends = [Outgoing((rank + 1) % 3, torch.full((size,), rank), size) for size in (1, 2)]
    receives = [Incoming((rank - 1) % 3, identity=size) for size in (1, 2)]
    return [tensor.tolist() for tensor in transport.exchange(*sends, *receives)[2:]]


@pytest.mark.parametrize("kind", ["shared", "blocking"])
def test_a_strict_exchange_goes_round_a_ring(kind):
    received = run_on_ranks(3, _two_messages_round_a_ring, kind, timeout_s=60)
    assert received == [[[source], [source] * 2] for source in (2, 0, 1)]


def _every_type(kind):
    transport, tree = _transport([(0, 1)], kind), tensors_of_every_type()
    if transport.rank == 0:
        transport.exchange(Outgoing(1, tree))
        transport.post(Outgoing(1, tree))[0].wait()
        return
    assert_same_values(*transport.exchange(Incoming(0)), tree)
    assert_same_values(transport.post(Incoming(0, layout_of(tree)))[0].wait(), tree)


@pytest.mark.parametrize("kind", ["shared", "blocking"])
def test_types_that_nccl_lacks_cross_a_link(kind):
    run_on_ranks(2, _every_type, kind, timeout_s=60)


def _through_wire(tree, tp, **form):
    groups = _groups(tp)
    transport = Transport(groups, [(0, 1)], Wire(groups, **form))
    part = Outgoing(1, tree) if transport.rank == 0 else Incoming(0, layout_of(tree))
    (future,) = transport.post(part)
    on_wire = [(buffer.numel(), buffer.dtype) for buffer in future.buffers]
    received = future.wait()
    assert future.wait() is received  # A second wait must not reach gloo.
    if transport.rank == 1:
        torch.testing.assert_close(received, tree, rtol=0, atol=0)
        assert layout_of(received) == layout_of(tree)
    return on_wire


def test_16_bit_tensors_travel_as_fp32_when_asked():
    tree = torch.randn(2, 3).bfloat16().t(), torch.tensor([True, False])
    on_wire = [(6, torch.float32), (2, torch.bool)]
    assert run_on_ranks(2, _through_wire, tree, 1, fp32=True) == [on_wire] * 2


def test_scatter_gather_sends_a_share_or_else_the_whole():
    tree = torch.randn(2, 3, 4, requires_grad=True), torch.randn(3, 3)
    on_wire = [(12, torch.float32), (9, torch.float32)]
    assert run_on_ranks(4, _through_wire, tree, 2, scatter_gather=True) == [on_wire] * 4


def _out_of_order():
    transport = Transport(_groups(), [(0, 1)])
    if transport.rank == 0:
        transport.exchange(Outgoing(1, None, "the second"))
        return
    with pytest.raises(RunError, match="rank 0 sent the second in place of the first"):
        transport.exchange(Incoming(0, identity="the first"))


def test_strict_mode_verifies_each_messages_identity():
    run_on_ranks(2, _out_of_order)
