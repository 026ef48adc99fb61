"""Which parameters have gradients and optimizer state: all, or under LoRA the adapters alone."""

from collections import Counter

from pipeloom.simulator.spec.models.modules import ADAPTERS, Sharding
from pipeloom.simulator.spec.setup import Setup


def trained(setup: Setup, parameters: Counter[Sharding]) -> Counter[Sharding]:
    return Counter({ADAPTERS: parameters[ADAPTERS]}) if setup.lora_rank else parameters
