import json
import random
import shutil
from collections import Counter

import pytest
import torch

from pipeloom.simulator import InputError
from tests.executor.data.chat_model import PLAIN, conversation, labelled, write_chats, write_lines
from tests.executor.data.datasets import counted_bytes, resolved, rows

_ASK, _ANSWER = {"role": "user", "content": "one?"}, {"role": "assistant", "content": "two"}
_CALL = {"type": "function", "function": {"name": "add", "arguments": '{"x": 4}'}}


def _marked(folder, tmp_path, *records):
    """Return each sequence as text, with its counted tokens in brackets."""
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    dataset = resolved(write_lines(tmp_path / "a.jsonl", records), folder, 99).tokens
    texts = []
    for inputs, targets in rows(dataset):
        last = int((targets != -100).nonzero()[-1])
        tokens = [*inputs[: last + 1].tolist(), int(targets[last])]
        words = (tokenizer.decode([token], skip_special_tokens=False) for token in tokens)
        labels = [-100, *targets.tolist()]
        text = "".join(word if label == -100 else f"[{word}]" for word, label in zip(words, labels))
        texts.append(text.replace("][", "").replace("<|start|>", "<").replace("<|end|>", ">"))
    return texts


def _with_template(chat_model, tmp_path, template):
    folder = shutil.copytree(chat_model, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(template)
    return folder


def _assert_labelled_as_transformers_does(model, tmp_path):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    dataset = resolved(write_chats(tmp_path / "a.jsonl", range(15)), model, 120).tokens
    assert len(dataset) == 15
    for number, (inputs, targets) in enumerate(rows(dataset)):
        tokens, labels = labelled(tokenizer, conversation(number))
        assert inputs[: len(tokens) - 1].tolist() == tokens[:-1]
        assert targets.tolist() == labels[1:] + [-100] * (121 - len(labels))


def test_the_assistants_turns_count_as_transformers_tokenizes_them(chat_model, tmp_path):
    _assert_labelled_as_transformers_does(chat_model, tmp_path)


@pytest.mark.hub
def test_so_they_do_with_a_published_template(tmp_path):
    _assert_labelled_as_transformers_does("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path)


def test_each_kind_of_line_counts_its_own_part(chat_model, tmp_path):
    called = {"role": "assistant", "content": None, "tool_calls": [_CALL]}
    in_parts = {"role": "Assistant", "content": [{"type": "text", "text": "red"}], "name": None}
    assert _marked(
        chat_model,
        tmp_path,
        {"prompt": "one ", "completion": "two  "},
        {"text": "one two"},
        {"text": "one<|end|>"},
        {"messages": [_ASK, called, {"role": "tool", "content": "5"}, in_parts, _ASK]},
        {"messages": [_ASK, _ANSWER | {"weight": 0}, _ASK, _ANSWER], "prompt": "unread"},
        {"prompt": [_ASK, _ANSWER, _ASK], "completion": [_ANSWER]},
        {"messages": [_ANSWER]},
    ) == [
        "one[ two  >]",
        "one[ two>]",
        "one[>]",
        "<user\none?>\n<assistant\n[add4>\n]<tool\n5>\n<assistant\n[red>\n]",
        *["<user\none?>\n<assistant\ntwo>\n<user\none?>\n<assistant\n[two>\n]"] * 2,
        "<assistant\n[two>\n]",
    ]


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (  # Only the last turn keeps its reasoning.
            "{{ m.content }}",
            "{{ m.content if loop.last else m.content.split('!')[-1] }}",
            ["S<user\n1>\n<assistant\n[why!a>\n]", "S<user\n1>\n<assistant\na>\nU[why!b>\n]"],
        ),
        (  # The generation prompt opens a block that no stored turn has.
            "assistant\n{% endif %}",
            "assistant\nthink:{% endif %}",
            ["S<user\n1>\n<assistant\n[why!a>\n]U[why!b>\n]"],
        ),
        (  # The system message moves to a user's turn that is the last message.
            "{% for m in messages %}",
            "{% for m in messages[1:] %}{{ 'S' if loop.last and m.role == 'user' else '' }}",
            ["S<user\n1>\n<assistant\n[why!a>\n]", "<user\n1>\n<assistant\nwhy!a>\nSU[why!b>\n]"],
        ),
    ],
    ids=["reasoning", "generation-prompt", "moving-system"],
)
def test_a_turn_follows_its_own_prompt_under_a_template_that_rewrites(
    old, new, expected, chat_model, tmp_path
):
    folder = _with_template(chat_model, tmp_path, PLAIN.replace(old, new))
    turns = zip(["system", *["user", "assistant"] * 2], ["s", "1", "why!a", "2", "why!b"])
    messages = [{"role": role, "content": content} for role, content in turns]
    marked = _marked(folder, tmp_path, {"messages": messages})
    short = (text.replace("<system\ns>\n", "S") for text in marked)
    assert [text.replace("<user\n2>\n<assistant\n", "U") for text in short] == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "a"', "not valid JSON"),
        ('{"text": "a"}{"text": "b"}', "not valid JSON: Extra data"),
        ('"text"', "should be a JSON object"),
        ('{"prompt": "a", "completion": null}', "needs `messages`.* but has 'prompt'"),
        ('{"prompt": "a", "completion": 4}', "`completion` should be a string, not 4"),
        ('{"text": "\\ud83d"}', "half of a character"),
        ('{"text": "caf\udce9"}', "not Unicode text"),
        ("[" * 99_999, "nested too deeply"),
        ('{"messages": []}', "should be a list of messages"),
        ('{"messages": [{"from": "human", "value": "a"}]}', "message 1 should have a `role`"),
        ('{"messages": [{"role": "asistant", "content": "a"}]}', "Did you mean 'assistant'"),
        ('{"messages": [{"role": "user"}]}', "`content` of message 1 should be text"),
        ('{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "should be text"),
        ('{"messages": [{"role": "assistant", "tool_calls": [{}]}]}', "has no `name`"),
    ],
    ids=lambda text: text[:30].encode(errors="replace").decode(),
)
def test_a_bad_line_is_refused_with_its_file_and_number(line, message, chat_model, tmp_path):
    good, bad = write_lines(tmp_path / "a.jsonl", [{"text": "fine"}]), tmp_path / "b.jsonl"
    bad.write_text(f'{{"text": "fine"}}\n\n{line}\n', errors="surrogateescape")
    with pytest.raises(InputError, match=f"b.jsonl, line 3: .*{message}"):
        resolved([good, bad], chat_model)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('No tools.') }}", "line 1: the chat template refuses .*: No tools.$"),
        (
            PLAIN.replace("m.tool_calls or ", ""),
            "line 1: .* leaves out the tool_calls of message 2",
        ),
        ("", "has no chat template"),
    ],
)
def test_what_a_template_cannot_render_is_refused(template, message, chat_model, tmp_path):
    record = {"messages": [_ASK, _ANSWER | {"tool_calls": [_CALL]}]}
    with pytest.raises(InputError, match=message):
        _marked(_with_template(chat_model, tmp_path, template), tmp_path, record)


def test_long_samples_are_cut_split_or_dropped_and_counted(tmp_path):
    records = [
        {"prompt": "1234", "completion": "fits!"},
        {"prompt": "12345678", "completion": "cut"},
        {"prompt": "123456789", "completion": "dropped"},
        {"text": "-split in three parts"},
        {"text": " "},
    ]
    data = resolved(write_lines(tmp_path / "a.jsonl", records)).data
    assert counted_bytes(data.train) == [b"fits!", b"c", b"split in", b" three p", b"arts"]
    counts = {"sequences": 5, "samples": 3, "cut": 1, "split": 1, "dropped": 2, "rewritten": 0}
    assert data.report.to_dict() == counts | {"fill": 0.9}
    assert data.report.example == (("1234", False), ("fits!", True))
    with pytest.raises(InputError, match=r"all 1 samples were dropped.* Raise seq_len"):
        resolved(write_lines(tmp_path / "b.jsonl", records[2:3]))


def test_packing_keeps_every_sample_whole_and_fills_the_sequences(tmp_path, monkeypatch):
    monkeypatch.setattr("pipeloom.executor.data.packing._BLOCK", 170)
    lengths = random.Random(0).choices(range(1, 30), k=500)
    records = [{"prompt": f"{n}:", "completion": "x" * size} for n, size in enumerate(lengths)]
    run = resolved(write_lines(tmp_path / "a.jsonl", records), seq_len=61, pack=True)
    found = Counter()
    for (tokens, positions), targets in rows(run.tokens):
        starts = (positions == 0).nonzero().flatten().tolist()[1:]
        for own, places, aims in zip(
            *(t.tensor_split(starts) for t in (tokens, positions, targets))
        ):
            assert places.equal(torch.arange(len(own)))
            if completion := bytes(aims[aims != -100].tolist()).decode():
                prompt = bytes(own[: len(own) + 1 - len(completion)].tolist()).decode()
                found[json.dumps({"prompt": prompt, "completion": completion})] += 1
    assert found == Counter(map(json.dumps, records))
    assert run.data.report.fill > 0.95


@pytest.mark.parametrize("pack", [False, True])
def test_a_held_out_line_is_never_trained_on(pack, tmp_path):
    records = [{"text": letter * 20} for letter in "abcdefghijABCDEFGHIJ"]
    data = resolved(write_lines(tmp_path / "a.jsonl", records), val_share=0.2, pack=pack).data
    train, val = (Counter(b"".join(counted_bytes(side))) for side in (data.train, data.val))
    assert (len(train), len(val), len(train + val)) == (16, 4, 20)
    assert {*train.values(), *val.values()} == {19}
