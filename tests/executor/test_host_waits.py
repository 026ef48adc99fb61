"""What can be shown of the CUDA path without a GPU. `test_cuda.py` has the rest."""

from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pipeloom.executor.recording import Recording
from pipeloom.executor.training.preparing import prepare
from pipeloom.executor.training.request import Request
from pipeloom.executor.training.trainer import Trainer
from tests.executor.training.runs import GPT, LLAMA, scenario, world_of_pool
from tests.ranks import run_on_ranks
from tests.toy_stages import plan_of

# On CUDA each of these makes the host wait, for a value or for a result's shape.
_WAITS = {"_local_scalar_dense", "is_nonzero", "equal", "nonzero", "masked_select", "_unique2"}


class _Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.add(function.overloadpacket.__name__)
        return function(*args, **kwargs or {})


def _ops_of_a_later_step(run):
    trainer = Trainer(world_of_pool(), run)
    trainer.step(1)
    expected = trainer._add_gradients(loss_scale=8.0)
    # Code that reads a value only where that is free now takes its other branch.
    with mock.patch.object(torch.Tensor, "is_cpu", False), _Ops() as ops:
        loss = trainer._add_gradients(loss_scale=8.0)
        trainer.optimizer.step(lr=0.01)
    torch.testing.assert_close(loss, expected)
    return ops.names


@pytest.mark.parametrize(
    ("model", "keys"),
    [
        (GPT | {"dropout": 0.1}, {"dp": 2, "zero": 1, "schedule": "ZBV", "dtype": "fp16"}),
        (LLAMA, {"tp": 2, "sequence_parallel": True, "recompute": "full"}),
        (LLAMA, {"tp": 2, "fp32_residual": True, "dtype": "bf16", "flash_attention": False}),
    ],
)
def test_neither_a_step_nor_its_update_reads_a_tensor(model, keys):
    run = prepare(scenario(model, pp=2, **keys), Request())
    for names in run_on_ranks(4, _ops_of_a_later_step, run):
        assert {"mm", "_fused_adamw_"} <= names
        assert not names & _WAITS


def test_a_fault_names_the_job_that_the_device_is_at_and_not_the_hosts(monkeypatch):
    plan, passed = plan_of(micro_batches=2), 0

    def event(recording):
        index = len(recording._entries)
        return SimpleNamespace(query=lambda: index < passed if passed >= 0 else broken())

    def broken():
        raise RuntimeError("CUDA error: device-side assert triggered")

    monkeypatch.setattr(Recording, "_event", event)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    recording = Recording(torch.device("cuda", 0))
    for job in plan.jobs[0]:
        recording.mark("running", job)
    found = []
    for passed in (0, 1, 2, 4, -1):  # noqa: B007
        found.append(recording.activity(plan, (0,)).description.removeprefix("running "))
    assert found == ["0F0", "0F0", "0B0", "0B1", "0B1"]
