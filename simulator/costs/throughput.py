"""What a step time means in tokens and in use of the hardware."""

from pipeloom.simulator.models.spec import Model
from pipeloom.simulator.setup import Setup


def parameter_count(model: Model) -> int:
    return 12 * model.layers * model.hidden**2 + model.vocab * model.hidden


def tokens_per_s(setup: Setup, step_ms: float) -> float:
    return setup.global_batch_size * setup.seq_len / step_ms * 1e3


def mfu(setup: Setup, model: Model, step_ms: float) -> float:
    return 6 * parameter_count(model) * tokens_per_s(setup, step_ms) / setup.gpus / 989e12
