"""Attention over a sequence that is split between context-parallel peers.

The sequence is cut into 2 × cp pieces. Peer i holds the i-th from the start and the i-th from the
end, so that under a causal mask all peers have the same work.
"""

from pipeloom.simulator.costs.op import Exchange, Op
from pipeloom.simulator.costs.transformer.attention_core import (
    Core,
    flash_attention,
    local_attention,
    unmasked_scores,
)
from pipeloom.simulator.costs.transformer.node import Node
from pipeloom.simulator.costs.workload import Workload


def core_nodes(core: Core, work: Workload, window: int) -> list[Node]:
    if work.cp == 1:
        return local_attention(core, window, work.flash_attention)
    if work.cp_exchange == "all_to_all":
        return _with_heads_exchanged(core, work, window)
    return _ring(core, work.cp, window)


def ring_transfers(share: int, cp: int, window: int) -> int:
    """Count the steps in which a peer with `share` tokens takes in as many keys and values.

    A window reaches back only so many pieces, and each step brings one for both of a peer's own.
    """
    return min(cp - 1, -(-2 * (window - 1) // share))


def busiest_peer_scores(share: int, cp: int, window: int) -> int:
    """Under a window the first pieces have less work, so the two middle ones have the most."""
    start = share * (cp - 1) // 2
    return unmasked_scores(start + share, window) - unmasked_scores(start, window)


def _ring(core: Core, cp: int, window: int) -> list[Node]:
    """In each step, a peer attends to the keys at hand while the next ones arrive."""
    transfers = ring_transfers(core.seq_len, cp, window)
    steps, key_values = transfers + 1, core.key_value_bytes
    scores = busiest_peer_scores(core.seq_len, cp, window)
    step = flash_attention(core, scores // steps)

    def run(name: str, count: int, forward_sends: int, backward_sends: int) -> Node:
        """Return `count` equal steps as one node. Each sends so many times the keys and values."""

        def repeated(op: Op | None, suffix: str, sends: int) -> Op | None:
            exchanges = (Exchange("send_recv", "cp", sends * key_values),) * count if sends else ()
            return op and op._replace(
                name=name + suffix,
                shape=(*op.shape, count),
                flops=count * op.flops,
                bytes=count * op.bytes,
                saved_bytes=0,
                inner=exchanges,
                kernels=count,
            )

        forward = repeated(step.forward, "", forward_sends)
        return Node(forward, repeated(step.grad, "_grad", backward_sends))

    # Gradients follow their keys and values round the ring one step behind, so the backward's
    # first and last steps send one of the two, and those between send both.
    nodes = [run("ring_own_attention", 1, min(transfers, 1), min(transfers, 1))]
    if transfers > 1:
        nodes.append(run("ring_attention", transfers - 1, 1, 2))
    if transfers:
        nodes.append(run("ring_attention", 1, 0, 1))
    # Each step's output, or its gradients, are added to the sum so far: two reads and a write.
    merge = Node(
        Op("ring_merge", core.shape, 0, 3 * steps * core.output_bytes, core.input_bytes),
        Op("ring_merge_grad", core.shape, 0, 3 * steps * core.input_bytes),
        # Received keys and values stay until the pass ends. The backward has two buffers for
        # them, and two for their gradients.
        output_bytes=max(steps, 4) * key_values + 2 * core.output_bytes,
        checkpoint_bytes=core.input_bytes,
    )
    return [*nodes, merge]


def _with_heads_exchanged(core: Core, work: Workload, window: int) -> list[Node]:
    """Peers trade their tokens of all heads for all tokens of their own heads, and back."""
    cp = work.cp
    whole = core._replace(
        seq_len=core.seq_len * cp, heads=core.heads // cp, kv_heads=core.kv_heads // cp
    )
    attention = local_attention(whole, window, work.flash_attention)
    # Flash attention's output is saved as it made it, beside the next matmul's input.
    output = core.output_bytes if work.flash_attention else 0
    return [
        *_all_to_all(core, cp, core.input_bytes, saved=0),
        *attention,
        *_all_to_all(core, cp, core.output_bytes, saved=output),
    ]


def _all_to_all(core: Core, cp: int, size: int, saved: int) -> list[Node]:
    """One copy sorts a tensor by peer, and another puts what arrives in order."""
    shape = (cp, core.batch, core.seq_len, size // core.tensor_bytes(1, 1))
    exchange = Op("all_to_all", shape, bytes=size, collective=Exchange("all_to_all", "cp", size))
    copies = Node(
        Op("heads_reorder", shape, bytes=4 * size, saved_bytes=saved),
        Op("heads_reorder_grad", shape, bytes=4 * size),
        output_bytes=2 * size,
    )
    return [copies, Node(exchange, exchange)]
