"""How many layers each stage gets. Only the first and last stages may get none."""

from collections.abc import Sequence

from pipeloom.simulator.costs.blocks import Blocks, block_costs, stage_cost
from pipeloom.simulator.planning.balance import Loads, balance
from pipeloom.simulator.schedules.stages import make_stages
from pipeloom.simulator.spec.recompute import recomputed_layers
from pipeloom.simulator.spec.setup import Setup


def split_layers(setup: Setup, placement: Sequence[int]) -> tuple[int, ...]:
    """`fit` gets the balanced split, from which `fitting` goes on once the jobs are known."""
    if setup.model is None:
        return (0,) * len(placement)
    if isinstance(setup.layer_split, tuple):
        return setup.layer_split
    if setup.layer_split == "even":
        return split_evenly(setup.model.layers, len(placement))
    # One split serves every `tp_overlap`, so that `best` cannot lose to the others through it.
    blocks = block_costs(setup.replace(tp_overlap="weight_grad"))
    layers = blocks.layers.map(lambda layer: layer.ms)
    loads = Loads(layers, blocks.embedding.ms, blocks.head.ms, 2 * blocks.job_overhead_ms)
    split = balance(loads, tuple(placement), setup.slow_ranks)
    if setup.recompute_layers is None:
        return split
    # Recomputing a stage's first layers costs it about the same, however many others it gets.
    plain = blocks.plain_layers.map(lambda layer: layer.ms)
    again_ms = (sum(layers) - sum(plain)) / setup.model.layers
    stages = make_stages(placement, split)
    extra = tuple(again_ms * recomputed_layers(setup.recompute_layers, stage) for stage in stages)
    partly = balance(loads._replace(layers=plain, by_stage=extra), (*placement,), setup.slow_ranks)
    return min(split, partly, key=lambda each: _slowest_ms(setup, blocks, placement, each))


def _slowest_ms(
    setup: Setup, blocks: Blocks, placement: Sequence[int], split: Sequence[int]
) -> float:
    ranks_ms, slowness = [0.0] * setup.pp, dict(setup.slow_ranks)
    for stage in make_stages(placement, split):
        jobs = stage_cost(blocks, stage).jobs
        ranks_ms[stage.rank] += (jobs["F"].ms + jobs["B"].ms) * slowness.get(stage.rank, 1.0)
    return max(ranks_ms)


def split_evenly(layers: int, stages: int) -> tuple[int, ...]:
    """The earlier stages take the remainder, since the last has the head."""
    if layers == stages - 2:
        return (0, *[1] * layers, 0)
    each, extra = divmod(layers, stages)
    return tuple(each + (index < extra) for index in range(stages))
