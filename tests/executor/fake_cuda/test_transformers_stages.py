"""Stages of `transformers` keep every tensor on the GPU, and order their collectives for NCCL."""

import pytest

from pipeloom.executor.training.resolver import resolve_run
from pipeloom.executor.training.trainer import Trainer
from pipeloom.simulator.spec.run_options import RunOptions
from tests.executor.models.hf.families import scenario_of
from tests.fake_cuda import fake_world, run_on_fake_cuda

pytestmark = pytest.mark.fake_cuda


def _devices_after_two_steps(run):
    trainer = Trainer(fake_world(), run)
    for step in (1, 2):
        trainer.step(step)
    stages = trainer.pipeline.stages.values()
    tensors = [own for stage in stages for own in (*stage.parameters(), *stage.buffers())]
    tensors += [stage.model.get_input_embeddings().weight for stage in stages]
    return trainer.pipeline.backend, {tensor.device.type for tensor in tensors}


@pytest.mark.parametrize(
    "family, keys",
    [("gemma2", {"pp": 2, "schedule": "ZBV"}), ("gpt_neox", {"dp": 2, "zero": 3, "lora_rank": 2})],
)
def test_two_steps_run_on_the_gpu(family, keys):
    source = scenario_of(family, device="h100", dtype="bf16", global_batch_size=2, **keys)
    run = resolve_run(source, RunOptions())
    assert run_on_fake_cuda(2, _devices_after_two_steps, run) == [("nccl", {"cuda"})] * 2
