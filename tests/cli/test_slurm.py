"""`pipeloom run --launcher slurm`, against a real Slurm."""

import json
import os
import signal

import pytest

from pipeloom.simulator import Scenario
from pipeloom.simulator.results.run_folder import RunFolder
from tests.executor.launch.commands import command, wait_until
from tests.executor.training.runs import STAGES, execute
from tests.paths import ROOT

pytestmark = pytest.mark.slurm

_TINY = "run --model tiny --seq-len 16 --launcher slurm --json --out"


def _following(slurm, folder, *words):
    env = {"SLURM_CONF": slurm.configuration, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1}
    return command(folder, "run", "--launcher", "slurm", "--json", *words, env=env)


def test_two_nodes_save_and_go_on_after_a_time_limits_warning_and_a_preemption(slurm, tmp_path):
    out = tmp_path / "it's 100%j $(touch stray)"
    folder, steps = RunFolder(out), 100
    layout = ("--pp", 2, "--micro-batches", 2, "--gpus-per-node", 1, "--model", "tiny")
    stages = ("--stages", f"{STAGES}:slow_for_two_attempts", "--steps", steps)
    with _following(slurm, tmp_path, *layout, *stages, "--out", out, "--overwrite") as run:
        run.ranks_once_training()
        job_id = slurm.call("squeue", "-h", "-o%A")
        slurm.call("scancel", "--batch", "--signal=USR1", job_id)  # What the time limit sends.
        slurm.start_now(job_id)
        warned_at = len(folder.metrics()[0])
        assert folder.checkpoints() == [folder.checkpoint_path(warned_at)]

        wait_until(lambda: len(folder.metrics()[0]) > warned_at)
        slurm.call("sbatch", "-purgent", "-N2", "--exclusive", "-o/dev/null", "--wrap=true")
        slurm.start_now(job_id)
        assert run.wait() == 0, run.err

    result = json.loads(run.out)
    assert result == folder.result() and result["job_id"] == job_id
    source = Scenario(pp=2, micro_batches=2, model="tiny", device="cpu")
    assert result["losses"] == execute(source, stages=f"{STAGES}:sound", steps=steps)["losses"]
    logged = [line.split()[1] for line in run.err.splitlines() if line.startswith("step ")]
    assert logged == [f"{step}/{steps}" for step in range(1, steps + 1)]  # None was done twice.
    assert "for attempt 3, on node[1-2]" in (out / "log.txt").read_text()
    assert folder.timelines() and "Traceback" not in run.err
    assert not (ROOT / "stray").exists()


def test_a_failed_job_gives_the_runs_own_error(slurm, tmp_path):
    with _following(slurm, tmp_path, "--stages", f"{STAGES}:raises", "--out", tmp_path) as run:
        assert run.wait() == 1
    answer = json.loads(run.out)
    assert not answer["ok"] and "ZeroDivisionError" in answer["error"]
    assert slurm.state(answer["job_id"]) == "FAILED"


def test_a_job_that_may_not_be_requeued_names_the_node_that_it_lost(slurm, tmp_path):
    words = ("--pp", 1, "--rehearse", "--steps", 10**6, "--sbatch-option=--no-requeue")
    with _following(slurm, tmp_path, *words, "--out", tmp_path / "run") as run:
        wait_until(lambda: " starts on " in run.err)
        job_id, node = slurm.call("squeue", "-h", "-o%A %N").split()
        slurm.lose(node, job_id, "no power")
        assert run.wait() == 1
    assert json.loads(run.out)["error"] == f"Slurm job {job_id} lost a node: {node} (no power)."


def test_a_waiting_job_keeps_its_folder_and_ctrl_c_cancels_it(slurm, pipeloom, tmp_path):
    out = tmp_path / "run"
    job_id = pipeloom(_TINY, out, "--detach --sbatch-option --hold").json["job_id"]
    second = pipeloom(_TINY, out)
    assert second.status == 2 and f"in use by Slurm job {job_id}" in second.err

    with _following(slurm, tmp_path, "--model", "tiny", "--out", out, "--auto-resume") as run:
        wait_until(lambda: f"job {job_id} is queued: JobHeld" in run.err)
        os.kill(run.process.pid, signal.SIGINT)
        assert run.wait() == 130
    assert json.loads(run.out)["job_id"] == job_id and slurm.state(job_id) == "CANCELLED"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--sbatch-option=--partition=nowhere", "sbatch refused: invalid partition"),
        ("--sbatch-option=--no-such-thing", "no-such-thing"),
        ("--pp 2 --dp 2 --gpus-per-node 1", "sbatch refused"),
        ("--data missing.txt", "missing.txt"),
    ],
)
def test_a_refusal_names_its_cause_and_leaves_no_job(words, cause, slurm, pipeloom, tmp_path):
    before = slurm.job_ids()
    outcome = pipeloom(_TINY, tmp_path / "run", words)
    assert outcome.status == 2 and cause in outcome.json["error"]
    assert slurm.job_ids() == before


def test_a_controller_that_does_not_answer_is_named(slurm, pipeloom, tmp_path):
    slurm.stop("slurmctld")
    outcome = pipeloom(_TINY, tmp_path / "run")
    assert outcome.status == 1 and "controller does not answer" in outcome.json["error"]
