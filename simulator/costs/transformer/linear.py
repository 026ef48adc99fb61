"""Linear layers, and the tensor-parallel collectives around them."""

from pipeloom.simulator.costs.op import Exchange, Op
from pipeloom.simulator.costs.transformer.node import Node
from pipeloom.simulator.costs.workload import Workload
from pipeloom.simulator.spec.mesh import CollectiveKind

FP8_BYTES = 1


def linear(
    work: Workload, name: str, inputs: int, outputs: int, gather: Exchange | None = None
) -> Node:
    """With `gather`, the input is saved as a shard and gathered again for the weight gradient."""
    tokens, size, operand = work.tokens, work.value_bytes, _operand_bytes(work)
    shape = (work.batch, work.seq_len, inputs, outputs)
    weights, before, after = inputs * outputs, tokens * inputs, tokens * outputs
    own_inputs = before // (work.tp if gather else 1)

    def matmul(suffix: str, moved: int, results: int, cast: int) -> Op:
        """`cast` counts the 16-bit values that are scaled and cast to FP8 for it."""
        op = Op(name + suffix, shape, 2 * tokens * weights, moved, outputs=results)
        if not work.fp8:
            return op
        side_bytes = round(cast * work.framework.fp8_cast_bytes)
        return op._replace(fp8=True, side_bytes=side_bytes, kernels=2 if cast else 1)

    recast = 0 if work.framework.fp8_keeps_weights else weights
    forward = matmul("", (before + weights) * operand + after * size, after, own_inputs + recast)
    accumulated = 2 * weights * work.grad_bytes  # Read and written.
    weight_grad = matmul("_weight_grad", (before + after) * operand + accumulated, weights, 0)
    return Node(
        forward._replace(saved_bytes=own_inputs * operand),
        matmul("_grad", (after + weights) * operand + before * size, before, after + recast),
        weight_grad._replace(inner=(gather,) if gather else ()),
        kept_bytes=(own_inputs + after) * operand,
        output_bytes=after * size,
    )


def column_parallel(
    work: Workload, name: str, outputs: int, inputs: int | None = None
) -> list[Node]:
    """`inputs` is the hidden size by default."""
    inputs = inputs or work.model.hidden
    if work.sequence_parallel:
        gather = _collective(work, "all_gather", inputs)
        entry = Node(gather, _collective(work, "reduce_scatter", inputs))
        return [entry, linear(work, name, inputs, outputs, gather.collective)]
    matmul = linear(work, name, inputs, outputs)
    if work.tp == 1:
        return [matmul]
    return [Node(None, _collective(work, "all_reduce", inputs)), matmul]


def row_parallel(work: Workload, name: str, inputs: int) -> list[Node]:
    return [linear(work, name, inputs, work.model.hidden), *sum_partials(work)]


def sum_partials(work: Workload) -> list[Node]:
    """Sum the peers' partial results."""
    hidden = work.model.hidden
    if work.sequence_parallel:
        scatter = _collective(work, "reduce_scatter", hidden)
        return [Node(scatter, _collective(work, "all_gather", hidden))]
    return [Node(_collective(work, "all_reduce", hidden), None)] if work.tp > 1 else []


def _operand_bytes(work: Workload) -> int:
    return FP8_BYTES if work.fp8 else work.value_bytes


def _collective(work: Workload, kind: CollectiveKind, width: int) -> Op:
    """What is gathered is a matmul's operand, and is cast first. Sums keep their precision."""
    each = _operand_bytes(work) if kind == "all_gather" else work.value_bytes
    size, shape = work.tokens * width * each, (work.tp, work.batch, work.seq_len, width)
    exchange = Exchange(kind, "tp", size)
    return Op(kind, shape, bytes=size, collective=exchange, fp8=each == FP8_BYTES)
