"""The ops of a mixture of experts: route, dispatch, grouped matmuls, combine.

The order is that of Megatron's all-to-all dispatcher. Every size after the dispatch is the busiest
GPU's, since the combine makes the others wait for it.
"""

from math import ceil
from typing import NamedTuple

from pipeloom.simulator.costs.op import Exchange, Op, Routing
from pipeloom.simulator.costs.transformer.activation import activation
from pipeloom.simulator.costs.transformer.linear import linear
from pipeloom.simulator.costs.transformer.node import Node, elementwise
from pipeloom.simulator.costs.workload import FP32_BYTES, Workload
from pipeloom.simulator.spec.mesh import Axis, CollectiveKind
from pipeloom.simulator.spec.models.experts import ExpertMlp


class ExpertLoad(NamedTuple):
    """One micro-batch on one GPU. A row is a token's copy for one of its experts."""

    tokens: int  # That it routes.
    sent_rows: int
    received_rows: int
    rows: int  # In its matmuls: those that all its `expert_tp` peers received.
    experts: int  # Those of its own that get a row.


def expert_load(spec: ExpertMlp, work: Workload) -> ExpertLoad:
    routers, peers = (1, 1) if _is_replicated(work) else (work.tp, work.expert_tp)
    tokens = work.tokens / routers  # A fraction when a few new tokens are decoded.
    sent = tokens * spec.experts_per_token
    received = sent * work.expert_imbalance
    unchosen = (1 - spec.experts_per_token / spec.experts) ** (tokens * work.ep * peers)
    chosen = max(1, round(spec.experts // work.ep * (1 - unchosen)))
    return ExpertLoad(ceil(tokens), ceil(sent), ceil(received), ceil(received * peers), chosen)


def _is_replicated(work: Workload) -> bool:
    """Say whether tensor-parallel peers hold the same tokens and experts, and so exchange none."""
    return work.ep == 1 and work.expert_tp == work.tp and not work.sequence_parallel


def routed_nodes(spec: ExpertMlp, work: Workload) -> list[Node]:
    load, hidden = expert_load(spec, work), work.model.hidden
    dispatch, combine = _dispatch_and_combine(spec, work, load)
    enter, leave = tensor_parallel_ends(work)
    width = spec.ffn_hidden // work.expert_tp
    sections = len(spec.expert.up_sections)
    return [
        *enter,
        *_routing(spec, work, load),
        *dispatch,
        _grouped(work, load, "expert_up_proj", hidden, sections * width),
        activation(spec.expert, work, "expert_activation", (load.rows, width)),
        _grouped(work, load, "expert_down_proj", width, hidden),
        *combine,
        *leave,
    ]


def _routing(spec: ExpertMlp, work: Workload, load: ExpertLoad) -> list[Node]:
    hidden = work.model.hidden
    own = work._replace(batch=1, seq_len=load.tokens, fp8=False)
    router = linear(own, "router", hidden, spec.experts)
    router = router._replace(checkpoint_bytes=load.tokens * hidden * work.value_bytes)
    # The softmax, the top-k choice and the balancing loss each pass over fp32 scores.
    moved = 3 * 2 * FP32_BYTES
    route = elementwise("route", (load.tokens, spec.experts), moved, moved, 2 * FP32_BYTES)
    # The whole layer's bookkeeping on the host is counted here, half in each pass.
    forward, grad = (
        op and op._replace(host_us=work.framework.expert_host_us / 2)
        for op in (route.forward, route.grad)
    )
    return [router, Node(forward, grad)]


def _dispatch_and_combine(
    spec: ExpertMlp, work: Workload, load: ExpertLoad
) -> tuple[list[Node], list[Node]]:
    """Each step of the combine undoes one of the dispatch, and is that step's gradient too."""
    row_bytes = work.model.hidden * work.value_bytes
    steps = [_permutation(work, load)]
    if work.ep > 1:
        per_node = work.framework.dispatch == "per_node"
        routing = Routing(spec.experts, spec.experts_per_token) if per_node else None
        all_to_all = _collective(work, "all_to_all", "ep", load.received_rows, routing)
        buffers = (load.sent_rows + load.received_rows) * row_bytes
        steps.append([Node(all_to_all, all_to_all, output_bytes=buffers)] * 2)
    if work.expert_tp > 1 and not _is_replicated(work):
        gather = _collective(work, "all_gather", "expert_tp", load.rows)
        scatter = _collective(work, "reduce_scatter", "expert_tp", load.rows)
        steps.append([Node(gather, scatter), Node(scatter, gather)])
    if len(steps) > 1 and load.experts > 1:  # Rows arrive by sender, and are needed by expert.
        names = ("expert_sort", "expert_unsort")
        steps.append([_copy(work, name, load.rows, load.rows, 2 * load.rows) for name in names])
    return [there for there, _ in steps], [back for _, back in reversed(steps)]


def _permutation(work: Workload, load: ExpertLoad) -> list[Node]:
    """Make a row for each token and chosen expert, and at the end sum each token's rows."""
    tokens, rows = load.tokens, load.sent_rows
    if work.fuses("permute"):
        moved = tokens + rows
        return [
            _copy(work, "permute", tokens, rows, moved),
            _copy(work, "unpermute", rows, tokens, moved),
        ]
    # A gather reads a token for each row. The rows are then weighted by a kernel that saves them,
    # and each is added to its token.
    return [
        _copy(work, "permute", tokens, rows, 2 * rows),
        _copy(work, "unpermute", rows, tokens, 5 * rows, saved=rows),
    ]


def _copy(work: Workload, name: str, inputs: int, outputs: int, moved: int, saved: int = 0) -> Node:
    """The sizes are in rows."""
    hidden = work.model.hidden
    shape, row_bytes = (inputs, outputs, hidden), hidden * work.value_bytes
    return Node(
        Op(name, shape, bytes=moved * row_bytes, saved_bytes=saved * row_bytes),
        Op(f"{name}_grad", shape, bytes=moved * row_bytes),
        output_bytes=outputs * row_bytes,
    )


def tensor_parallel_ends(work: Workload) -> tuple[list[Node], list[Node]]:
    """Without sequence parallelism, every peer needs the whole output and input gradient."""
    if work.tp == 1 or work.sequence_parallel:
        return [], []
    kind: CollectiveKind = "all_reduce" if _is_replicated(work) else "all_gather"
    whole = _collective(work, kind, "tp", work.tokens)
    return [Node(None, whole)], [Node(whole, None)]


def _collective(
    work: Workload, kind: CollectiveKind, axis: Axis, rows: int, routing: Routing | None = None
) -> Op:
    hidden = work.model.hidden
    size = rows * hidden * work.value_bytes
    shape = (getattr(work, axis), 1, rows, hidden)
    return Op(kind, shape, bytes=size, collective=Exchange(kind, axis, size, routing))


def _grouped(work: Workload, load: ExpertLoad, name: str, inputs: int, outputs: int) -> Node:
    """One matmul for each expert. Each reads its own weights, and fills the cores by itself."""
    count = load.experts
    rows = ceil(load.rows / count)
    one = linear(work._replace(batch=1, seq_len=rows), name, inputs, outputs)

    def repeated(op: Op | None) -> Op | None:
        return op and op._replace(
            shape=(count, rows, inputs, outputs),
            flops=op.flops * load.rows // rows,
            bytes=op.bytes * count,
            side_bytes=op.side_bytes * count,
            saved_bytes=op.saved_bytes * load.rows // rows,
        )

    return one._replace(
        forward=repeated(one.forward),
        grad=repeated(one.grad),
        weight_grad=repeated(one.weight_grad),
        kept_bytes=one.kept_bytes * load.rows // rows,
        output_bytes=one.output_bytes * load.rows // rows,
    )
