"""`--verify`: every rank's gradients for one batch, against those of the model in one process."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pipeloom.executor.autograd.weight_grads import WeightGrads
from pipeloom.executor.base.trees import to_device
from pipeloom.executor.comm.collectives import gather_objects
from pipeloom.executor.launch import World
from pipeloom.executor.runtime.passes.batches import split_batch
from pipeloom.executor.runtime.passes.stages import StageRunner
from pipeloom.executor.training.batches import read_batch
from pipeloom.executor.training.checkpoint import load_slots
from pipeloom.executor.training.run import Run, Verification
from pipeloom.executor.training.slots import Slot, slots_of_stages, whole_shapes
from pipeloom.executor.training.workload import Workload, make_workload
from pipeloom.simulator.spec.scenario import DType

# Both sides compute in the plan's dtype, but sum in different orders.
TOLERANCES: dict[DType, float] = {"fp32": 1e-4, "fp16": 2e-2, "bf16": 1e-1}


def verify_gradients(
    world: World, run: Run, slots: Sequence[Slot], loss_scale: float
) -> Verification:
    """Compare the slots' gradients, which the run's first batch has made. Every rank calls it."""
    expected = _one_process_gradients(world, run, loss_scale) if world.rank == 0 else {}
    trainable = [slot for slot in slots if slot.tensor.requires_grad]
    worst, largest = (0.0, ""), 0.0
    for name, shape in whole_shapes(trainable).items():
        world.doing(f"comparing the gradient of {name}")
        whole = expected.pop(name) if name in expected else torch.zeros(shape, device=world.device)
        dist.broadcast(whole, 0)
        largest = max(largest, _largest(whole))
        for slot in (slot for slot in trainable if slot.name == name):
            grad = torch.zeros_like(slot.tensor) if slot.tensor.grad is None else slot.tensor.grad
            for piece in slot.pieces(slot.own(grad)):
                worst = max(worst, (_largest(piece.values - piece.part_of(whole)), name))
    difference, name = max(gather_objects(worst))
    error = difference / largest if 0 < largest < math.inf else math.inf if difference else 0.0
    return Verification(error, name, TOLERANCES[run.plan.setup.dtype])


def _largest(values: Tensor) -> float:
    largest = float(values.abs().max()) if values.numel() else 0.0
    return math.inf if math.isnan(largest) else largest


def _one_process_gradients(world: World, run: Run, loss_scale: float) -> dict[str, Tensor]:
    world.doing("building the model in one process", open_ended=True)
    workload = make_workload(run, None, world.device)
    stages = {index: workload.build_stage(index) for index in range(workload.stage_count)}
    slots = slots_of_stages(stages, workload.tied)
    for (stage, name), *copies in workload.tied:
        for copy_stage, copy_name in copies:
            original = stages[stage].get_parameter(name)
            stages[copy_stage].get_parameter(copy_name).data = original.data
    if run.checkpoint:
        load_slots(run.checkpoint, slots)
    world.doing("computing the gradients in one process", open_ended=True)
    scale = _accumulate(run, workload, stages, world.device, loss_scale)
    gradients: dict[str, Tensor] = {}
    for tensor, name in {slot.tensor: slot.name for slot in slots}.items():
        if tensor.grad is not None:  # Tied copies add up.
            grad = torch.atleast_1d(tensor.grad).float().contiguous().div_(scale)
            gradients[name] = grad + gradients[name] if name in gradients else grad
    return gradients


def _accumulate(
    run: Run,
    workload: Workload,
    stages: Mapping[int, nn.Module],
    device: torch.device,
    loss_scale: float,
) -> float:
    """Run the global batch, a micro-batch at a time. Return `.grad` over the mean's gradient."""
    setup, first = run.plan.setup, run.start.sequences
    eager = replace(setup, recompute="none", compile=False)
    plain = replace(run.plan, setup=eager, programs=((),) * setup.pp)
    runners = [StageRunner(plain, *stage, device, WeightGrads()) for stage in stages.items()]
    for stage in stages.values():
        stage.train(run.settings.stages is None)
    workload.seed_step(stages.values(), first)
    numbers = range(first, first + setup.global_batch_size)
    batch = read_batch(workload.dataset, run.settings.seed, numbers)
    inputs, targets = to_device(batch, device)
    micro_batches = split_batch(inputs, targets, setup.dp * setup.micro_batches)
    # The scale at which the pipeline starts its backwards, which a stage may notice.
    declared = workload.count
    counts = (declared(own.targets) if declared else own.weight for own in micro_batches.values())
    scale = loss_scale / (sum(map(float, counts)) or 1.0)
    total_count = 0.0
    for index, (values, target, weight) in micro_batches.items():
        for runner in runners:
            loss_fn = workload.loss_fn if runner is runners[-1] else None
            values = runner.forward(values, index, loss_fn, target)
        loss, count = values if isinstance(values, tuple | list) else (values * weight, weight)
        if loss.requires_grad:
            (loss * scale).backward()
        total_count += float(count)
    return scale * (total_count or 1.0)
