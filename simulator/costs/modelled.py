"""Costs from a model and a device."""

from collections.abc import Sequence

from pipeloom.simulator.costs.given import price_given
from pipeloom.simulator.costs.step import StepCosts
from pipeloom.simulator.scenario import GivenCosts
from pipeloom.simulator.setup import Setup
from pipeloom.simulator.stages import Stage


def price_modelled(setup: Setup, stages: Sequence[Stage]) -> StepCosts:
    ms = tuple(len(stage.layers) + 0.1 + stage.has_head for stage in stages)
    costs = GivenCosts(forward_ms=ms, backward_input_ms=ms, backward_weight_ms=ms)
    return price_given(costs, stages, setup.pp)
