import json

import pytest

from tests.simulator.formats.test_megatron_files import PP, SHAPE, SMALL, TP, write


def test_the_vocabulary_is_given_by_the_flag_that_the_error_names(pipeloom, tmp_path):
    script = write(tmp_path, f"{SHAPE} --tokenizer-model meta-llama/Llama-3.1-8B")
    assert "--vocab-size 128256" in pipeloom("simulate", script).err
    for flags, vocab in (("--vocab-size 1536", 1536), ("--approximate", 128_256)):
        result = pipeloom("simulate", script, f"{flags} --json").json
        assert result["scenario"]["model"]["vocab"] == vocab
    assert "only to a file of Megatron's" in pipeloom("simulate --model tiny --vocab-size 9").err


@pytest.mark.parametrize(
    "command",
    [
        "simulate",
        "compare",
        "plan",
        "check",
        "search --gpus 2 --schedule 1F1B",
        "size --gpus 2 --schedule 1F1B",
        "export --to megatron",
    ],
)
def test_every_commands_json_has_the_notes(pipeloom, tmp_path, command):
    script = write(tmp_path, f"{SMALL} {PP} 2 --optimizer-cpu-offload --global-batch-size 4")
    assert "offloading" in pipeloom(command, script, "--json").json["error"]
    assert "offloading" in pipeloom(command, script, "--approximate --json").json["notes"][0]


def test_a_plan_with_the_notes_opens_again(pipeloom, tmp_path):
    plan = pipeloom("plan", write(tmp_path, f"{SMALL} --lr 1"), "--json").json
    assert pipeloom("check", write(tmp_path, json.dumps(plan), "plan.json"), "--json").json["ok"]


@pytest.mark.parametrize(
    ("command", "layout"),
    [
        ("simulate --dp 8", (2, 2, 8)),
        ("simulate --pp 3", (2, 3, 2)),
        ("simulate --schedule ZBV", (2, 2, 2)),
        ("search --gpus 48 --schedule 1F1B --micro-batch-size 1 --recompute none", (2, 2, 12)),
    ],
)
def test_pipelooms_flags_override_the_script(pipeloom, tmp_path, command, layout):
    flags = f"{TP} 2 {PP} 2 --global-batch-size 48 --decoder-last-pipeline-num-layers 5"
    script = write(tmp_path, f"torchrun --nproc-per-node 8 a.py {SMALL} {flags}")
    found = pipeloom(command, script, "--json").json
    scenario = found.get("results", [found])[0]["scenario"]
    assert (scenario["tp"], scenario["pp"], scenario["dp"]) == layout
