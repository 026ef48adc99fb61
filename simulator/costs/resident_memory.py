"""What a rank holds all through a step: weights, gradients, optimizer state and buffers."""

from collections import Counter
from collections.abc import Iterable
from itertools import pairwise

from pipeloom.simulator.base.limits import GIB
from pipeloom.simulator.costs.blocks import block_costs
from pipeloom.simulator.costs.rank_share import RankShare
from pipeloom.simulator.costs.trained import trained
from pipeloom.simulator.costs.transfers import message_bytes
from pipeloom.simulator.costs.workload import FP32_BYTES, Workload
from pipeloom.simulator.spec.mesh import REPLICA_AXES
from pipeloom.simulator.spec.models.layers import LayerSpec
from pipeloom.simulator.spec.models.modules import Sharding
from pipeloom.simulator.spec.setup import Setup
from pipeloom.simulator.spec.zero import zero_of


def resident_gib(setup: Setup, work: Workload, share: RankShare) -> dict[str, float]:
    resident = parameter_bytes(setup, share.parameters)
    matrices = (_distinct_matrices(work, layer) for layer in share.layer_specs)
    has_scratch = setup.dtype != "fp32" and setup.framework.gradient_scratch and not setup.lora_rank
    resident["gradient_scratch"] = has_scratch * max(matrices, default=0) * work.value_bytes
    resident["transfer_buffers"] = 2 * share.sides * message_bytes(work)  # One in, one out.
    if setup.fp8:
        resident["fp8_weights"] = setup.framework.fp8_weight_bytes * _layer_parameters(setup, share)
    return {name: size / GIB for name, size in (resident | _in_flight(setup, share)).items()}


def reserve_gib(setup: Setup) -> float:
    return round(setup.memory_gib * setup.device.reserve_share * setup.framework.reserve_factor, 9)


def parameter_bytes(setup: Setup, parameters: Counter[Sharding]) -> dict[str, float]:
    """Return what these parameters keep resident on a GPU, each sharded over its own replicas."""
    experts = sum(count for sharding, count in parameters.items() if "ep" in sharding)
    dense, routed = bytes_per_parameter(setup), bytes_per_parameter(setup, of_experts=True)
    others = parameters.total() - experts
    held = {name: others * dense[name] + experts * routed[name] for name in dense}
    if setup.lora_rank:
        adapters = trained(setup, parameters).total()
        held |= {name: adapters * dense[name] for name in ("gradients", "optimizer_state")}
    return held


def bytes_per_parameter(setup: Setup, of_experts: bool = False) -> dict[str, float]:
    """Return what each dense parameter of a rank keeps resident, or each of its routed experts'."""
    zero, replicas = zero_of(setup), setup.mesh.size("expert_dp" if of_experts else REPLICA_AXES)
    mixed = setup.dtype != "fp32"
    weights: float = weight_bytes(setup)
    state: float = 2 * FP32_BYTES  # Adam's two moments.
    if zero.weights and setup.framework.fp32_shards:
        weights = FP32_BYTES
    elif mixed:
        remainders = setup.framework.master_remainders and setup.dtype == "bf16"
        state += FP32_BYTES - weights * remainders  # A master copy, or what the weight lacks of it.
    if setup.zero == 2 and replicas > 1 and setup.framework.keeps_weight_shard:
        weights += weights / replicas
    factor, gradients = setup.device.state_factor, gradient_bytes(setup)
    return {
        "weights": factor * weights / (replicas if zero.weights else 1),
        "gradients": setup.device.gradient_factor * gradients / (replicas if zero.gradients else 1),
        "optimizer_state": factor * state / (replicas if zero.optimizer_state else 1),
    }


def weight_bytes(setup: Setup) -> int:
    """Return the size of a weight as it is gathered and used."""
    return FP32_BYTES if setup.dtype == "fp32" else 2


def gradient_bytes(setup: Setup) -> int:
    """Return the size of a gradient as it is kept and reduced."""
    return FP32_BYTES if setup.grad_dtype == "fp32" else 2


def _layer_parameters(setup: Setup, share: RankShare) -> float:
    """Count the weights that a GPU keeps of the layers, without the embedding and the head."""
    blocks = block_costs(setup)
    kept = share.replicas.shard if zero_of(setup).weights else Counter[Sharding].total
    ends = (blocks.embedding, blocks.head)
    return sum(count * kept(block.parameters) for block, count in share.blocks if block not in ends)


def _distinct_matrices(work: Workload, layer: LayerSpec) -> int:
    """A 16-bit weight gradient passes through a buffer that all layers and experts share."""
    sizes: Counter[int] = Counter()
    for module in layer.modules(work.model.hidden):
        if module.kind != "norm":
            shards = work.expert_tp if "ep" in module.sharding else work.tp
            sizes[shards if module.sharding else 1] += module.rows * module.columns
    return sum(size // shards for shards, size in sizes.items())


def _in_flight(setup: Setup, share: RankShare) -> dict[str, float]:
    """FSDP holds two blocks whole: the one that computes, and the one in a collective."""
    zero, held = zero_of(setup), dict[str, float]()
    if not zero.gradients:
        return held
    blocks = [block.parameters for block, count in share.blocks for _ in range(min(count, 2))]

    def neighbours(blocks: Iterable[Counter[Sharding]]) -> Iterable[tuple[int, int]]:
        return pairwise([0, *map(share.replicas.replicated, blocks), 0])

    weight, gradient = weight_bytes(setup), gradient_bytes(setup)
    if zero.weights:
        held["gathered_weights"] = weight * max(map(sum, neighbours(blocks)))
    # A gradient is made in the weights' dtype, while the next block's is reduced in its own.
    sizes = neighbours(trained(setup, parameters) for parameters in blocks)
    held["unsharded_gradients"] = max(weight * own + gradient * later for own, later in sizes)
    return held
