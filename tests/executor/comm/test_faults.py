"""Bad input is refused by name, and a lost rank is named with the job that waited for it."""

import errno
import os
import signal
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from pipeloom.executor import Pipeline
from pipeloom.executor.comm.faults import Activity, naming_faults
from pipeloom.executor.comm.transport import Transfer
from pipeloom.executor.launch import diagnosis
from pipeloom.executor.launch.messages import Failed, from_json, to_json
from pipeloom.executor.launch.world import RankStatus
from pipeloom.simulator import InputError, RunError, Scenario
from tests.ranks import RanksFailed, run_on_ranks
from tests.toy_stages import WIDTH, batch, mlp, plan_of, squared_error


def _refusal(plan, build_stage=mlp, **options):
    with pytest.raises(InputError) as refused:
        Pipeline(plan, build_stage, squared_error, **options)
    return str(refused.value)


def _plan_by_rank(plans):
    return _refusal(plans[dist.get_rank()])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"micro_batches": 4}, "micro_batches is 8 on rank 0, but 4 on rank 1"),
        ({"schedule": "FThenB"}, "different plans: job order"),
        ({"pp": 3}, "pp is 2 on rank 0, but 3 on rank 1"),
    ],
)
def test_different_plans_are_refused_on_every_rank(keys, message):
    plans = plan_of(pp=2), plan_of(**{"pp": 2} | keys)
    assert all(message in text for text in run_on_ranks(2, _plan_by_rank, plans))


def _bad_arguments():
    plan, pair = plan_of(pp=2), (0, "1.weight")
    other_mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("dp",))
    for message, found in {
        "needs 4 ranks (pp 2 × dp 2 × tp 1), but the world size is 2": _refusal(
            plan_of(pp=2, dp=2)
        ),
        "takes a Plan, not a Scenario": _refusal(Scenario(pp=2)),
        "not an nn.Module": _refusal(plan, lambda index: None),
        "mesh with the named axes": _refusal(plan, mesh=other_mesh),
        "recompute: selective needs the built-in": _refusal(plan_of(pp=2, recompute="selective")),
        "dtype: bf16, but stage": _refusal(plan_of(pp=2, dtype="bf16"), lambda i: mlp(i).half()),
        "Did you mean '1.weight'": _refusal(plan, tied=[[pair, (1, "1.wieght")]]),
        "there is no stage 5": _refusal(plan, tied=[[pair, (5, "1.weight")]]),
        "must be alike": _refusal(plan, tied=[[pair, (1, "3.weight")]]),
        "a list of groups": _refusal(plan, tied=[pair]),
    }.items():
        assert message in found


def test_bad_arguments_are_refused_by_name():
    run_on_ranks(2, _bad_arguments)


def test_a_process_group_must_exist():
    assert "init_process_group" in _refusal(plan_of())


def _bad_batches():
    pipeline, (inputs, targets) = Pipeline(plan_of(pp=2), mlp, squared_error), batch(8)
    own_rows = 4 + 4 * dist.get_rank()
    for message, arguments in {
        "holds no tensor": (None, targets),
        "first dimension, but it differs": (inputs, targets[:5]),
        "lists 9 micro-batches": ([inputs] * 9, [targets] * 9),
        "targets must be one too": ([inputs], targets),
        "batches of different shapes": (inputs[:own_rows], targets[:own_rows]),
    }.items():
        with pytest.raises(InputError, match=message):
            pipeline.step(*arguments)
    return float(pipeline.step(inputs, targets))


def test_a_bad_batch_is_refused_on_every_rank_and_the_next_step_runs():
    first, second = run_on_ranks(2, _bad_batches)
    assert first == second > 0


def _failing_step():
    pipeline = Pipeline(plan_of(), mlp, squared_error)
    pipeline.step(*batch(4))
    before = [parameter.grad.clone() for parameter in pipeline.parameters()]
    inputs, targets = batch(1)
    with pytest.raises(RuntimeError, match="normalized_shape") as raised:
        pipeline.step([inputs, inputs[:, :2]], [targets] * 2)
    torch.testing.assert_close([parameter.grad for parameter in pipeline.parameters()], before)
    with pytest.raises(InputError, match=r"scalar mean or \(sum, count\), not shape \[1, 6\]"):
        Pipeline(plan_of(), mlp, torch.sub).step(inputs, targets)
    return raised.value.__notes__


def test_a_stages_own_error_names_the_job_and_leaves_the_gradients():
    assert run_on_ranks(1, _failing_step) == [["Raised while rank 0 was running 0F1."]]


def _errors_of(size, function, *args):
    with pytest.raises(RanksFailed) as failed:
        run_on_ranks(size, function, *args)
    return failed.value.errors


def _signalled_in_1f2(number):
    pipeline = Pipeline(plan_of(pp=2), mlp, squared_error, timeout_s=4)
    pipeline.step(*batch(8))
    if pipeline.rank == 1:
        pipeline.stages[1].register_forward_pre_hook(
            lambda *_: os.kill(os.getpid(), number) if pipeline.micro_batch == 2 else None
        )
    pipeline.step(*batch(8))


def test_a_killed_rank_is_named():
    last_line = _errors_of(2, _signalled_in_1f2, signal.SIGKILL)[0].splitlines()[-1]
    assert "RunError: rank 0 was " in last_line
    assert last_line.endswith("but the connection to rank 1 was lost.")


def test_a_stopped_rank_is_named_with_the_job_that_waited():
    assert _errors_of(2, _signalled_in_1f2, signal.SIGSTOP)[0].endswith(
        "RunError: rank 0 was waiting in 0B2 for stage 1's gradient of micro-batch 2, "
        "but rank 1 did not answer within the timeout.\n"
    )


NCCL_OUT_OF_MEMORY = (
    f"NCCL error in: {'/long/path' * 40}/NCCLUtils.cpp:94, unhandled cuda error\n"
    "ncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\n"
    "Cuda failure 2 'out of memory'\nException raised from create at NCCLUtils.cpp:94\nframe #0"
)


def _reported(action):
    """Return the message that the supervisor gets of a rank's fault."""
    with pytest.raises(Exception) as raised:
        action()
    sent = to_json(Failed, diagnosis.failure(raised.value, RankStatus()))
    return str(from_json(Failed, sent).error)


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (dist.DistBackendError(NCCL_OUT_OF_MEMORY), "Last error: Cuda failure 2 'out of memory'"),
        (RuntimeError(NCCL_OUT_OF_MEMORY), "Last error: Cuda failure 2 'out of memory'"),
        (dist.DistBackendError("Watchdog caught collective operation timeout"), "Watchdog caught"),
        (RuntimeError("[gloo/transport/tcp/pair.cc] connect [127.0.1.1]: refused"), "127.0.1.1"),
    ],
)
def test_the_backends_own_text_is_kept(error, cause):
    fail, buffers = mock.Mock(side_effect=error), [torch.ones(1)]
    in_a_step = naming_faults("rank 0", lambda: Activity("running 0F0", (1,)))
    for action in (
        fail,
        in_a_step(fail),
        lambda: Transfer(1, buffers, fail),
        Transfer(1, buffers, lambda _: mock.Mock(wait=fail)).wait,
    ):
        message = _reported(action)
        assert cause in message and "was lost" not in message and "frame #0" not in message


def test_a_failed_transfer_names_the_job_the_peer_and_the_cause():
    fail = mock.Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory."))
    expected = "rank 0 was running 0F0, but communication with rank 3 failed: CUDA out of memory."
    with (
        pytest.raises(RunError, match=expected),
        naming_faults("rank 0", lambda: Activity("running 0F0")),
    ):
        Transfer(3, [torch.ones(1)], fail)


def test_a_full_disk_on_a_rank_is_bad_input():
    full = OSError(errno.ENOSPC, "No space left on device", "weights.bin")
    report = diagnosis.failure(full, RankStatus())
    assert isinstance(report.error, InputError) and "weights.bin" in str(report.error)


def _shape_changes_unannounced():
    class Shrinking(nn.Linear):
        rows = 2

        def forward(self, x):
            return super().forward(x[: self.rows])

    pipeline = Pipeline(plan_of(pp=2), lambda _: Shrinking(WIDTH, WIDTH), lambda y, _: y.sum())
    pipeline.step(batch(16)[0])
    Shrinking.rows = 1
    pipeline.step(batch(16)[0])


def _peers_disagree():
    pipeline = Pipeline(plan_of(pp=2, tp=2), mlp, squared_error)
    pipeline.step(*batch(8, seed=dist.get_rank() % 2))


def test_what_would_arrive_changed_is_refused_by_its_sender():
    assert "Pass strict=True" in _errors_of(2, _shape_changes_unannounced)[0]
    assert "Set scatter_gather: false" in str(_errors_of(4, _peers_disagree))
