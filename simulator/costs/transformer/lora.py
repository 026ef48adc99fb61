"""Under LoRA, no weight of the model has a gradient op, and adapters run beside its matmuls."""

from collections.abc import Iterator, Sequence

from pipeloom.simulator.costs.op import Op
from pipeloom.simulator.costs.transformer.node import MASK_BYTES, Node
from pipeloom.simulator.costs.workload import Workload
from pipeloom.simulator.spec.lora import Adapter, Lora, layer_adapters
from pipeloom.simulator.spec.models.layers import LayerSpec
from pipeloom.simulator.spec.models.parameters import BlockSpec


def with_lora(work: Workload, lora: Lora, block: BlockSpec, nodes: list[Node]) -> Iterator[Node]:
    adapters = layer_adapters(work.model, block, lora) if isinstance(block, LayerSpec) else {}
    for node in nodes:
        if node.forward is None or node.weight_grad is None:
            yield node
            continue
        # Only the weight's gradient would read the saved input.
        forward = node.forward._replace(saved_bytes=0)
        yield node._replace(forward=forward, weight_grad=None, kept_bytes=0)
        if own := adapters.get(forward.name):
            yield _adapters(work, lora, own)._replace(part=node.part)


def _adapters(work: Workload, lora: Lora, adapters: Sequence[Adapter]) -> Node:
    """They read one input. Their matmuls are so narrow that the bytes decide the time."""
    tokens, size, count = work.tokens, work.value_bytes, len(adapters)
    inputs, outputs = adapters[0].inputs, sum(each.outputs for each in adapters)
    shape = (work.batch, work.seq_len, inputs, count * lora.rank, outputs)
    weights = lora.rank * (count * inputs + outputs)
    before, after = count * tokens * inputs * size, tokens * outputs * size
    narrow = count * tokens * lora.rank * size
    # Dropout gives each adapter a copy of the input, and a mask.
    masks = count * tokens * inputs * MASK_BYTES * lora.drops
    read = before if lora.drops else before // count
    dropout = (2 * before + masks) * lora.drops

    def op(suffix: str, moved: int, results: int, kernels: int) -> Op:
        flops = 2 * tokens * weights
        return Op(f"lora{suffix}", shape, flops, moved, outputs=results, kernels=count * kernels)

    # A, B, the scale and the add; and in the backward the scale, B, A and the add.
    forward = op("", before + 6 * after + dropout, tokens * outputs, 4 + lora.drops)
    return Node(
        forward._replace(saved_bytes=read + masks + narrow),
        op("_grad", 3 * after + 4 * before + dropout, tokens * inputs, 4 + lora.drops),
        op("_weight_grad", before + after + 2 * weights * work.grad_bytes, tokens * outputs, 2),
        kept_bytes=read + after + 2 * narrow,
        output_bytes=after,
    )
