"""`--verify`: every rank's gradients for one batch, against those of the model in one process."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pipeloom.executor.autograd.weight_grads import WeightGrads
from pipeloom.executor.base.trees import to_device
from pipeloom.executor.checkpoints.checkpoint import load_weights
from pipeloom.executor.checkpoints.shards import ParameterShard, shards_of_stages, whole_shapes
from pipeloom.executor.comm.collectives import gather_objects
from pipeloom.executor.data.batches import read_batch
from pipeloom.executor.launch import World
from pipeloom.executor.parallel.fsdp.blocks import load_parameters
from pipeloom.executor.runtime.passes.batches import split_batch
from pipeloom.executor.runtime.passes.stages import StageRunner
from pipeloom.executor.training.balancing import attach_balance
from pipeloom.executor.training.model_provider import ModelProvider, model_provider
from pipeloom.executor.training.outcome import Verification
from pipeloom.executor.training.run_config import RunConfig
from pipeloom.simulator.spec.scenario import DType

# Both sides compute in the plan's dtype, but sum in different orders.
TOLERANCES: dict[DType, float] = {"fp32": 1e-4, "fp16": 2e-2, "bf16": 1e-1}
# The one process runs eagerly, and other kernels can move GPT-2's fp32 gradients by 1e-4.
_LEAST_IF_COMPILED = 1e-3


def verify_gradients(
    world: World, run: RunConfig, shards: Sequence[ParameterShard], loss_scale: float
) -> Verification:
    """Compare the shards' gradients, which the run's first batch has made. Every rank calls it."""
    expected = _one_process_gradients(world, run, loss_scale) if world.rank == 0 else {}
    trainable = [shard for shard in shards if shard.tensor.requires_grad]
    worst, largest = (0.0, ""), 0.0
    for name, shape in whole_shapes(trainable).items():
        world.begin_phase(f"comparing the gradient of {name}")
        whole = expected.pop(name) if name in expected else torch.zeros(shape, device=world.device)
        dist.broadcast(whole, 0)
        largest = max(largest, _max_abs(whole))
        for shard in (shard for shard in trainable if shard.name == name):
            grad = (
                torch.zeros_like(shard.tensor) if shard.tensor.grad is None else shard.tensor.grad
            )
            for piece in shard.pieces(shard.rows_of(grad)):
                worst = max(worst, (_max_abs(piece.values - piece.part_of(whole)), name))
    difference, name = max(gather_objects(worst))
    error = difference / largest if 0 < largest < math.inf else math.inf if difference else 0.0
    setup = run.plan.setup
    coarsest: DType = "bf16" if setup.grad_dtype == "bf16" else setup.dtype
    least = _LEAST_IF_COMPILED if setup.compile else 0.0
    return Verification(error, name, max(TOLERANCES[coarsest], least))


def _max_abs(values: Tensor) -> float:
    largest = float(values.abs().max()) if values.numel() else 0.0
    return math.inf if math.isnan(largest) else largest


def _one_process_gradients(world: World, run: RunConfig, loss_scale: float) -> dict[str, Tensor]:
    world.begin_phase("building the model in one process", open_ended=True)
    provider = model_provider(run, None, world.device)
    stages = {index: provider.build_stage(index) for index in range(provider.stage_count)}
    for stage in stages.values():
        load_parameters(stage, world.device)
        stage.to(world.device)
    shards = shards_of_stages(stages, provider.tied)
    for (index, name), *copies in provider.tied:
        for copy_stage, copy_name in copies:
            original = stages[index].get_parameter(name)
            stages[copy_stage].get_parameter(copy_name).data = original.data
    if run.checkpoint:
        load_weights(run.checkpoint, run.saved(shards))
    world.begin_phase("computing the gradients in one process", open_ended=True)
    scale = _accumulate(run, provider, stages, world.device, loss_scale)
    gradients: dict[str, Tensor] = {}
    for tensor, name in {shard.tensor: shard.name for shard in shards}.items():
        if tensor.grad is not None:  # Tied copies add up.
            grad = torch.atleast_1d(tensor.grad).float().contiguous().div_(scale)
            gradients[name] = grad + gradients[name] if name in gradients else grad
    return gradients


def _accumulate(
    run: RunConfig,
    provider: ModelProvider,
    stages: Mapping[int, nn.Module],
    device: torch.device,
    loss_scale: float,
) -> float:
    """Run the global batch, a micro-batch at a time. Return the scale of the gradients."""
    setup, first = run.plan.setup, run.start.sequences
    eager = replace(setup, recompute="none", compile=False, grad_dtype="fp32")
    plain = replace(run.plan, setup=eager, programs=((),) * setup.pp)
    runners = [StageRunner(plain, *stage, device, WeightGrads()) for stage in stages.items()]
    for stage in stages.values():
        stage.train(run.settings.stages is None)
    provider.seed_step(stages.values(), first)
    numbers = range(first, first + setup.global_batch_size)
    batch = read_batch(provider.dataset, run.settings.seed, numbers)
    if balance := attach_balance(run, stages.values()):
        balance.begin_step(loss_scale, batch[1])
    inputs, targets = to_device(batch, device)
    micro_batches = split_batch(inputs, targets, setup.dp * setup.micro_batches)
    # The scale at which the pipeline starts its backwards, which a stage may notice.
    declared = provider.count
    counts = (declared(own.targets) if declared else own.weight for own in micro_batches.values())
    scale = loss_scale / (sum(map(float, counts)) or 1.0)
    total_count = 0.0
    for index, (values, target, weight, positions) in micro_batches.items():
        for runner in runners:
            loss_fn = provider.loss_fn if runner is runners[-1] else None
            values = runner.forward(values, index, loss_fn, target, positions)
        loss, count = values if isinstance(values, tuple | list) else (values * weight, weight)
        if loss.requires_grad:
            (loss * scale).backward()
        total_count += float(count)
    return scale * (total_count or 1.0)
