"""Other frameworks' own schedule code, under the real profiler."""

import time
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn

from pipeloom.executor import label_jobs
from pipeloom.simulator import InputError, Scenario, analyze, make_plan
from tests.ranks import Pool

SLOW_S = 0.03


@pytest.fixture(scope="module")
def ranks():
    """Ranks of their own, since labelling changes the frameworks for good."""
    pool = Pool()
    yield pool
    pool.replace()


def slow_loss(output, target):
    time.sleep(SLOW_S)
    return nn.functional.mse_loss(output, target)


def profiled(step, folder):
    """Profile a training step, a validation, and another training step."""
    step(training=True)
    with torch.profiler.profile() as profiler:
        dist.barrier()
        for training in (True, False, True):
            step(training)
    folder.mkdir(exist_ok=True)
    profiler.export_chrome_trace(f"{folder}/rank-{dist.get_rank()}.json.gz")


def order_of(analysis):
    return tuple(tuple(span.job for span in spans) for spans in analysis.measured.jobs)


def torch_1f1b(folder):
    """Return the gradients without labels and with them."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "tp"))["pp"]
    index, layer, batch = mesh.get_local_rank(), nn.Linear(7, 7), torch.randn(6, 7)

    def build():
        stage = PipelineStage(layer, index, 2, torch.device("cpu"), group=mesh.get_group())
        schedule = Schedule1F1B(stage, 3, slow_loss)

        def step(training):
            layer.zero_grad()
            run = schedule.step if training else schedule.eval
            run(target=batch) if index else run(batch)

        return step

    build()(training=True)
    plain = layer.weight.grad.clone()
    label_jobs("torchtitan")
    label_jobs("torchtitan")
    profiled(build(), folder)
    return plain, layer.weight.grad


def test_torchs_1f1b_is_labelled_and_computes_the_same(ranks, tmp_path):
    for plain, labelled in ranks.run(4, torch_1f1b, tmp_path):
        assert torch.equal(plain, labelled)
    analysis = analyze(tmp_path)
    assert order_of(analysis) == make_plan(Scenario(pp=2, micro_batches=3, schedule="1F1B")).jobs
    assert (analysis.scenario.dp, analysis.to_dict()["steps"], analysis.notes) == (1, 2, [])
    assert analysis.stages[1]["forward_ms"] >= 1e3 * SLOW_S


def megatron(folder, tp, pp, chunks):
    from tests.peers import load_peers

    load_peers()
    from megatron.core import parallel_state
    from megatron.core.pipeline_parallel import get_forward_backward_func
    from megatron.core.transformer import TransformerConfig

    layout = {
        "tensor_model_parallel_size": tp,
        "pipeline_model_parallel_size": pp,
        "virtual_pipeline_model_parallel_size": chunks if chunks > 1 else None,
    }
    parallel_state.initialize_model_parallel(**layout)
    sizes = {"num_layers": 8, "hidden_size": 6, "num_attention_heads": 2}
    config = TransformerConfig(**sizes, **layout, pipeline_dtype=torch.float32)

    class Chunk(nn.Linear):
        model_type = None

        def set_input_tensor(self, tensors):
            (self.received,) = tensors

    def forward(_, chunk):
        def loss(output):
            return slow_loss(output, torch.ones_like(output)), {}

        return chunk(torch.ones(5, 1, 6) if chunk.received is None else chunk.received), loss

    models = [Chunk(6, 6) for _ in range(chunks)]
    for index, model in enumerate(models):
        model.config, model.vp_stage = config, index

    def step(training):
        with torch.set_grad_enabled(training):
            get_forward_backward_func()(
                forward_step_func=forward,
                data_iterator=[None] * chunks,
                model=models,
                num_microbatches=8,
                seq_length=5,
                micro_batch_size=1,
                forward_only=not training,
            )

    label_jobs("megatron")
    zeros = torch.zeros
    with (
        patch("torch.zeros", lambda *shape, **keys: zeros(*shape, **keys | {"device": "cpu"})),
        patch.multiple(
            torch.cuda,
            current_device=lambda: "cpu",
            synchronize=lambda: None,
            is_current_stream_capturing=lambda: False,
        ),
    ):
        profiled(step, folder)
    parallel_state.destroy_model_parallel()


@pytest.mark.peers
@pytest.mark.parametrize(
    ("tp", "pp", "dp", "chunks", "schedule"),
    [(2, 2, 1, 1, "1F1B"), (1, 2, 2, 1, "1F1B"), (1, 4, 1, 2, "Interleaved1F1B")],
)
def test_megatrons_schedules_are_labelled(ranks, tp, pp, dp, chunks, schedule, tmp_path):
    ranks.run(4, megatron, tmp_path, tp, pp, chunks)
    analysis = analyze(tmp_path)
    assert order_of(analysis) == make_plan(Scenario(pp=pp, micro_batches=8, schedule=schedule)).jobs
    assert (analysis.scenario.dp, analysis.to_dict()["steps"], analysis.notes) == (dp, 2, [])
    assert analysis.stages[-1]["forward_ms"] >= 1e3 * SLOW_S


def test_an_unknown_framework_is_refused():
    with pytest.raises(InputError, match="Did you mean 'megatron'"):
        label_jobs("megatron-lm")
