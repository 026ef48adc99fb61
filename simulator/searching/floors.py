"""The least that a block costs, as a sum of parts that many layouts share.

Attention does not depend on how the experts are laid out, and the routed experts see only a GPU's
tokens. So a few thousand parts, priced by the cost model's own ops, bound millions of layouts.
"""

from bisect import bisect_right
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeloom.simulator.base.limits import GIB
from pipeloom.simulator.costs.op import Op
from pipeloom.simulator.costs.op_times import (
    Hardware,
    TimedOp,
    hardware_of,
    host_us,
    overlapped_us,
    time_op,
)
from pipeloom.simulator.costs.ops import traffic_of
from pipeloom.simulator.costs.recompute import Region, kept, layer_regions
from pipeloom.simulator.costs.transformer.embedding import embedding_nodes, head_nodes
from pipeloom.simulator.costs.transformer.experts import routed_nodes, tensor_parallel_ends
from pipeloom.simulator.costs.transformer.kernels import as_run
from pipeloom.simulator.costs.transformer.layer import attention_half, half
from pipeloom.simulator.costs.transformer.lora import with_lora
from pipeloom.simulator.costs.transformer.mlp import mlp_nodes
from pipeloom.simulator.costs.transformer.node import Node, in_part
from pipeloom.simulator.costs.workload import Workload
from pipeloom.simulator.spec.models.experts import ExpertMlp
from pipeloom.simulator.spec.models.layers import GroupedQueryAttention, LayerSpec
from pipeloom.simulator.spec.setup import Setup

Array = NDArray[np.float64]
Regrouping = tuple[int, int]  # `ep` and `expert_tp`.

_ANCHOR_BATCHES = (1, *(4 * 8**power for power in range(9)))  # The last is above any batch.


class Floor(NamedTuple):
    """For one micro-batch on one GPU. Each is an array over layouts; times are in ms."""

    forward: Array
    backward: Array  # Every collective waited for, and with what is recomputed.
    weight_grad: Array  # A part of `backward`.
    forward_host: Array
    backward_host: Array
    other: Array  # In tensor- and context-parallel collectives, in both passes.
    expert: Array  # In the experts' collectives.
    tensor: Array  # The part of `other` that is tensor-parallel.
    covered: Array  # The collectives that follow a weight gradient, and may run under it.
    hidden: Array  # What that saves.
    saved_gib: Array
    remade_gib: Array  # Held while the backward is in a recomputed layer.
    kept_gib: Array  # For a weight gradient that is put off.


_UNITS = np.array([GIB if name.endswith("_gib") else 1e3 for name in Floor._fields])


class Blocks(NamedTuple):
    """Tables by micro-batch shape, regrouping, `recompute` and field. An axis may have length 1."""

    embedding: Array
    layers: list[Array]  # The distinct ones.
    head: Array


class Floors:
    """Keeps the parts of one search, in which equal degrees always cross the same links."""

    def __init__(self, recomputes: Sequence[Any], interpolates: bool = False) -> None:
        self._recomputes, self._interpolates = recomputes, interpolates
        self._known: dict[Hashable, Array] = {}
        self._numbers: dict[Hashable, int] = {}
        self._hardware: dict[Regrouping, Hardware] = {}

    def blocks(
        self, setup: Setup, works: Sequence[Workload], regroupings: tuple[Regrouping, ...]
    ) -> Blocks:
        """`works` differ from the setup's in the batch, the exchange and sequence parallelism."""
        if not self._interpolates:
            return self._blocks(setup, works, regroupings)
        anchors, weights = _between_anchors(works)
        embedding, layers, head = self._blocks(setup, anchors, regroupings)

        def mixed(table: Array) -> Array:
            # Not a matmul, which would set BLAS's threads spinning on every core.
            interpolated: Array = np.einsum("ij,j...->i...", weights, table)
            return interpolated

        return Blocks(mixed(embedding), [*map(mixed, layers)], mixed(head))

    def _blocks(
        self, setup: Setup, works: Sequence[Workload], regroupings: tuple[Regrouping, ...]
    ) -> Blocks:
        model, hardware = works[0].model, hardware_of(setup)
        # Without a table of measured shapes, only attention can tell sequences from tokens.
        flat = works if setup.device.ops else [*map(_as_tokens, works)]

        def table(part: Callable[..., Array], works: Sequence[Workload], *args: Any) -> Array:
            shared = self._number(part, *args)
            rows = [self._once((shared, *_key(w)), part, w, hardware, *args) for w in works]
            return np.array(rows)[:, None]

        layers = []
        for layer in model.layer_specs.distinct:
            alike = replace(layer, mlp=model.layer_specs[0].mlp)
            own = table(self._attention, works, alike) + table(self._mlp, flat, layer)
            if isinstance(layer.mlp, ExpertMlp):
                own = own + np.array(
                    [self._regrouped(setup, hardware, w, layer, regroupings) for w in works]
                )
            layers.append(own)
        head = table(self._end, flat, head_nodes)
        if model.mtp_layers:
            head = head + model.mtp_layers * (head + layers[model.layer_specs.order[-1]])
        return Blocks(table(self._end, flat, embedding_nodes), layers, head)

    def _number(self, *key: Hashable) -> int:
        """Stands for the key in others, since a layer's spec is slow to hash."""
        return self._numbers.setdefault(key, len(self._numbers))

    def _once(self, key: Hashable, make: Callable[..., Array], *args: Any) -> Array:
        if (known := self._known.get(key)) is None:
            known = self._known[key] = make(*args)
        return known

    def _end(
        self, work: Workload, hardware: Hardware, nodes_of: Callable[[Workload], list[Node]]
    ) -> Array:
        nodes = nodes_of(work)
        return _priced(work, hardware, nodes, lambda run: [[kept(run)]] * len(self._recomputes))

    def _attention(self, work: Workload, hardware: Hardware, layer: LayerSpec) -> Array:
        return self._in_layer(work, hardware, layer, attention_half(work, layer), is_first=True)

    def _mlp(self, work: Workload, hardware: Hardware, layer: LayerSpec) -> Array:
        """The second half of the layer, without the routed experts."""
        if isinstance(layer.mlp, ExpertMlp):
            shared = in_part(
                "experts", mlp_nodes(layer.mlp.shared, work) if layer.mlp.shared else []
            )
            nodes = half(work, layer, "mlp", shared)
            return self._in_layer(work, hardware, layer, nodes, knows_turn=False)
        return self._in_layer(
            work, hardware, layer, half(work, layer, "mlp", mlp_nodes(layer.mlp, work))
        )

    def _regrouped(
        self,
        setup: Setup,
        hardware: Hardware,
        work: Workload,
        layer: LayerSpec,
        regroupings: tuple[Regrouping, ...],
    ) -> Array:
        """Return the routed experts under each regrouping."""
        tokens, whole = -(-work.tokens // work.tp), work.tp > 1 and not work.sequence_parallel
        own = work._replace(tp=1, cp=1, batch=1, seq_len=tokens, sequence_parallel=False)
        if work.tokens % work.tp:
            own = _as_tokens(work)
        spec = self._number(layer.mlp, type(layer.attention))

        def routed(work: Workload, regrouping: Regrouping) -> Array:
            ep, expert_tp = regrouping
            if regrouping not in self._hardware:
                self._hardware[regrouping] = hardware_of(setup.replace(ep=ep, expert_tp=expert_tp))
            assert isinstance(layer.mlp, ExpertMlp)
            work = work._replace(ep=ep, expert_tp=expert_tp)
            nodes = in_part("experts", routed_nodes(layer.mlp, work))
            links = self._hardware[regrouping]
            if work.tp > 1:
                links = hardware_of(setup.replace(ep=ep, expert_tp=expert_tp))
            return self._in_layer(work, links, layer, nodes)

        def each(work: Workload, regrouping: Regrouping) -> Array:
            return self._once((spec, regrouping, *_key(work)), routed, work, regrouping)

        def ends() -> Array:
            enter, leave = tensor_parallel_ends(work._replace(ep=1, expert_tp=1))
            return _priced(work, hardware, enter + leave, lambda _: [[]] * len(self._recomputes))

        table = self._once(
            (spec, regroupings, *_key(own)), lambda: np.array([each(own, r) for r in regroupings])
        )
        if whole and own.tp == 1:
            table = table + self._once(("ends", work.tp, work.tokens), ends)
            if (replicated := (1, work.tp)) in regroupings:  # Its peers exchange no tokens.
                table[regroupings.index(replicated)] = each(_as_tokens(work), replicated)
        return table

    def _in_layer(
        self,
        work: Workload,
        hardware: Hardware,
        layer: LayerSpec,
        nodes: list[Node],
        is_first: bool = False,
        knows_turn: bool = True,
    ) -> Array:
        """A later part leaves the layer's input to the first to save."""
        framework, input_bytes = work.framework, prod(work.residual_shape) * work.residual_bytes
        # Which matmuls are the alternate ones is known only after an even number of them.
        knows_turn = is_first or (knows_turn and isinstance(layer.attention, GroupedQueryAttention))

        def regions(nodes: list[Node], recompute: Any) -> list[Region]:
            alternates = recompute == "selective" and framework.selective == "alternate_matmuls"
            forward = [node.forward for node in nodes if node.forward]
            # A checkpoint that stops early still gets past the attention.
            if recompute == "full" and (is_first or not framework.recompute_stops_early):
                return [Region(nodes, [input_bytes * is_first], forward)]
            if (alternates and not knows_turn) or not any(op.saved_bytes for op in forward):
                return []
            found = layer_regions(work._replace(recompute=recompute), layer, nodes)
            if is_first or (recompute in ("none", "selective") and not alternates):
                return found
            saved = max(0, sum(sum(region.saved) for region in found) - input_bytes)
            redone = [op for region in found for op in region.redone]
            return [Region(nodes if recompute == "full" else [], [saved], redone)]

        return _priced(
            work, hardware, nodes, lambda run: [regions(run, each) for each in self._recomputes]
        )


def _between_anchors(works: Sequence[Workload]) -> tuple[list[Workload], Array]:
    """Return a few workloads to price, and the weights by which they add up to each of `works`.

    A block's times and sizes are all but linear in the batch.
    """
    anchors: dict[Hashable, tuple[int, Workload]] = {}
    weights = np.zeros((len(works), 2 * len(works)))
    for row, work in zip(weights, works):
        index = bisect_right(_ANCHOR_BATCHES, work.batch)
        low, high = _ANCHOR_BATCHES[index - 1 : index + 1]
        share = (work.batch - low) / (high - low)
        for batch, weight in ((low, 1 - share), (high, share))[: 1 + bool(share)]:
            if (key := (work.cp_exchange, work.sequence_parallel, batch)) not in anchors:
                anchors[key] = len(anchors), work._replace(batch=batch)
            row[anchors[key][0]] = weight
    return [work for _, work in anchors.values()], weights[:, : len(anchors)]


def _as_tokens(work: Workload) -> Workload:
    return work._replace(cp=1, cp_exchange="ring", batch=1, seq_len=work.tokens)


def _key(work: Workload) -> tuple[Hashable, ...]:
    return work.tp, work.cp, work.cp_exchange, work.sequence_parallel, work.batch, work.seq_len


def _priced(
    work: Workload,
    hardware: Hardware,
    nodes: list[Node],
    regions_of: Callable[[list[Node]], list[list[Region]]],
) -> Array:
    """Return a row of `Floor`'s fields for each list of regions."""
    device = hardware.device
    if work.lora:  # A layer's adapters are left out, as the head has none.
        nodes = [*with_lora(work, work.lora, "head", nodes)]
    nodes = [as_run(work, node) for node in nodes]
    timed: dict[int, TimedOp] = {}

    def totals(ops: Sequence[Op]) -> tuple[float, float, float, float, float]:
        """Return the time, the host's, and that in other, expert and tensor collectives."""
        listed = []
        total_us = 0.0
        waiting_us = {"tensor": 0.0, "context": 0.0, "expert": 0.0}
        for op in ops:
            if (one := timed.get(id(op))) is None:
                one = timed[id(op)] = time_op(op, hardware)
            listed.append(one)
            total_us += one.us
            if op.collective:
                waiting_us[traffic_of(op.collective)] += one.us
        tensor_us, context_us, expert_us = waiting_us.values()
        issuing_us = 0.0 if device.ops else host_us(listed, device)
        return total_us, issuing_us, tensor_us + context_us, expert_us, tensor_us

    grads = [op for node in reversed(nodes) for op in (node.grad, node.weight_grad) if op]
    forward, backward = totals([node.forward for node in nodes if node.forward]), totals(grads)
    weight_us = covered_us = hidden_us = 0.0
    for op, after in zip(grads, [*grads[1:], None]):
        if op.name.endswith("_weight_grad"):
            weight_us += (own_us := timed[id(op)].us)
            if after and after.name in ("all_reduce", "reduce_scatter"):
                covered_us += (us := timed[id(after)].us)
                hidden_us += own_us + us - overlapped_us(own_us, us, device)
    kept_bytes = device.activation_factor * sum(node.kept_bytes for node in nodes)
    rows = []
    for regions in regions_of(nodes):
        redone = totals([op for region in regions for op in region.redone])
        again = [own + more for own, more in zip(backward, redone)]
        waiting_us = [own + more for own, more in zip(forward[2:], again[2:])]
        times_us = (forward[0], again[0], weight_us, forward[1], again[1], *waiting_us)
        saved = device.activation_factor * sum(sum(region.saved) for region in regions)
        remade = regions[0].recomputed_bytes if len(regions) == 1 else 0
        rows.append([*times_us, covered_us, hidden_us, saved, remade, kept_bytes])
    table: Array = np.array(rows) / _UNITS
    return table
