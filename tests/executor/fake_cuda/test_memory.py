"""The cost model's peak for each rank, against a count of the bytes that the trainer holds."""

import pytest

from pipeloom.simulator import Scenario, simulate
from pipeloom.simulator.base.limits import GIB
from tests.executor.fake_cuda.large_models import large_run, large_trainer
from tests.fake_cuda import gpu, run_on_fake_cuda

pytestmark = pytest.mark.fake_cuda

# The widths of Llama 3 1B and GPT-3 1.3B. Few layers are quicker, and hide less of an error.
LLAMA = {"layers": 4, "hidden": 2048, "heads": 32, "kv_heads": 8, "ffn_hidden": 8192}
LLAMA |= {"vocab": 128256, "gated_mlp": True, "tied_embeddings": True}
GPT = {"layers": 4, "hidden": 2048, "heads": 16, "vocab": 50257}

GPT2 = {"model": "gpt2", "seq_len": 1024, "micro_batch_size": 32}
LAYOUTS = {
    "llama3-1b": {"model": "llama3-1b"},
    "1F1B": GPT2 | {"pp": 2, "micro_batches": 3},
    "zero": {"model": LLAMA, "dp": 2, "zero": 1},
    "zero 2": {"model": LLAMA, "pp": 1, "dp": 2, "zero": 2},
    "zero 2, pp": {"model": LLAMA, "pp": 2, "dp": 2, "zero": 2, "micro_batches": 4},
    "zero 3": {"model": LLAMA, "pp": 1, "dp": 2, "zero": 3},
    "bf16 gradients": {"model": LLAMA, "pp": 1, "grad_dtype": "bf16"},
    "deferred": {"model": LLAMA, "pp": 2, "schedule": "ZBV", "micro_batches": 4},
    "sequence": {"model": LLAMA, "tp": 2, "sequence_parallel": True, "recompute": "full"},
    "tp": {"model": GPT, "tp": 2, "seq_len": 2048, "dtype": "fp16"},
    "dropout": {"model": GPT | {"layers": 2, "dropout": 0.1}, "seq_len": 2048},
}


def _count(run):
    trainer = large_trainer(run)
    trainer.step(1)
    if run.plan.setup.zero:  # The gather of the weights reaches into the next step.
        trainer.step(2)
    return gpu.peak / GIB, gpu.describe_peak()


def _peaks(**keys):
    """Yield each rank's predicted peak, its counted peak and its largest tensors."""
    defaults = {"device": "h100", "seq_len": 4096, "micro_batch_size": 2, "micro_batches": 2}
    run = large_run(Scenario(**defaults | keys))
    assert run.plan.setup.framework_name == "pipeloom"
    predicted = simulate(run.plan).to_dict()["peak_memory_gib"]
    for rank, (counted, holders) in enumerate(run_on_fake_cuda(run.ranks, _count, run)):
        at = rank * run.plan.setup.pp // run.ranks
        yield predicted[at], counted, f"rank {rank} holds\n{holders}"


@pytest.mark.parametrize("keys", LAYOUTS.values(), ids=LAYOUTS)
def test_each_ranks_predicted_peak_is_within_3_percent_of_the_count(keys):
    for predicted, counted, holders in _peaks(**keys):
        assert predicted == pytest.approx(counted, rel=0.03), holders
