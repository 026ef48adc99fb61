"""How many layers each stage gets. Only the first and last stages may get none."""

from collections.abc import Sequence
from dataclasses import replace

from pipeloom.simulator.costs.blocks import block_costs
from pipeloom.simulator.planning.balance import Loads, balance
from pipeloom.simulator.spec.setup import Setup


def split_layers(setup: Setup, placement: Sequence[int]) -> tuple[int, ...]:
    if setup.model is None:
        return (0,) * len(placement)
    if isinstance(setup.layer_split, tuple):
        return setup.layer_split
    if setup.layer_split == "even":
        return split_evenly(setup.model.layers, len(placement))
    # One split serves every `tp_overlap`, so that `best` cannot lose to the others through it.
    blocks = block_costs(replace(setup, tp_overlap="weight_grad"))
    layers = blocks.layers.map(lambda layer: layer.ms)
    loads = Loads(layers, blocks.embedding.ms, blocks.head.ms, 2 * blocks.job_overhead_ms)
    return balance(loads, tuple(placement), setup.slow_ranks)


def split_evenly(layers: int, stages: int) -> tuple[int, ...]:
    """The earlier stages take the remainder, since the last has the head."""
    if layers == stages - 2:
        return (0, *[1] * layers, 0)
    each, extra = divmod(layers, stages)
    return tuple(each + (index < extra) for index in range(stages))
