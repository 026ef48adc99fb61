import json
import re

import pytest
import torch

from pipeloom.cli.main import main
from tests.executor.data.chat_model import conversation, write_lines
from tests.executor.launch.commands import command


def _run(folder, *words):
    with command(folder, *words) as started:
        assert started.wait() == 0, started.err
    return json.loads(started.out), started.err


def test_from_chat_files_to_an_answer_that_transformers_gives_too(chat_model, tmp_path):
    import transformers

    asked_oddly = [{"role": "user", "content": "[red]\x1b[2J"}, conversation(1)[1]]
    first = write_lines(tmp_path / "a.jsonl", [{"messages": asked_oddly}, {"text": ""}])
    second = write_lines(tmp_path / "b.jsonl", [{"prompt": "red ", "completion": "one"}] * 3)
    layout = ("--device", "cpu", "--pp", 2)
    result, log = _run(
        tmp_path,
        *("run", "--model", chat_model, *layout, "--seq-len", 50, "--steps", 2, "--no-profile"),
        *("--data", first, "--data", second, "--val-data", second, "--betas", "0.8, 0.9"),
        *("--export", tmp_path / "tuned", "--json"),
    )
    assert "Tokenizing: 100% of" in log
    assert re.search("4 samples in 4 sequences .* 0 cut to seq_len, 1 dropped", log)
    assert "[red]\\x1b[2J<|end|>\n<|start|>assistant\n[[green Größe blue one<|end|>\n]]" in log
    assert re.search(r"step 2/2 .* val loss .* tokens/s  MFU [\d.]+%  0:00:00 left", log)
    assert result["data"]["dropped"] == 1 and result["val_data"]["samples"] == 3
    assert result["tokens_per_s"] == pytest.approx(8 * 50 / result["measured_step_ms"] * 1000)

    words = ("--chat", "--system", "Be brief.", "--prompt", "red 0?", "--max-new-tokens", 5)
    answer, _ = _run(tmp_path, "generate", "--model", tmp_path / "tuned", *layout, *words, "--json")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "tuned")
    asked = tokenizer.apply_chat_template(
        conversation(0)[:2], add_generation_prompt=True, return_dict=False
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    expected = model.generate(torch.tensor([asked]), max_new_tokens=5, do_sample=False)
    assert answer["token_ids"] == expected[:, len(asked) :].tolist()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run --betas 0.9", "--betas: should be two numbers"),
        ("run --betas 0.9,1", "--betas: should be less than 1"),
        ("run --val-share 5", "--val-share: should be less than 1"),
        ("run --val-share 0.1 --val-data a", "--val-share does not go with --val-data"),
        ("run --eval --val-every 2", "--val-every does not go with --eval"),
        ("run --tensorboard", "--tensorboard needs --out"),
        ("generate --prompt a --chat", "has no chat template"),
        ("generate --prompt a --system b", "--system needs --chat"),
    ],
)
def test_a_bad_flag_is_refused_by_name(words, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([*words.split(), "--model", "tiny"])
    assert message in capsys.readouterr().err
