"""The main job's plan: GPT-2's shape at pp 2, with `compile`.

Inductor cannot generate CUDA code here. Dynamo and AOTAutograd trace the graphs, forward and
backward, and torch's own kernels run them.
"""

import pytest

from pipeloom.simulator import Scenario
from tests.executor.fake_cuda.large_models import large_run, large_trainer
from tests.executor.models.graphs import counted_graphs
from tests.fake_cuda import gpu, run_on_fake_cuda

pytestmark = pytest.mark.fake_cuda


def _train_compiled(run):
    with counted_graphs() as graphs:
        trainer = large_trainer(run)
        trainer.step(1)
        traced = graphs.frame_count
        gpu.ops.clear()
        gpu.waits.clear()
        trainer.step(2)
        return traced, graphs.frame_count, gpu.waits, gpu.ops


def test_gpt2_is_traced_once_and_then_waits_only_to_report_its_loss_and_norm():
    scenario = Scenario(model="gpt2", device="h100", pp=2, micro_batches=2, compile=True)
    run = large_run(scenario)
    for first, second, waits, ops in run_on_fake_cuda(2, _train_compiled, run, timeout_s=280):
        assert 0 < first == second
        assert waits == ["reading a value"] * 2
        assert "_scaled_dot_product_flash_attention_backward" in ops
