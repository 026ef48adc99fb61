"""Expert layers on CUDA's and NCCL's branches."""

import pytest

from tests.executor.fake_cuda.large_models import large_run, large_trainer
from tests.executor.fake_cuda.test_layouts import LLAMA, _decode, _run
from tests.executor.training.runs import scenario
from tests.fake_cuda import gpu, run_on_fake_cuda

pytestmark = pytest.mark.fake_cuda

SPARSE = LLAMA | {"experts": 4, "experts_per_token": 2, "expert_ffn_hidden": 16}
GROUPED = SPARSE | {"router_scores": "sigmoid", "router_groups": 2, "router_groups_per_token": 1}
COUNTS = "a blocking copy from cuda to cpu"


def _second_step(run):
    """Return the waits before the optimizer has been issued, NCCL's calls, and the device's ops."""
    trainer = large_trainer(run)
    trainer.step(1)
    update, waits = trainer.optimizer.step, []

    def update_and_note_waits(lr):
        norm = update(lr)
        waits.extend(gpu.waits)
        return norm

    trainer.optimizer.step = update_and_note_waits
    gpu.waits.clear()
    gpu.calls.clear()
    trainer.step(2)
    return waits, {call.name for call in gpu.calls}, gpu.ops


LAYOUTS = {
    "no exchange": (GROUPED | {"shared_experts": 1}, {"tp": 2, "schedule": "ZBH1"}, 0),
    "ep": (SPARSE, {"dp": 4, "ep": 2, "zero": 1, "recompute": "full", "global_batch_size": 4}, 2),
    "expert_tp": (SPARSE, {"dp": 2, "tp": 2, "ep": 2, "sequence_parallel": True}, 4),
}


@pytest.mark.parametrize(("model", "keys", "forwards"), LAYOUTS.values(), ids=LAYOUTS)
def test_only_the_counts_of_an_exchange_make_the_host_wait(model, keys, forwards):
    run = _run(model, micro_batch_size=1, **keys)
    for waits, calls, ops in run_on_fake_cuda(run.ranks, _second_step, run):
        assert waits == [COUNTS] * forwards  # Once for each layer and micro-batch.
        assert ("all_to_all" in calls) == bool(forwards)
        assert "_grouped_mm" in ops


def test_overlapped_all_to_alls_keep_one_order():
    model = SPARSE | {"layers": 4, "hidden": 4096, "heads": 32, "expert_ffn_hidden": 8192}
    keys = {"pp": 2, "dp": 2, "ep": 2, "ep_overlap": True, "global_batch_size": 8, "seq_len": 4096}
    links = {"device": "h100", "gpus_per_node": 1, "micro_batch_size": 1}
    run = large_run(scenario(model, schedule="DualPipeV", **keys, **links))
    assert run.plan.pairs
    for _, calls, _ in run_on_fake_cuda(4, _second_step, run):
        assert {"send", "recv", "all_to_all"} <= calls


def test_experts_decode():
    source = scenario(SPARSE, device="h100", dtype="bf16", dp=2, ep=2)
    _, greedy, _, ops = zip(*run_on_fake_cuda(2, _decode, source))
    assert greedy == ([[1, 1]] * 3,) * 2
    assert "_grouped_mm" in ops[0]  # A single token's fake choices are the first rank's experts.
