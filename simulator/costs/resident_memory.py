"""What a rank holds all through a step: weights, gradients, optimizer state and buffers."""

from pipeloom.simulator.base.limits import GIB
from pipeloom.simulator.costs.rank_share import RankShare
from pipeloom.simulator.costs.transfers import message_bytes
from pipeloom.simulator.costs.workload import FP32_BYTES, Workload
from pipeloom.simulator.spec.models.parameters import matrix_parameters
from pipeloom.simulator.spec.setup import Setup


def resident_gib(setup: Setup, work: Workload, share: RankShare) -> dict[str, float]:
    parameters = share.parameters.total()
    resident = {name: parameters * size for name, size in bytes_per_parameter(setup).items()}
    # A 16-bit weight gradient passes through a buffer that all layers share.
    matrices = (matrix_parameters(layer, work.model.hidden) for layer in share.layer_specs)
    scratch = max(matrices, default=0) // setup.tp * work.value_bytes
    resident["gradient_scratch"] = 0 if setup.dtype == "fp32" else scratch
    resident["transfer_buffers"] = 2 * share.sides * message_bytes(work)  # One in, one out.
    return {name: size / GIB for name, size in resident.items()}


def reserve_gib(setup: Setup) -> float:
    return round(setup.memory_gib * setup.device.reserve_share, 9)


def bytes_per_parameter(setup: Setup) -> dict[str, float]:
    """Return what each parameter of a rank keeps resident."""
    mixed = setup.dtype != "fp32"
    state = (2 + mixed) * FP32_BYTES  # Adam's two moments, and a master copy of 16-bit weights.
    return {
        "weights": 2 if mixed else FP32_BYTES,
        "gradients": FP32_BYTES,
        "optimizer_state": state / optimizer_shards(setup),
    }


def optimizer_shards(setup: Setup) -> int:
    return setup.dp if setup.zero else 1
