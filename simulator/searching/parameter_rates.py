"""The parameters that a GPU holds, and what each costs it, along the axes of `Options`."""

from collections import Counter
from collections.abc import Callable
from functools import cache, lru_cache, partial
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from pipeloom.simulator.base.limits import GIB
from pipeloom.simulator.costs.rank_share import RankShare
from pipeloom.simulator.costs.replicas import replicas_of
from pipeloom.simulator.costs.resident_memory import gradient_bytes, parameter_bytes, weight_bytes
from pipeloom.simulator.costs.step_end import optimizer_ms
from pipeloom.simulator.costs.workload import workload_of
from pipeloom.simulator.searching.floors import Array, Regrouping
from pipeloom.simulator.searching.options import along
from pipeloom.simulator.spec.models.model import Model
from pipeloom.simulator.spec.models.modules import EXPERT_PARALLEL, TENSOR_PARALLEL, Sharding
from pipeloom.simulator.spec.models.parameters import BlockSpec, block_parameters
from pipeloom.simulator.spec.setup import Setup
from pipeloom.simulator.spec.zero import zero_of


class Rates(NamedTuple):
    """What one parameter costs a GPU, by regrouping and `zero`."""

    resident_gib: Array
    in_flight_gib: Array  # While FSDP has its block whole.
    gather_ms: Array
    reduce_ms: Array
    optimizer_ms: Array
    latency_ms: Array  # Of a collective, whatever its size.


def held_parameters(
    model: Model, spec: BlockSpec, tp: int, regroupings: tuple[Regrouping, ...], of_experts: bool
) -> Array:
    """Count a block's dense parameters on one GPU, or its routed experts', by regrouping."""
    count = _counter(model, spec, tp, of_experts)
    return along(1, [*map(count, regroupings)])


@lru_cache(maxsize=256)
def _counter(
    model: Model, spec: BlockSpec, tp: int, of_experts: bool
) -> Callable[[Regrouping], int]:
    @cache
    def count(regrouping: Regrouping) -> int:
        held = block_parameters(model, spec, tp, *regrouping)
        return sum(n for axes, n in held.items() if ("ep" in axes) == of_experts)

    return count


def parameter_rates(
    setup: Setup, regroupings: tuple[Regrouping, ...] | None, zeros: tuple[int, ...]
) -> Rates:
    """Return a dense parameter's, or with `regroupings` an expert's, on the best-placed rank."""
    rates = _rates_of(setup, EXPERT_PARALLEL if regroupings else TENSOR_PARALLEL, zeros)
    rows = [*map(rates, regroupings or [(setup.ep, setup.expert_tp or setup.tp)])]
    return Rates(*np.ascontiguousarray(np.array(rows).T)[:, None, :, None, :, None])


@lru_cache(maxsize=256)
def _rates_of(
    setup: Setup, sharding: Sharding, zeros: tuple[int, ...]
) -> Callable[[Regrouping], Array]:
    return cache(partial(_regrouped_rates, setup, sharding, zeros))


def _regrouped_rates(
    setup: Setup, sharding: Sharding, zeros: tuple[int, ...], regrouping: Regrouping
) -> Array:
    """Return a row of `Rates`' fields for each `zero`."""
    one = Counter[Sharding]({sharding: 1})
    grouped = setup.replace(ep=regrouping[0], expert_tp=regrouping[1])
    ranks = [replicas_of(grouped, rank) for rank in range(min(setup.pp, setup.gpus_per_node))]
    group = max((each.of(sharding) for each in ranks), key=attrgetter("bytes_per_us"))
    ms_per_byte = (1 - 1 / group.size) / group.bytes_per_us / 1e3
    latency_us = min(each.of(sharding).latency_us for each in ranks)
    rows = []
    for each in (grouped.replace(zero=zero) for zero in zeros):
        zero, weight, gradient = zero_of(each), weight_bytes(each), gradient_bytes(each)
        gradient *= not each.lora_rank  # The model's own weights are frozen.
        weight *= zero.gradients or not each.lora_rank
        in_flight = (group.size > 1) * (zero.weights * weight + zero.gradients * gradient)
        share = RankShare([], [], [], one, 0, 0, ranks[0])
        rows.append(
            (
                sum(parameter_bytes(each, one).values()) / GIB,
                in_flight / GIB,
                weight * ms_per_byte,
                gradient * ms_per_byte * (1 if each.zero else 2),
                optimizer_ms(each, workload_of(each), share),
                latency_us / 1e3,
            )
        )
    return np.array(rows)
