"""What a step time means in tokens and in use of the hardware."""

from pipeloom.simulator.spec.lora import Lora, adapter_parameters
from pipeloom.simulator.spec.models.model import Model
from pipeloom.simulator.spec.models.parameters import (
    matrix_parameters,
    parameter_count,
    vocab_parameters,
)
from pipeloom.simulator.spec.setup import Setup

__all__ = ["flops_per_token", "mfu", "parameter_count", "tokens_per_s"]


def tokens_per_s(setup: Setup, step_ms: float) -> float:
    return setup.global_batch_size * setup.seq_len / step_ms * 1e3


def flops_per_token(model: Model, seq_len: int, lora: Lora | None = None) -> int:
    """Count as PaLM and Korthikanti et al. do: masked scores in, and recomputation out."""
    mtp = model.mtp_layers or 0  # Each module has a projection, a layer and a pass of the head.
    products = (1 + mtp) * vocab_parameters(model) + mtp * 2 * model.hidden**2
    for layer, count in [*model.layer_specs.counts(), (model.layer_specs[-1], mtp)]:
        heads = layer.attention
        scores = layer.attended(seq_len) * heads.heads * (heads.head_dim + heads.value_dim)
        products += count * (matrix_parameters(layer, model.hidden) + scores)
    if lora is None:
        return 6 * products
    # A frozen weight is in two of the three products, and an adapter's in all.
    layers = [*model.layer_specs.counts()]
    frozen = vocab_parameters(model) + sum(
        n * matrix_parameters(own, model.hidden) for own, n in layers
    )
    adapters = sum(n * adapter_parameters(model, own, lora) for own, n in layers)
    return 6 * (products + adapters) - 2 * frozen


def mfu(setup: Setup, model: Model, step_ms: float) -> float | None:
    """Return the model's FLOPs as a share of the peak, if the device states one."""
    tflops = setup.device.peak_tflops(setup.dtype)
    if tflops is None:
        return None
    flops_per_s = flops_per_token(model, setup.seq_len, setup.lora) * tokens_per_s(setup, step_ms)
    return flops_per_s / (setup.gpus * tflops * 1e12)
