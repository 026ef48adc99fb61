import json
import shutil

import pytest
import torch

from pipeloom.executor.checkpoints.checkpoint import find_checkpoint
from pipeloom.executor.models import build_stage
from pipeloom.executor.training.resolver import resolve_run
from pipeloom.simulator import InputError, Scenario, make_plan
from pipeloom.simulator.results.run_folder import RunFolder
from pipeloom.simulator.spec.run_options import RunOptions
from tests.executor.training.runs import (
    EXAMPLE,
    GPT,
    STAGES,
    execute,
    load_run_weights,
    resume,
    saved_weights,
    scenario,
)
from tests.paths import TESTS
from tests.ranks import RanksFailed

_MODEL = GPT | {"dropout": 0.1, "qkv_bias": False}
_FLAGS = {"seed": 7, "lr": 0.01, "lr_schedule": "linear", "decay_steps": 6, "clip_norm": 0.5}
_SAMPLE = TESTS / "samples" / "v1" / "run"


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    return execute(scenario(_MODEL), steps=6, out=folder, **_FLAGS), saved_weights(folder)


@pytest.fixture(scope="module")
def three_steps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("half")
    execute(scenario(_MODEL, pp=4), steps=3, out=folder, **_FLAGS)
    return folder


@pytest.fixture
def folder(three_steps, tmp_path):
    return shutil.copytree(three_steps, tmp_path / "run")


def test_three_steps_at_pp_4_and_three_at_pp_2_equal_six(uninterrupted, folder):
    expected, weights = uninterrupted
    result = resume(folder, {"pp": 2}, steps=6, out=folder, verify=True)
    assert result["first_step"] == 4 and result["max_grad_error"] < 1e-5
    assert result["losses"] == pytest.approx(expected["losses"][3:], rel=1e-5)
    torch.testing.assert_close(saved_weights(folder), weights, rtol=0, atol=1e-4)
    rows, _ = RunFolder(folder).metrics()
    assert [row["loss"] for row in rows] == pytest.approx(expected["losses"], rel=1e-5)


def test_every_step_may_have_another_layout(uninterrupted, folder):
    layouts = [
        {"pp": 2, "tp": 2, "dp": 2, "zero": 1, "schedule": "ZBV", "sequence_parallel": True},
        {"pp": 1, "tp": 1, "dp": 4, "schedule": "1F1B", "sequence_parallel": False},
        {"pp": 2, "tp": 4, "dp": 1, "zero": 0, "schedule": "Interleaved1F1B"},
    ]
    expected, weights = uninterrupted
    for step, keys in enumerate(layouts, 4):
        result = resume(folder, keys, steps=step, out=folder)
        assert result["losses"] == pytest.approx([expected["losses"][step - 1]], rel=1e-5)
    torch.testing.assert_close(saved_weights(folder), weights, rtol=0, atol=1e-4)
    assert [path.name for path in RunFolder(folder).checkpoints()] == ["step-000005", "step-000006"]


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_a_16_bit_run_goes_on_exactly(dtype, tmp_path):
    layout = scenario(_MODEL, dp=2, zero=1, dtype=dtype)
    expected = execute(layout, steps=4)
    execute(layout, steps=2, out=tmp_path)
    assert resume(tmp_path, steps=4)["grad_norms"] == expected["grad_norms"][2:]


def test_own_stages_go_on_exactly_with_their_buffers_and_dropout(tmp_path):
    layout, stages = Scenario(pp=2, micro_batch_size=4), f"{STAGES}:with_dropout_and_buffers"
    expected = execute(layout, stages=stages, steps=4, out=tmp_path / "whole", verify=True)
    execute(layout, stages=stages, steps=2, out=tmp_path / "half")
    assert (
        resume(tmp_path / "half", steps=4, checkpoint_every=9)["losses"] == expected["losses"][2:]
    )
    # Only evaluation reads the batch norm's running statistics.
    whole, half = (resume(tmp_path / name, eval=True)["loss"] for name in ("whole", "half"))
    assert whole == half


def test_own_stages_with_unique_names_resume_on_another_split(tmp_path):
    layout = Scenario(pp=4, micro_batches=2)
    expected = execute(layout, stages=EXAMPLE, steps=4)
    execute(layout, stages=EXAMPLE, steps=2, out=tmp_path)
    result = resume(tmp_path, {"pp": 2, "tp": 2}, steps=4, verify=True)
    assert result["max_grad_error"] < 1e-5
    assert result["losses"] == pytest.approx(expected["losses"][2:], rel=1e-5)


def test_own_stages_that_do_not_match_the_checkpoint_are_refused(tmp_path):
    execute(Scenario(pp=2), stages=f"{STAGES}:sound", steps=1, out=tmp_path)
    with pytest.raises(RanksFailed, match=r"does not match this model: it needs weights/stage2"):
        resume(tmp_path, {"pp": 3, "micro_batches": 8}, steps=2, out=tmp_path)
    assert RunFolder(tmp_path).result()["steps"] == 1


def test_a_new_scenario_keeps_the_batch_and_settings_unless_told_otherwise(folder):
    run = resolve_run(Scenario(model=_MODEL, pp=2), RunOptions(resume=folder, steps=4, lr=0.5))
    assert (run.plan.setup.global_batch_size, run.plan.setup.seq_len) == (4, 8)
    assert (run.settings.seed, run.settings.clip_norm, run.settings.lr) == (7, 0.5, 0.5)
    assert run.notes == ("lr is now 0.5; the earlier run had 0.01.",)


def test_resuming_without_out_leaves_the_folder_alone(folder):
    result = resume(folder, steps=4)
    assert "not saved" in result["notes"][0]
    assert find_checkpoint(folder).progress.step == 3


@pytest.mark.parametrize(
    ("source", "flags", "message"),
    [
        (scenario(_MODEL | {"hidden": 32}), {}, "hidden 32, not 16"),
        (scenario(_MODEL), {"steps": 3}, "already at step 3. --steps is the total"),
        (scenario(_MODEL), {"steps": None}, "already at step 3"),
        (scenario(_MODEL), {"stages": f"{STAGES}:sound"}, "trained the built-in model"),
    ],
)
def test_what_cannot_match_is_refused(folder, source, flags, message):
    with pytest.raises(InputError, match=message):
        resolve_run(source, RunOptions(resume=folder, **{"steps": 6} | flags))


def test_data_that_has_changed_is_refused_unless_it_is_named(tmp_path):
    text, layout = tmp_path / "text.txt", scenario(GPT | {"vocab": 256})
    text.write_text("All work and no play. " * 9)
    execute(layout, steps=1, data=text, out=tmp_path)
    text.write_text("All play and no work. " * 9)
    with pytest.raises(InputError, match="no longer gives the tokens"):
        resolve_run(layout, RunOptions(resume=tmp_path, steps=2))
    assert (
        "has changed"
        in resolve_run(layout, RunOptions(resume=tmp_path, steps=2, data=text)).notes[0]
    )


def test_a_cut_file_is_refused_before_any_rank_starts(folder):
    shard = next(RunFolder(folder).latest_checkpoint().glob("*.distcp"))
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(InputError, match=f"damaged: {shard.name} is missing or cut short"):
        find_checkpoint(folder)


@pytest.mark.parametrize("pattern", [".metadata", "*.distcp"])
def test_an_overwritten_file_is_refused(folder, pattern):
    for file in RunFolder(folder).latest_checkpoint().glob(pattern):
        file.write_bytes(b"x" * file.stat().st_size)
    with pytest.raises(InputError, match="damaged"):
        saved_weights(folder)


def test_no_save_leaves_nothing_to_resume(tmp_path):
    execute(scenario(), steps=1, out=tmp_path, no_save=True)
    with pytest.raises(InputError, match="holds no checkpoint"):
        find_checkpoint(tmp_path)


def test_weights_alone_load_on_another_layout_and_dtype(three_steps):
    plan, weights = make_plan(scenario(_MODEL, pp=3, dtype="bf16")), saved_weights(three_steps)
    stages = [build_stage(plan, index, initialize=False) for index in range(3)]
    load_run_weights(three_steps, stages)
    for stage in stages:
        for name, parameter in stage.named_parameters():
            assert torch.equal(parameter, weights[name].bfloat16())


def test_a_version_1_checkpoint_resumes():
    result = resume(_SAMPLE, steps=3, verify=True)
    assert result["first_step"] == 3 and result["ok"]
    assert result["losses"] == pytest.approx([2.153355], rel=1e-4)  # Of an uninterrupted run.


def test_a_newer_checkpoint_is_refused(folder):
    manifest = RunFolder(folder).latest_checkpoint() / "checkpoint.json"
    manifest.write_text(json.dumps({"format_version": 3}))
    with pytest.raises(InputError, match="checkpoint has format version 3"):
        find_checkpoint(folder)
