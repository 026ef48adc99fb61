"""How many layers each stage gets."""

from collections.abc import Sequence

from pipeloom.simulator.setup import Setup


def split_layers(setup: Setup, placement: Sequence[int]) -> tuple[int, ...]:
    if setup.model is None:
        return (0,) * len(placement)
    if isinstance(setup.layer_split, tuple):
        return setup.layer_split
    each, extra = divmod(setup.model.layers, len(placement))
    return tuple(each + (index < extra) for index in range(len(placement)))
