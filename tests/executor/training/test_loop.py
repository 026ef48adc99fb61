"""Evaluation, rehearsal, export, users' own stages, and what a run leaves in its folder."""

import math

import pytest
import torch

from pipeloom.executor.data.tokens import SeededTokens
from pipeloom.simulator import Scenario, make_plan, simulate
from pipeloom.simulator.results.run_folder import RunFolder
from tests.executor.training.runs import (
    EXAMPLE,
    GPT,
    LLAMA,
    STAGES,
    execute,
    refusal,
    resume,
    scenario,
)

_TEXT = b"The quick brown fox jumps over the lazy dog, and then naps."


def _transformers_loss(folder, seq_len):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder).eval()
    total = 0.0
    for start in range(0, len(_TEXT) - 1, seq_len):
        window = torch.tensor(list(_TEXT[start : start + seq_len + 1]))
        logits = model(window[None, :-1]).logits[0]
        total += torch.nn.functional.cross_entropy(logits, window[1:], reduction="sum").item()
    return total / (len(_TEXT) - 1)


@pytest.mark.parametrize("model", [GPT, LLAMA], ids=["gpt", "llama"])
def test_transformers_gives_an_exported_model_the_loss_that_eval_reports(model, tmp_path):
    text, run, exported = tmp_path / "text.txt", tmp_path / "run", tmp_path / "model"
    text.write_bytes(_TEXT)
    layout = scenario(model | {"vocab": 255}, pp=2, tp=2, dp=2, zero=1)
    execute(layout, steps=3, lr=0.03, data=text, out=run, export=exported)
    # The last of three batches has two windows, one of them short, so two replicas get nothing.
    result = resume(run, {"tp": 1, "dp": 3, "global_batch_size": 3}, eval=True)
    assert result["count"] == len(_TEXT) - 1 and len(result["losses"]) == 3
    assert result["loss"] == pytest.approx(_transformers_loss(exported, 8), rel=1e-5)
    assert result["perplexity"] == pytest.approx(math.exp(result["loss"]))
    assert result["loss"] < math.log(255) - 0.5 and not result["trained"]
    from_folder = execute(scenario(str(exported)), eval=True, data=text)
    assert from_folder["loss"] == pytest.approx(result["loss"], rel=1e-5)


def test_a_finished_run_exports_without_another_step(tmp_path):
    first = execute(scenario(), steps=2, out=tmp_path / "run", export=tmp_path / "at-once")
    result = resume(tmp_path / "run", {"tp": 2}, export=tmp_path / "later", out=tmp_path / "run")
    assert result["ok"] and result["losses"] == []
    files = [(tmp_path / name / "model.safetensors").read_bytes() for name in ("at-once", "later")]
    assert files[0] == files[1]
    assert RunFolder(tmp_path / "run").result() == first


def test_eval_sees_the_batch_that_training_starts_with_and_predicts_forwards_alone():
    trained = execute(scenario(pp=2), steps=1)
    assert execute(scenario(pp=2), steps=1, eval=True)["losses"] == pytest.approx(trained["losses"])
    unit_times = Scenario(pp=3, micro_batches=4)
    result = execute(unit_times, stages=f"{STAGES}:sound", eval=True, steps=9)
    assert result["predicted_step_ms"] == 4 + 3 - 1
    assert "The data ended after 4 of 9 steps." in result["notes"]


def test_a_rehearsal_needs_only_the_pipelines_ranks_and_keeps_the_plans_times(tmp_path):
    plan = make_plan(Scenario(model="gpt3-175b", pp=2, tp=8, dp=4, seq_len=8, micro_batches=1))
    result = execute(plan, rehearse=True, steps=1, out=tmp_path)
    assert (result["ranks"], result["trained"], result["losses"]) == (2, False, [])
    assert result["predicted_step_ms"] == simulate(plan).step_ms
    assert result["measured_step_ms"] >= 0.99 * result["predicted_step_ms"]
    assert "Nothing was trained" in result["notes"][0]
    assert RunFolder(tmp_path).record().kind == "rehearsal"


def test_the_folder_holds_the_plan_metrics_result_and_each_replicas_timelines(tmp_path):
    layout = scenario(pp=2, dp=2, zero=1, schedule="ZBH1")
    result = execute(layout, steps=24, out=tmp_path, checkpoint_every=5, keep_checkpoints=3)
    folder = RunFolder(tmp_path)
    assert folder.result() == result
    assert [row["loss"] for row in folder.metrics()[0]] == result["losses"]
    assert [path.name[-2:] for path in folder.checkpoints()] == ["15", "20", "24"]
    timelines = folder.timelines()
    assert [*timelines] == [*range(5, 25)]
    first, second = timelines[24]
    assert first.measured and first.jobs != second.jobs
    assert tuple(tuple(span.job for span in spans) for spans in first.jobs) == folder.plan().jobs
    assert {"grad_norm", "optimizer", "parameters"} <= {span.name for span in first.closing[0]}
    assert folder.median_timeline().step_ms == result["measured_step_ms"]


@pytest.mark.parametrize(
    ("function", "keys"),
    [
        ("sound", {"pp": 2, "dp": 3, "zero": 1, "schedule": "ZBV", "recompute": "full"}),
        ("sound", {"pp": 2, "dtype": "bf16"}),
        ("on_sequence_shards", {"pp": 2, "tp": 2, "sequence_parallel": True, "seq_len": 16}),
        ("on_tokens", {"pp": 2, "seq_len": 16}),
    ],
)
def test_own_stages_match_one_process_and_learn(function, keys):
    layout = Scenario(micro_batches=2, micro_batch_size=8, **keys)
    result = execute(layout, stages=f"{STAGES}:{function}", verify=True, steps=5, lr=0.05)
    assert result["max_grad_error"] < (1e-2 if "dtype" in keys else 1e-5)
    assert result["losses"][-1] < result["losses"][0]


@pytest.mark.parametrize(
    ("stages", "keys", "message"),
    [
        (f"{STAGES}:sound", {}, "tp 2, but no stage is sharded"),
        (EXAMPLE, {"sequence_parallel": True}, "sequence_parallel: true, but the stages do not"),
        (f"{STAGES}:of_dtensors", {}, "cannot train DTensor parameters"),
    ],
    ids=["tp", "sequence_parallel", "dtensor"],
)
def test_own_stages_that_ignore_the_plan_are_refused(stages, keys, message):
    assert message in refusal(Scenario(tp=2, **keys), stages=stages)


def test_a_run_says_that_it_slows_no_rank():
    result = execute(scenario(pp=2, slow_ranks={1: 2}), steps=1)
    assert any("slow only the prediction" in note for note in result["notes"])


def test_verification_finds_a_gradient_that_is_one_percent_off():
    result = execute(Scenario(pp=2), stages=f"{STAGES}:differs_from_one_process", verify=True)
    assert 1e-3 < result["max_grad_error"] < 1e-1
    assert not result["ok"] and not result["trained"]
    assert "The largest difference is in stage" in result["error"]


def test_seeded_tokens_cover_the_vocabulary_and_no_more():
    inputs, targets = SeededTokens(seed=0, vocab=5, seq_len=999)[0]
    assert inputs.unique().tolist() == [0, 1, 2, 3, 4]
    assert torch.equal(inputs[1:], targets[:-1])
