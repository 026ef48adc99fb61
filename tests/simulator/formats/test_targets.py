import json
import os
import subprocess

import pytest

from pipeloom.cli.main import main
from pipeloom.simulator import InputError, Scenario, load_plan, make_plan, simulate
from pipeloom.simulator.base.wording import duration
from pipeloom.simulator.formats.targets import TARGETS, export, refusal

FRAMEWORK_TARGETS = ("megatron", "torchtitan", "paddle")


def plan_of(**keys):
    return make_plan(Scenario(**{"model": "tiny", "pp": 2} | keys))


@pytest.mark.parametrize(
    ("target", "keys", "reason"),
    [
        ("megatron", {"model": None}, "needs a model"),
        ("megatron", {"schedule": "ZBV"}, "no ZBV schedule"),
        ("megatron", {"tp": 2, "tp_overlap": "paddle"}, "under the next forward"),
        ("megatron", {"schedule": "Interleaved1F1B", "p2p_overlap": False}, "more than 2 ranks"),
        ("megatron", {"schedule": "Interleaved1F1B", "micro_batches": 5}, "not a multiple of 2"),
        ("megatron", {"schedule": "Interleaved1F1B", "pp": 1}, "at least 2"),
        ("paddle", {"schedule": "Eager1F1B"}, "--paddle-version 2.6"),
        ("paddle", {"tp": 2, "tp_overlap": "paddle"}, "--paddle-version 2.6"),
        ("paddle", {"tp": 2, "tp_overlap": "best"}, "Use weight_grad"),
        *((it, {"model": "tiny-llama", "lora_rank": 4}, "lora_rank") for it in FRAMEWORK_TARGETS),
        ("megatron", {"grad_dtype": "bf16", "dtype": "fp16"}, "only beside dtype: bf16"),
        ("megatron", {"recompute": "full", "recompute_layers": [2, 1]}, "one number"),
        ("megatron", {"cp": 2, "dtype": "fp32"}, "cp only with flash_attention"),
        ("megatron", {"model": "tiny-moe", "tp": 2}, "only with sequence_parallel"),
        ("megatron", {"model": "tiny-moe", "dp": 2, "ep": 2, "ep_overlap": True}, "Interleaved"),
        ("torchtitan", {}, "differs from Llama in gated_mlp"),
        ("torchtitan", {"model": None}, "needs a model"),
        ("torchtitan", {"model": "llama3-1b"}, "tied_embeddings"),
        ("torchtitan", {"model": "deepseek-v3"}, "mtp_layers"),
        ("torchtitan", {"model": "tiny-llama", "fp8": True}, "needs a B200"),
        ("torchtitan", {"model": "tiny-llama", "dtype": "fp16"}, "dtype: fp16"),
        ("torchtitan", {"model": "tiny-llama", "cp": 2}, "Use zero: 2 or 3"),
        ("torchtitan", {"model": "qwen3-30b-a3b", "tp": 2}, "Use expert_tp: 1"),
        ("megatron", {"compile": True}, "Remove compile"),
        ("paddle", {"compile": True}, "Remove compile"),
        ("paddle", {"schedule": "ZBH1"}, "no ZBH1 schedule"),
        ("torch-csv", {"tp": 2, "tp_overlap": "best"}, "under the next forward"),
        ("slurm", {"dp": 6}, "gpus_per_node to 6"),
    ],
)
def test_what_a_target_cannot_express_is_refused_with_the_reason(target, keys, reason):
    plan = plan_of(**keys)
    assert reason in refusal(plan, target)
    with pytest.raises(InputError, match=reason):
        export(plan, target)


def test_a_torch_schedule_comes_with_a_note_to_compile():
    assert "torch.compile" in export(plan_of(compile=True), "torch-csv").notes[-1]


def test_an_unknown_target_gets_a_suggestion():
    with pytest.raises(InputError, match="Did you mean 'megatron'"):
        export(plan_of(), "megatorn")


def test_a_switch_that_the_framework_sets_is_told_with_its_price():
    keys = {"model": "llama3-8b", "pp": 4, "gpus_per_node": 1, "inter_node_gbit_s": 10}
    plan = plan_of(**keys)
    blocking = simulate(plan.scenario.replace(p2p_overlap=False))
    text, notes = export(plan, "megatron")
    assert "p2p_overlap: false" in notes[0]
    assert f"Expect {duration(blocking.step_ms)}" in notes[1]
    assert all(note in text for note in notes)
    assert export(blocking.plan, "megatron").notes == []


def test_the_slurm_script_unpacks_its_plan_and_calls_torchrun(tmp_path):
    awkward = tmp_path / "it's $(touch stray) `touch stray`\nEND_OF_PLAN.csv"
    awkward.write_text("0F0,0B0\n1F0,1B0\n")
    plan = plan_of(schedule=str(awkward), tp=2, dp=4)
    folder = tmp_path / "with space"
    folder.mkdir()
    stand_ins = {"scontrol": "echo first; echo second", "srun": 'printf "%s\\n" "$@"'}
    for name, body in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    script = export(plan, "slurm").text
    environment = {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "SLURM_JOB_ID": "7",
        "SLURM_JOB_NODELIST": "first,second",
    }
    ran = subprocess.run(
        ["bash", "-c", script, "script", "--steps", "3"],
        cwd=folder,
        env=environment,
        capture_output=True,
        text=True,
        check=True,
    )
    words = " ".join(ran.stdout.splitlines())
    assert "torchrun --nnodes 2 --nproc-per-node 8" in words
    assert "--rdzv-endpoint first:29500" in words
    assert words.endswith(f"-m pipeloom.executor run {folder}/plan-7.json --steps 3")
    assert "#SBATCH --nodes=2\n" in script
    assert "CUDA_DEVICE_MAX_CONNECTIONS" not in script
    assert [path.name for path in folder.iterdir()] == ["plan-7.json"]
    assert load_plan(folder / "plan-7.json").programs == plan.programs


@pytest.mark.parametrize("target", TARGETS)
def test_the_command_writes_to_stdout_a_file_or_json(target, tmp_path, capsys):
    def run(*more):
        with pytest.raises(SystemExit) as stop:
            main(["export", "--model", "tiny-llama", "--pp", "2", "--to", target, *more])
        assert stop.value.code == 0
        return capsys.readouterr()

    text, notes = export(plan_of(model="tiny-llama"), target)
    printed = run()
    assert printed.out == text
    assert all(note in printed.err for note in notes)
    assert run("-o", str(tmp_path / "out")).out == ""
    assert (tmp_path / "out").read_text() == text
    assert json.loads(run("--json").out) == {"target": target, "text": text, "notes": notes}


@pytest.mark.parametrize("target", ["megatron", "torchtitan", "slurm"])
def test_a_file_name_in_a_note_stays_inside_its_comment(target, tmp_path):
    framework = tmp_path / "ours\nstray.yaml"
    framework.write_text("base: foundry\n")
    text, _ = export(plan_of(model="tiny-llama", framework=str(framework)), target)
    assert not any(line.startswith("stray") for line in text.splitlines())
