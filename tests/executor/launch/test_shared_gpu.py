"""Two ranks on one real GPU, under both launchers."""

import json
import os
import subprocess
import sys

import pytest

from tests.executor.launch.commands import PATIENCE_S

pytestmark = pytest.mark.gpu

LAUNCHERS = {
    "own": "-m pipeloom.cli",
    "torchrun": (
        "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d "
        "--rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 -m pipeloom.executor"
    ),
}
RUN = "run --model tiny --pp 2 --seq-len 16 --dtype fp32 --steps 3 --verify --no-profile --json"


@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.parametrize(("wanted", "used"), [("", "gloo through host memory"), ("nccl", "nccl")])
def test_ranks_that_share_a_gpu_use_nccl_when_asked(launcher, wanted, used):
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    ran = subprocess.run(
        [sys.executable, *LAUNCHERS[launcher].split(), *RUN.split()],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": first_gpu, "PIPELOOM_BACKEND": wanted},
        capture_output=True,
        text=True,
        timeout=2 * PATIENCE_S,
    )
    assert ran.returncode == 0, ran.stderr
    result = json.loads(ran.stdout)
    assert result["backend"] == used and result["max_grad_error"] <= result["grad_tolerance"]
