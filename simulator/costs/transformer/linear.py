"""Linear layers, and the tensor-parallel collectives around them."""

from pipeloom.simulator.costs.op import Exchange, Op
from pipeloom.simulator.costs.transformer.node import Node
from pipeloom.simulator.costs.workload import FP32_BYTES, Workload
from pipeloom.simulator.spec.mesh import CollectiveKind

ACCUMULATE_BYTES = 2 * FP32_BYTES  # A weight gradient is read and written in fp32.


def linear(
    work: Workload, name: str, inputs: int, outputs: int, gather: Exchange | None = None
) -> Node:
    """With `gather`, the input is saved as a shard and gathered again for the weight gradient."""
    tokens, size = work.tokens, work.value_bytes
    shape = (work.batch, work.seq_len, inputs, outputs)
    weights = inputs * outputs
    flops, activations = 2 * tokens * weights, tokens * (inputs + outputs) * size
    saved = tokens * inputs * size // (work.tp if gather else 1)
    return Node(
        Op(name, shape, flops, activations + weights * size, saved, tokens * outputs),
        Op(f"{name}_grad", shape, flops, activations + weights * size, outputs=tokens * inputs),
        Op(
            f"{name}_weight_grad",
            shape,
            flops,
            activations + weights * ACCUMULATE_BYTES,
            outputs=weights,
            inner=(gather,) if gather else (),
        ),
        kept_bytes=saved + tokens * outputs * size,
        output_bytes=tokens * outputs * size,
    )


def column_parallel(work: Workload, name: str, outputs: int) -> list[Node]:
    hidden = work.model.hidden
    if work.sequence_parallel:
        gather = _collective(work, "all_gather")
        entry = Node(gather, _collective(work, "reduce_scatter"))
        return [entry, linear(work, name, hidden, outputs, gather.collective)]
    matmul = linear(work, name, hidden, outputs)
    return [Node(None, _collective(work, "all_reduce")), matmul] if work.tp > 1 else [matmul]


def row_parallel(work: Workload, name: str, inputs: int) -> list[Node]:
    return [linear(work, name, inputs, work.model.hidden), *sum_partials(work)]


def sum_partials(work: Workload) -> list[Node]:
    """Sum the peers' partial results."""
    if work.sequence_parallel:
        return [Node(_collective(work, "reduce_scatter"), _collective(work, "all_gather"))]
    return [Node(_collective(work, "all_reduce"), None)] if work.tp > 1 else []


def _collective(work: Workload, kind: CollectiveKind) -> Op:
    size = work.tokens * work.model.hidden * work.value_bytes
    shape = (work.tp, work.batch, work.seq_len, work.model.hidden)
    return Op(kind, shape, bytes=size, collective=Exchange(kind, "tp", size))
