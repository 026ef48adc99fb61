"""The cost model's peak for each rank, against a count of the bytes that the trainer holds."""

import pytest

from pipeloom.simulator import Scenario, simulate
from pipeloom.simulator.base.limits import GIB
from pipeloom.simulator.spec.models.parameters import vocab_parameters
from tests.executor.fake_cuda.large_models import large_run, large_trainer
from tests.fake_cuda import gpu, run_on_fake_cuda

pytestmark = pytest.mark.fake_cuda

# The widths of Llama 3 1B and GPT-3 1.3B. Few layers are quicker, and hide less of an error.
LLAMA = {"layers": 4, "hidden": 2048, "heads": 32, "kv_heads": 8, "ffn_hidden": 8192}
LLAMA |= {"vocab": 128256, "gated_mlp": True, "tied_embeddings": True}
GPT = {"layers": 4, "hidden": 2048, "heads": 16, "vocab": 50257}

GPT2 = {"model": "gpt2", "seq_len": 1024, "micro_batch_size": 32}
LAYOUTS = {
    "1F1B": GPT2 | {"pp": 2, "micro_batches": 3},
    "zero": {"model": LLAMA, "dp": 2, "zero": 1},
    "deferred": {"model": LLAMA, "pp": 2, "schedule": "ZBV", "micro_batches": 4},
    "sequence": {"model": LLAMA, "tp": 2, "sequence_parallel": True, "recompute": "full"},
    "tp": {"model": GPT, "tp": 2, "seq_len": 2048, "dtype": "fp16"},
}


def _count(run):
    trainer = large_trainer(run)
    trainer.step(1)
    if run.plan.setup.zero:  # The gather of the weights reaches into the next step.
        trainer.step(2)
    return gpu.peak / GIB, gpu.describe_peak()


def _megatrons_own_gib(plan, result, rank):
    """What is priced and the executor lacks: 16-bit weight gradients, and unused dropout masks."""
    setup, model = plan.setup, plan.setup.model
    stages = [stage for stage in plan.stages if stage.rank == rank]
    size = 0
    if any(stage.has_embedding or stage.has_head for stage in stages):
        size += 2 * vocab_parameters(model, setup.tp)
    if not model.gated_mlp:  # Two masks a layer, for each micro-batch that 1F1B holds.
        masks = 2 * sum(len(stage.layers) for stage in stages) * (setup.pp - rank)
        size += masks * setup.micro_batch_size * setup.seq_len * model.hidden
    return result["resident_gib"][rank]["gradient_scratch"] + size / GIB


def _peaks(**keys):
    """Yield each rank's predicted peak, counted peak, `_megatrons_own_gib` and largest tensors."""
    defaults = {"device": "h100", "seq_len": 4096, "micro_batch_size": 2, "micro_batches": 2}
    scenario = Scenario(**defaults | keys)
    run, result = large_run(scenario), simulate(scenario).to_dict()
    for rank, (counted, holders) in enumerate(run_on_fake_cuda(run.ranks, _count, run)):
        at = rank * run.plan.setup.pp // run.ranks
        unused = _megatrons_own_gib(run.plan, result, at)
        yield result["peak_memory_gib"][at], counted, unused, f"rank {rank} holds\n{holders}"


def test_llama_3_1bs_predicted_peak_is_within_3_percent_of_the_count():
    [(predicted, counted, _, holders)] = _peaks(model="llama3-1b")
    assert predicted == pytest.approx(counted, rel=0.03), holders


@pytest.mark.parametrize("keys", LAYOUTS.values(), ids=LAYOUTS)
def test_each_ranks_peak_is_within_3_percent_but_for_what_only_megatron_holds(keys):
    for predicted, counted, unused, holders in _peaks(**keys):
        assert 0.97 * counted <= predicted <= 1.03 * counted + unused, holders
