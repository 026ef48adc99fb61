import json
from functools import partial

import pytest

from tests.executor.launch.commands import command
from tests.executor.training.runs import EXAMPLE, STAGES

_TINY = ("--model", "tiny", "--seq-len", 16, "--global-batch-size", 4, "--no-profile")


def _run(folder, *words, env=None):
    with command(folder, "run", *words, env=env) as run:
        run.wait()
    return run.process.exitcode, run.out, run.err


def test_a_run_trains_resumes_and_says_how_it_went(tmp_path):
    out, tiny = tmp_path / "run", (*_TINY, "--device", "cpu")
    status, text, log = _run(tmp_path, *tiny, "--pp", 2, "--steps", 2, "--verify", "--out", out)
    assert status == 0 and "on 2 ranks over gloo" in log and "step 2/2" in log
    for expected in ("Predicted", "Measured", "Gradients match one process", "The loss went"):
        assert expected in text
    status, text, _ = _run(
        tmp_path, "--resume", out, "--pp", 1, "--steps", 4, "--json", "--no-profile"
    )
    result = json.loads(text)
    assert status == 0 and result["backend"] == "gloo"
    assert len(result["losses"]) == len(result["grad_norms"]) == 2
    assert result["measured_step_ms"] > 0 and result["predicted_step_ms"] > 0
    status, text, _ = _run(tmp_path, "--resume", out, "--eval", "--steps", 1)
    assert status == 0 and "perplexity" in text


def test_the_example_of_own_stages_learns(tmp_path):
    words = ("--stages", EXAMPLE, "--pp", 2, "--schedule", "ZBH1", "--verify", "--json")
    result = json.loads(_run(tmp_path, *words)[1])
    assert result["max_grad_error"] < 1e-4
    assert result["losses"][-1] < 0.8 * result["losses"][0]


def test_a_rehearsal_says_that_nothing_was_trained(tmp_path):
    status, text, _ = _run(tmp_path, "--pp", 2, "--rehearse")
    assert status == 0 and "Nothing was trained" in text


def test_what_a_stage_prints_stays_out_of_the_json(tmp_path):
    status, text, log = _run(tmp_path, "--stages", f"{STAGES}:prints", "--steps", 1, "--json")
    assert status == 0 and json.loads(text)["ok"] and "noise" in log


def test_a_failed_verification_exits_with_1_and_keeps_its_figure(tmp_path):
    stages = f"{STAGES}:differs_from_one_process"
    status, text, log = _run(tmp_path, "--stages", stages, "--verify", "--json")
    assert status == 1 and json.loads(text)["max_grad_error"] > 1e-4
    assert "Error: verification failed" in log


def test_bad_input_exits_with_2(pipeloom):
    outcome = pipeloom("run --model tiny --rehearse --verify --json")
    assert outcome.status == 2 and "--verify does not go with" in outcome.json["error"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "layout",
    [
        "--pp 1 --dtype fp32",
        "--pp 2 --dtype fp32 --schedule ZBV",
        "--tp 2 --dtype bf16 --sequence-parallel",
        "--dp 2 --dtype fp16 --zero 1",
    ],
)
def test_a_run_on_gpus_matches_one_process_and_resumes(layout, tmp_path):
    out = tmp_path / "run"
    words = (*_TINY, *layout.split(), "--verify", "--json")
    run = partial(_run, tmp_path, env={"PIPELOOM_BACKEND": "nccl"})
    expected = json.loads(run(*words, "--steps", 4)[1])
    assert expected["backend"] == "nccl"
    assert expected["ok"] and expected["losses"][-1] < expected["losses"][0]
    run(*words, "--steps", 2, "--out", out, "--export", tmp_path / "model")
    resumed = json.loads(run("--resume", out, "--steps", 4, "--json")[1])
    assert resumed["losses"] == pytest.approx(expected["losses"][2:], rel=1e-3)
    assert (tmp_path / "model" / "model.safetensors").exists()
