import io
import json
import math
import socket
import subprocess
import sys

import numpy
import pytest
import torch

from pipeloom.cli.prompts import Transcript, read_prompts
from pipeloom.executor import InferencePipeline
from pipeloom.simulator import Scenario, make_plan, save_plan, simulate_inference
from tests.executor.inference.references import greedy
from tests.executor.launch.commands import command
from tests.executor.models.families import VOCAB, random_reference

ASKED = "--mode inference --model gpt2 --pp 2 --prompt-len 16 --new-tokens 4"
TINY = ("--model", "tiny", "--device", "cpu")
TEXTS = ["A long prompt", "B", "C, too"]
PROMPTS = [word for text in TEXTS for word in ("--prompt", text)]


def run(folder, *words):
    with command(folder, *words) as started:
        assert started.wait() == 0, started.err
    return started


@pytest.fixture(scope="module")
def expected():
    return InferencePipeline(Scenario(model="tiny")).generate(TEXTS, 6, top_k=5)


def transcript_of(generation):
    return "\n".join(f"{prompt}{text}\n" for prompt, text in zip(TEXTS, generation.texts))


def test_simulate_answers_in_text_and_json_and_writes_the_timeline(pipeloom, tmp_path):
    keys = {"mode": "inference", "model": "gpt2", "pp": 2, "prompt_len": 16, "new_tokens": 4}
    answer = pipeloom("simulate", ASKED, "--json --timeline", tmp_path / "timeline.json").json
    assert answer == simulate_inference(Scenario(**keys)).to_dict()
    timeline = json.loads((tmp_path / "timeline.json").read_text())
    trace = pipeloom("export --to trace", ASKED).json
    assert timeline["step_ms"] == trace["otherData"]["step_ms"] == answer["step_ms"]
    text = pipeloom("simulate", ASKED).out
    for words in ("First token", "Cache by rank", f"is {answer['best_micro_batch_size']}, at"):
        assert words in text


@pytest.mark.parametrize(
    "words",
    [
        "compare",
        "search --gpus 2",
        "overlap",
        "plan -o no",
        "profile -o no",
        "export --to slurm",
        "run",
    ],
)
def test_training_commands_refuse_inference(pipeloom, words):
    outcome = pipeloom(words, ASKED)
    assert outcome.status == 2 and "inference" in outcome.err


def test_generate_streams_what_one_process_gives(tmp_path, expected):
    words = ("generate", *TINY, *PROMPTS, "--max-new-tokens", 6, "--top-k", 5, "--stream")
    assert run(tmp_path, *words, "--pp", 2).out == transcript_of(expected)
    done = run(tmp_path, *words, "--tp", 2, "--json")
    answer = json.loads(done.out)
    assert (answer["texts"], answer["token_ids"]) == expected[:2]
    assert answer["finish_reasons"] == ["length"] * 3 and answer["prompt_tokens"] == [13, 1, 6]
    events = [json.loads(line) for line in done.err.splitlines() if line.startswith("{")]
    assert [one["token_id"] for one in events if one["prompt"] == 1] == expected.token_ids[1]


def test_generate_joins_torchrun_with_a_training_plan(tmp_path, expected):
    plan = tmp_path / "plan.json"
    save_plan(make_plan(Scenario(model="tiny", device="cpu", pp=2, schedule="ZBV")), plan)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = f"-m torch.distributed.run --nproc-per-node 2 --master-port {port}"
    words = f"-m pipeloom.executor generate {plan} --max-new-tokens 6 --top-k 5 --stream"
    line = [sys.executable, *torchrun.split(), *words.split(), *PROMPTS]
    done = subprocess.run(line, capture_output=True, timeout=200, check=False)
    assert done.returncode == 0, done.stderr
    assert done.stdout.decode().replace("\r", "\n") == transcript_of(expected).replace("\r", "\n")


def test_a_checkpoint_generates_what_its_export_does_in_transformers(tmp_path, pipeloom):
    from transformers import AutoModelForCausalLM

    out, exported, text = tmp_path / "run", tmp_path / "model", tmp_path / "text.txt"
    text.write_text("one two three " * 40)
    layout = ("--pp", 2, "--seq-len", 16, "--micro-batches", 2, "--steps", 3, "--no-profile")
    run(tmp_path, "run", *TINY, *layout, "--data", text, "--out", out, "--export", exported)
    reference = AutoModelForCausalLM.from_pretrained(exported)
    trained = greedy(reference, [list(text.encode()) for text in TEXTS], 4)
    assert trained != InferencePipeline(Scenario(model="tiny")).generate(TEXTS, 4).token_ids
    words = ("generate", *PROMPTS, "--max-new-tokens", 4, "--device", "cpu", "--json")
    for source in (("--checkpoint", out, "--pp", 3), ("--model", out, "--tp", 2)):
        assert json.loads(run(tmp_path, *words, *source).out)["token_ids"] == trained
    outcome = pipeloom("generate --prompt a --model gpt2 --checkpoint", out)
    assert outcome.status == 2 and "the checkpoint's model has layers" in outcome.err


def test_eval_reports_the_loss_and_perplexity_of_transformers(tmp_path):
    reference, folder, data = random_reference("qwen3"), tmp_path / "model", tmp_path / "data.npy"
    reference.save_pretrained(folder)
    tokens = torch.randint(VOCAB, (5 * 8 + 4,), generator=torch.Generator().manual_seed(0))
    numpy.save(data, tokens.numpy())
    layout = ("--device", "cpu", "--pp", 2, "--seq-len", 8, "--micro-batches", 4, "--no-profile")
    done = run(tmp_path, "run", "--eval", "--model", folder, *layout, "--data", data, "--json")
    windows = [tokens[None, start : start + 9] for start in range(0, len(tokens) - 1, 8)]
    with torch.no_grad():
        total = sum(reference(ids, labels=ids).loss * (ids.numel() - 1) for ids in windows)
    answer, loss = json.loads(done.out), float(total) / (len(tokens) - 1)
    assert answer["count"] == len(tokens) - 1 and answer["loss"] == pytest.approx(loss, rel=1e-5)
    assert answer["perplexity"] == pytest.approx(math.exp(loss), rel=1e-4)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--model tiny", "there are no prompts"),
        ("--model tiny --prompts-file {folder}/blank.txt", "holds no prompts"),
        ("--model tiny --prompts-file {folder}/missing.txt", "cannot be read"),
        ("--model tiny --prompts-file {folder}/bad.jsonl", "line 2: should be a string"),
        ("--model tiny --prompt=", "prompt 1 of 1 is empty"),
        ("--model tiny --prompt a --prompt " + "a" * 9000, "prompt 2 of 2 is too long"),
        ("--model tiny --prompt a\udcff", "not valid Unicode"),
        ("--model tinny --prompt a", "unknown name 'tinny'"),
        ("--prompt a", "there is no model"),
        ("--checkpoint {folder} --prompt a", "not a run's folder"),
        ("--model llama3-405b --device cpu --prompt a", "Lower --micro-batch-size"),
        ("--model tiny --prompt a --tp 3", "tp 3 does not divide"),
        ("--model tiny --prompt a --max-new-tokens 0", "max_new_tokens"),
        ("--model tiny --prompt a --top-p 1.5", "top_p"),
        ("--model tiny --prompt a --temperature -1", "temperature"),
    ],
    ids=lambda text: text[:40].encode(errors="replace").decode(),
)
def test_bad_input_is_refused_before_any_rank_starts(
    pipeloom, tmp_path, monkeypatch, words, message
):
    monkeypatch.setattr("pipeloom.executor.inference.launcher.launch", None)
    (tmp_path / "blank.txt").write_text("\n \n")
    (tmp_path / "bad.jsonl").write_text('"a"\n{"text": "b"}\n')
    outcome = pipeloom("generate --json", words.format(folder=tmp_path))
    assert outcome.status == 2 and message in outcome.json["error"]


def test_a_training_scenario_gives_its_layout_and_says_what_is_not_used():
    from pipeloom.executor.inference.resolver import GenerateOptions, resolve_generation

    keys = {"pp": 2, "schedule": "ZBV", "layer_split": [2, 2, 2, 2], "global_batch_size": 8}
    config, _, notes = resolve_generation(
        Scenario(model="tiny", **keys), GenerateOptions(prompts=["a"] * 5)
    )
    assert config.plan.placement == (0, 1) and config.plan.setup.micro_batch_size == 3
    assert notes[0] == "Only training uses schedule, global_batch_size, layer_split."


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", " one\r\n\r\ntwo\u2028\r\n"),
        ("a.json", '[" one", {"prompt": "two\u2028"}]'),
        ("a.jsonl", '" one"\n\n{"id": 2, "prompt": "two\u2028"}\n'),
    ],
)
def test_prompt_files(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert read_prompts(tmp_path / name) == [" one", "two\u2028"]


def test_a_transcript_holds_back_half_characters_and_later_prompts():
    out = io.StringIO()
    transcript = Transcript(
        out, ["1:", "2:"], lambda ids: bytes(ids).decode(errors="replace"), {0}, 4
    )
    shown = []
    for event in ((1, 120), (0, 0xC3), (0, 0xA9), (1, 0), (0, 33), (0, 33)):
        transcript.add(*event)
        shown.append(out.getvalue())
    assert shown == ["", "1:", "1:é", "1:é", "1:é!", "1:é!!\n\n2:x\n"]
