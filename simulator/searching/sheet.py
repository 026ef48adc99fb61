"""Bounds all layouts of one `tp`, `cp`, `pp` and `dp` at once, under any schedule and split.

Arrays have these axes, each of length 1 where it makes no difference: the pairing, `zero`,
`recompute`, the experts' regrouping, and the micro-batch's shape. That is the reverse of `Options`,
since NumPy is quickest with the longest axis last.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, reduce
from math import prod
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from pipeloom.simulator.base.limits import GIB
from pipeloom.simulator.costs.resident_memory import weight_bytes
from pipeloom.simulator.costs.workload import workload_of
from pipeloom.simulator.planning.overlap.lists import pairs_for_tp
from pipeloom.simulator.planning.overlap.pairs import may_pair
from pipeloom.simulator.searching.bounds import Bound
from pipeloom.simulator.searching.floors import Array, Floor, Floors
from pipeloom.simulator.searching.options import Options, along
from pipeloom.simulator.searching.pairs import expert_slowdown, share_saved
from pipeloom.simulator.searching.parameter_rates import Rates, held_parameters, parameter_rates
from pipeloom.simulator.searching.sketch import MeanRank
from pipeloom.simulator.spec.models.parameters import BlockSpec, shared_parameters
from pipeloom.simulator.spec.models.per_layer import PerLayer
from pipeloom.simulator.spec.setup import Setup
from pipeloom.simulator.spec.zero import zero_of

_ROUNDING = 1 - 1e-6  # The bounds are kept in 32 bits.


class Figures(NamedTuple):
    bound: Sequence[Array]  # `Bound`'s fields.
    mean_rank: Sequence[Array]  # `MeanRank`'s.
    held_gib: Array  # Whatever the micro-batch.


def layout_bound(setup: Setup) -> Bound:
    """Bound one layout, as a search bounds many."""
    options = Options.of(setup)
    bound = bound_layouts(setup, options, floors_for(setup, options.recomputes)).bound
    return Bound(*(float(np.min(figure)) for figure in bound))


def floors_for(setup: Setup, recomputes: Sequence[Any], estimates: bool = False) -> Floors:
    recomputes = recomputes if setup.recompute_layers is None else ["none", "full"]
    return Floors(recomputes, interpolates=estimates and not setup.device.ops)


def bound_layouts(
    setup: Setup, options: Options, floors: Floors, estimates: bool = False
) -> Figures:
    """At best, the ranks share everything evenly.

    With `estimates`, pairs hide what they usually do, and not all that they could.
    """
    if setup.model is None or setup.costs is not None:
        nothing = np.zeros((1,) * len(options))
        return Figures([nothing] * len(Bound._fields), [nothing] * len(MeanRank._fields), nothing)
    return _Sheet(setup, options, floors, estimates).bound()


class _Block(NamedTuple):
    copies: int
    floor: Floor
    rates: Rates  # Of all its parameters.
    forward_ms: Array  # Outside any pair.
    backward_ms: Array
    saving_ms: Array  # In a pair.
    splitting_ms: Array  # What a backward loses when it is split, outside any pair.
    trip_ms: Array  # A forward and an input gradient. No pair speeds up one micro-batch.

    @property
    def ms(self) -> Array:
        return self.forward_ms + self.backward_ms - self.saving_ms


class _Sheet:
    def __init__(self, setup: Setup, options: Options, floors: Floors, estimates: bool) -> None:
        assert setup.model is not None
        self._setup, self._model, self._options = setup, setup.model, options
        self._estimates = estimates
        self._stays = setup.device.overlap_slowdown / (1 + setup.device.overlap_slowdown)
        self._pairings = [setup.replace(**keys) for keys in options.pairings]
        self._zeros = [setup.replace(zero=zero) for zero in options.zeros]
        work = workload_of(setup)
        works = [
            work._replace(
                batch=shape.get("micro_batch_size", work.batch),
                cp_exchange=shape.get("cp_exchange", work.cp_exchange),
                sequence_parallel=shape.get("sequence_parallel", work.sequence_parallel)
                and setup.tp > 1,
            )
            for shape in options.shapes
        ]
        self._count = along(
            0, [s.get("micro_batches", setup.micro_batches) for s in options.shapes]
        )
        tables, specs = floors.blocks(setup, works, options.regroupings), self._model.layer_specs
        self._embedding = self._block("embedding", tables.embedding, 1)
        self._head = self._block("head", tables.head, 1)
        self._layers = [
            self._block(spec, table, count)
            for (spec, count), table in zip(specs.counts(), tables.layers)
        ]
        self._blocks = [self._embedding, *self._layers, self._head]
        # The head may use the embedding's weights.
        self._distinct = self._blocks[bool(shared_parameters(self._model)) :]
        self._sharded = self._where(lambda each: zero_of(each).gradients)
        self._gathered = self._where(lambda each: zero_of(each).weights)
        self._slowness = [*dict(setup.slow_ranks).values()]
        self._slowness += [1.0] * (setup.pp - len(self._slowness))

    def bound(self) -> Figures:
        pp, layers, head = self._setup.pp, self._layers, self._head
        # A layer's activations are held while their micro-batch goes through it and later layers.
        round_trip_ms = held_gib_ms = np.zeros(1)
        for layer, count in PerLayer(tuple(layers), ()).runs(self._model.layer_specs.order[::-1]):
            ms = layer.trip_ms * min(self._slowness)
            held_gib_ms = held_gib_ms + count * layer.floor.saved_gib * (
                round_trip_ms + ms * (count + 1) / 2
            )
            round_trip_ms = round_trip_ms + count * ms

        held_gib = _total(self._distinct, lambda block: block.rates.resident_gib) / pp
        # Only the first and the last rank may have no layer.
        busy_gib = reduce(np.minimum, (b.rates.in_flight_gib + b.floor.remade_gib for b in layers))
        resident_gib = held_gib + busy_gib * max(1, pp - 2) / pp
        saved_gib = _total(layers, lambda block: block.floor.saved_gib) / pp
        layer_gib = [(b.rates.resident_gib + b.floor.saved_gib, b.copies) for b in layers]
        gib = np.maximum(
            resident_gib + saved_gib, _fullest_rank(layer_gib, pp, head.rates.resident_gib)
        )
        forward_ms = _total(layers, lambda block: block.forward_ms) / pp
        mean_ms, busiest_ms, uneven_ms, stage_ms = self._steps_ms()
        least, is_even = min(self._slowness), not self._setup.slow_ranks
        bound = (np.maximum(np.maximum(mean_ms, busiest_ms), round_trip_ms), gib, resident_gib)
        rounded = [_ROUNDING * each for each in (*bound, self._count * held_gib_ms / pp)]
        extra_gib = self._usual_extra_gib()
        first_share, first_gib = self._first_rank()
        mean_rank = (
            mean_ms,
            is_even * uneven_ms,
            forward_ms * least,
            _total(layers, attrgetter("backward_ms")) / pp * least,
            self._count * stage_ms * least,
            self._count * _total(layers, attrgetter("splitting_ms")) / pp * least,
            # Slow ranks move the layers far from the mean.
            is_even * (held_gib + extra_gib),
            is_even * saved_gib,
            is_even * _total(layers, attrgetter("floor.kept_gib")) / pp,
            is_even * first_share,
            is_even * (first_gib + extra_gib),
        )
        return Figures([*rounded, self._count * forward_ms], mean_rank, _ROUNDING * held_gib)

    def _first_rank(self) -> tuple[Array, Array]:
        """Return its least layers, as a share of the mean, and its weights with the embedding's.

        Both are 0 where that is hard to tell.
        """
        pp, (layer, *others), embedding = self._setup.pp, self._layers, self._embedding
        is_known = np.logical_and(pp > 1 and not others, embedding.ms < layer.ms / 2).all(axis=0)
        count = np.expand_dims(is_known, 0) * (layer.copies // pp)
        gib = count * layer.rates.resident_gib + is_known * embedding.rates.resident_gib
        return count * pp / layer.copies, gib

    def _usual_extra_gib(self) -> Array:
        """Return what a rank with the most common layers holds beside its share and activations."""
        setup, layer = self._setup, max(self._layers, key=attrgetter("copies"))
        spec = self._model.layer_specs.distinct[[*map(id, self._layers)].index(id(layer))]
        has_scratch = setup.dtype != "fp32" and setup.framework.gradient_scratch
        has_scratch = has_scratch and not setup.lora_rank
        matrices = held_parameters(self._model, spec, setup.tp, ((1, 1),), False)
        # With two layers, FSDP also holds a neighbour's weights and the gradient being made.
        in_flight_gib = layer.rates.in_flight_gib * (1.5 if layer.copies >= 2 * setup.pp else 1)
        workspace_gib = np.maximum(
            layer.floor.remade_gib, self._head.floor.saved_gib * (setup.pp == 1)
        )
        return has_scratch * matrices * weight_bytes(setup) / GIB + in_flight_gib + workspace_gib

    def _steps_ms(self) -> tuple[Array, Array, Array, Array]:
        """Return the mean rank's step and the busiest's, with no bubble.

        Also return by how much the busiest's layers exceed the mean, and what a stage adds.
        """
        setup, pp, count = self._setup, self._setup.pp, self._count
        forward_ms, backward_ms, saving_ms = (
            _total(self._blocks, attrgetter(name)) / pp
            for name in ("forward_ms", "backward_ms", "saving_ms")
        )
        gather_ms, reduce_ms, update_ms = (
            _total(self._distinct, attrgetter(f"rates.{name}")) / pp
            for name in ("gather_ms", "reduce_ms", "optimizer_ms")
        )
        overhead_ms = 2 * setup.device.job_overhead_us / 1e3
        fsdp_ms, edge_ms = self._fsdp_ms(forward_ms, backward_ms)
        plain_ms = forward_ms + backward_ms + overhead_ms - saving_ms
        work_ms = plain_ms + fsdp_ms
        layer_ms = [(layer.ms, layer.copies) for layer in self._layers]
        busiest_ms = _fullest_rank(layer_ms, pp, self._head.ms) + overhead_ms
        uneven_ms = count * np.maximum(busiest_ms - plain_ms, 0)
        closing_ms = update_ms * (least := min(self._slowness))
        busiest_ms = count * least * busiest_ms + closing_ms
        if not setup.slow_ranks:
            across = pp > 1 and setup.framework.overlaps_across_stages
            jobs = np.minimum(count, pp) if across else 1
            early = self._where(lambda s: s.zero == 2 or s.framework.overlaps_weight_gather)
            reduce_ms = self._collective_ms((1 - self._sharded) * reduce_ms)
            gather_ms = self._collective_ms(self._where(lambda s: s.zero in (1, 2)) * gather_ms)
            closing_ms = closing_ms + self._exposed_ms(reduce_ms, jobs * backward_ms)
            closing_ms = closing_ms + np.where(
                early, self._exposed_ms(gather_ms, jobs * forward_ms), gather_ms
            )
        mean_ms = count * pp / sum(1 / factor for factor in self._slowness) * work_ms + closing_ms
        return mean_ms, busiest_ms, uneven_ms, overhead_ms + edge_ms

    def _fsdp_ms(self, forward_ms: Array, backward_ms: Array) -> tuple[Array, Array]:
        """Return what FSDP adds to the mean rank's jobs, and to those of each further stage."""
        setup, node, blocks = self._setup, self._setup.gpus_per_node, self._blocks
        if not self._sharded.any():
            return np.zeros(1), np.zeros(1)
        gathers = [self._gathered * self._collective_ms(each.rates.gather_ms) for each in blocks]
        reduces = [self._sharded * self._collective_ms(each.rates.reduce_ms) for each in blocks]
        gather_ms, reduce_ms = (
            sum(block.copies * ms for block, ms in zip(blocks, times)) / setup.pp
            for times in (gathers, reduces)
        )
        # A job's first gather and last reduction have nothing beside them.
        first_ms, last_ms = reduce(np.minimum, gathers), reduce(np.minimum, reduces)
        exposed_ms = 2 * first_ms + last_ms + self._exposed_ms(gather_ms - first_ms, forward_ms)
        exposed_ms = exposed_ms + self._exposed_ms(
            gather_ms + reduce_ms - first_ms - last_ms, backward_ms
        )
        # The layers' own collectives between nodes hide nothing.
        experts_leave = along(1, [prod(each) > node for each in self._options.regroupings])
        expert_ms, other_ms, tensor_ms, covered_ms = (
            _total(self._layers, attrgetter(f"floor.{name}")) / setup.pp
            for name in ("expert", "other", "tensor", "covered")
        )
        context_ms = (other_ms - tensor_ms) * (setup.tp * setup.cp > node)
        contending_ms = experts_leave * expert_ms + context_ms + tensor_ms * (setup.tp > node)
        contending_ms = np.maximum(contending_ms - covered_ms, 0) * (
            setup.tp_overlap != "pipelined"
        )
        bound_ms = (
            2 * gather_ms + reduce_ms + self._sharded * contending_ms - forward_ms - backward_ms
        )
        usual = max(range(len(blocks)), key=lambda index: blocks[index].copies)
        gather_ms, reduce_ms = gathers[usual], reduces[usual]
        free = 1 - contending_ms / (forward_ms + backward_ms)
        forward_ms, backward_ms = free * blocks[usual].forward_ms, free * blocks[usual].backward_ms
        # Where the links are the limit, more stages only move their time.
        both_ms = gather_ms + reduce_ms
        edge_ms = np.maximum(backward_ms, gather_ms) + np.maximum(backward_ms, reduce_ms) + both_ms
        edge_ms = edge_ms - 2 * np.maximum(backward_ms, both_ms) + np.minimum(forward_ms, gather_ms)
        return np.maximum(exposed_ms, bound_ms), edge_ms * (1 - self._stays) * setup.dp_overlap

    def _exposed_ms(self, collective_ms: Array, beside_ms: Array) -> Array:
        if not self._setup.dp_overlap:
            return collective_ms
        return np.maximum(self._stays * collective_ms, collective_ms - beside_ms)

    def _where(self, is_so: Callable[[Setup], object]) -> Array:
        return along(3, [bool(is_so(each)) for each in self._zeros])

    def _block(self, spec: BlockSpec, table: Array, count: int) -> _Block:
        setup, hidden_share = self._setup, 1 - self._stays
        if setup.recompute_layers is not None:  # A layer may or may not be recomputed.
            table = table.min(axis=2, keepdims=True)
        floor = Floor(*np.ascontiguousarray(table.T)[:, None, None])
        hides = setup.tp > 1 and any(
            s.tp_overlap in ("weight_grad", "best") for s in self._pairings
        )
        forward_ms = np.maximum(floor.forward, floor.forward_host)
        backward_ms = np.maximum(
            floor.backward - hides * floor.hidden,
            floor.backward_host - hides * hidden_share * floor.covered,
        )
        pipelined_ms = floor.tensor * hidden_share * setup.framework.pipelined_share
        pipelined_ms *= setup.tp_overlap == "pipelined"
        savings_ms = [self._saving_ms(each, floor, hides) for each in self._pairings]
        saving_ms = pipelined_ms + np.concatenate(savings_ms)
        if self._model.experts:  # Their pairs wait for the host too.
            host_ms = floor.forward_host + floor.backward_host - hides * floor.covered
            saving_ms = np.minimum(saving_ms, forward_ms + backward_ms - host_ms)
        trip_ms = forward_ms + floor.backward - floor.weight_grad - pipelined_ms
        unpaired = along(4, [not may_pair(each) for each in self._pairings])
        splitting_ms = unpaired * (np.maximum(floor.backward, floor.backward_host) - backward_ms)
        times_ms = forward_ms, backward_ms, saving_ms, splitting_ms, trip_ms
        return _Block(count, floor, self._rates(spec), *times_ms)

    def _saving_ms(self, setup: Setup, floor: Floor, hides: bool) -> Array:
        """A hidden collective still slows the compute beside it."""
        saving_ms = np.zeros(floor.forward.shape)
        if pairs_for_tp(setup):
            saving_ms = np.maximum(floor.other * (1 - self._stays) - hides * floor.hidden, 0)
        if setup.ep_overlap:
            hidden_ms = floor.expert + pairs_for_tp(setup) * floor.other
            saving_ms = np.maximum(saving_ms, hidden_ms / (1 + expert_slowdown(setup)))
        return share_saved(setup, self._estimates) * saving_ms

    def _rates(self, spec: BlockSpec) -> Rates:
        model, regroupings = self._model, self._options.regroupings
        dense = held_parameters(model, spec, self._setup.tp, ((1, 1),), False)
        experts = held_parameters(model, spec, 1, regroupings, True)
        per_dense, per_expert = self._per_parameter
        pairs = zip(per_dense[:-1], per_expert[:-1])
        return Rates._make(
            [*(dense * own + experts * other for own, other in pairs), self._latency_ms]
        )

    @cached_property
    def _latency_ms(self) -> Array:
        dense, experts = (rates.latency_ms for rates in self._per_parameter)
        return np.minimum(dense, experts) if self._model.experts else dense

    def _collective_ms(self, traffic_ms: Array) -> Array:
        """As `Group.collective_us`. Several collectives take no less than one over all."""
        root: Array = np.sqrt(traffic_ms) + (traffic_ms > 0) * np.sqrt(self._latency_ms)
        return root * root

    @cached_property
    def _per_parameter(self) -> tuple[Rates, Rates]:
        setup, zeros = self._setup, tuple(self._options.zeros)
        # All that the rates depend on, so that other layouts share them.
        plain = setup.replace(
            micro_batches=1, micro_batch_size=1, cp_exchange="ring", sequence_parallel=False
        )
        dense = parameter_rates(plain.replace(cp=1, dp=setup.dp * setup.cp), None, zeros)
        width = setup.tp * setup.cp * setup.dp
        spread = plain.replace(tp=1, cp=1, dp=width, ep=1, expert_tp=None)
        regroupings = self._options.regroupings if self._model.experts else ((1, 1),)
        return dense, parameter_rates(spread, regroupings, zeros)


def _total(blocks: Sequence[_Block], figure: Callable[[_Block], Array]) -> Array:
    return reduce(np.add, (block.copies * figure(block) for block in blocks))


def _fullest_rank(layers: Sequence[tuple[Array, int]], pp: int, head: Array) -> Array:
    """Return a load that some rank reaches, since layers are whole and one rank has the head.

    `layers` are loads with their counts. Each gives a bound: leave out the lighter layers, and
    take the heavier ones to weigh as much as it.
    """
    fullest = head
    for load, _ in layers:
        count = sum(count * (other >= load) for other, count in layers)
        places = np.floor(head / np.maximum(load, 1e-12) + 1e-9)  # That the head fills.
        # The limit is whole layers, or the head and whole layers.
        without_head = np.ceil((count + places + 1) / pp) * load
        with_head = np.maximum(np.ceil((count - (pp - 1) * places) / pp), 0) * load + head
        fullest = np.maximum(fullest, np.minimum(without_head, with_head))
    return fullest
