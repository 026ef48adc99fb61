import gzip
import json
import shutil

import pytest

from pipeloom.executor.training.resolver import resolve_run
from pipeloom.simulator import InputError, load_plan
from pipeloom.simulator.spec.run_options import RunOptions
from tests.executor.data.datasets import counted_bytes, resolved
from tests.paths import TESTS

_LINES = '{"prompt": "ä?", "completion": "ö"}\n{"id": 7, "text": "-a\u2028b"}\n'
_CSV = b'prompt,completion\n"Hi, you",Hello\nBye,"See\nyou"\n'


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", _LINES.encode()),
        ("A.JSONL", _LINES.strip().replace("\n", "\r\n \r\n").encode("utf-8-sig")),
        ("utf-16.jsonl", _LINES.encode("utf-16")),
        ("joined.jsonl", b"".join(f"{line}\n".encode("utf-8-sig") for line in _LINES.split("\n"))),
        ("a.jsonl.gz", gzip.compress(_LINES.encode())),
        ("a.json", _LINES.encode()),
        ("a.txt", b"\n" + _LINES.encode()),
        ("a.bin", _LINES.encode()),
        ("no-suffix", gzip.compress(_LINES.encode())),
    ],
)
def test_json_lines_read_the_same_however_they_are_saved_or_named(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    assert counted_bytes(resolved(tmp_path / name).tokens) == ["ö".encode(), "a\u2028b".encode()]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", b'[{"text": "some words"}]', "a JSON list"),
        ("a.txt", json.dumps([{"text": "some words"}], indent=1).encode(), "a JSON list"),
        ("a.txt", b'["some words", "and more"]', "a JSON list"),
        ("a.txt", json.dumps({"data": [{"text": "words"}]}, indent=1).encode(), "holds JSON"),
        ("a.txt", b'# Chats\n{"text": "some words"}\n', "line 1: not valid JSON"),
        ("a.jsonl", b'[1, 2]\n{"text": "some words"}', "line 1: should be a JSON object"),
        ("a.txt", b"{'text': 'as Python prints it'}\n", "line 1: not valid JSON"),
        ("a.txt", b'{"instruction": "a", "output": "b"}', "has 'instruction', 'output'"),
        ("a.csv.gz", gzip.compress(b"text\nsome words\n"), "holds CSV"),
        ("a.txt", _CSV, "holds a table"),
        ("a.txt", b"id;Frage;Antwort\n1;Wo?;Da\n2;Wer?;Du\n", "holds a table"),
        ("a.txt", b"Export\n \nid, q, a,\n1, Who, You,\n2, Why, So,\n3, How, Thus,\n", "a table"),
        ("a.txt", b"Who?\tYou.\nWhere?\tHere.\n", "holds a table"),
        ("a.txt", b"PAR1\x15\x04 and so on", "a Parquet file"),
        ("a.bin", b"PK\x03\x04 and so on.", "a zip archive"),
        ("a.jsonl.zst", b"\x28\xb5\x2f\xfd and so on", "zstd"),
        ("a.tar", b"a.jsonl" + bytes(99), "binary data"),
        ("a.jsonl.gz", gzip.compress(_LINES.encode())[:-9], "a damaged gzip file"),
        ("a.jsonl", b"\n", "is empty"),
    ],
)
def test_structured_data_is_never_taken_for_text(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        resolved(tmp_path / name)


@pytest.mark.parametrize(
    "text",
    [
        "Hello, world\nGoodbye, moon\n",
        "one,two\n" * 9,
        "[1] A footnote, first.\n[2] And another.\n",
        "\tAn indented line\n\tand one more\n",
        'A manual.\nIt shows\n{"text": "this"}\nas an example.\n',
    ],
)
def test_prose_is_text(text, tmp_path):
    (tmp_path / "a.txt").write_text(text)
    assert b"".join(counted_bytes(resolved(tmp_path / "a.txt").tokens)) == text.encode()[1:]


def test_raw_data_trains_on_a_table_as_it_is(tmp_path):
    (tmp_path / "a.csv").write_bytes(_CSV)
    assert b"".join(counted_bytes(resolved(tmp_path / "a.csv", raw_data=True).tokens)) == _CSV[1:]


@pytest.mark.parametrize("names_the_file", [False, True])
def test_a_released_run_on_json_lines_resumes_on_their_raw_text(names_the_file, tmp_path):
    folder, data = shutil.copytree(TESTS / "samples/v1/run", tmp_path / "run"), tmp_path / "a.jsonl"
    data.write_text('{"text": "abc"}\n' * 9)
    plan = json.loads((folder / "plan.json").read_text())
    manifest = next(folder.glob("checkpoints/*/checkpoint.json"))
    stored = json.loads(manifest.read_text())
    stored["settings"] |= {"data": str(data), "data_digest": "144-48e9c83ace99a671"}
    manifest.write_text(json.dumps(stored))
    (folder / "plan.json").write_text(json.dumps(plan).replace('"vocab": 8', '"vocab": 256'))
    options = RunOptions(resume=folder, steps=3, data=data if names_the_file else None)
    run = resolve_run(load_plan(folder / "plan.json"), options)
    assert b"".join(counted_bytes(run.tokens)) == data.read_bytes()[1:]
    assert "as plain text or raw tokens, as in the earlier run" in "".join(run.notes)
