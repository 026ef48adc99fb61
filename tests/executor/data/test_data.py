import gzip
import pickle

import numpy as np
import pytest
import torch

from pipeloom.executor.data import tokens
from pipeloom.executor.data.batches import read_batch, sample_index
from pipeloom.executor.training.resolver import resolve_run
from pipeloom.simulator import InputError
from pipeloom.simulator.spec.run_options import RunOptions
from tests.executor.training.runs import GPT, scenario

_TEXT = "Größe zählt.\nAnd so does a second line.\n"


def _windows(path, vocab=256, **flags):
    return resolve_run(scenario(GPT | {"vocab": vocab}), RunOptions(data=path, **flags)).tokens


@pytest.mark.parametrize("size", [1, 2, 6, 30, 97, 1000])
def test_an_epoch_visits_every_sample_once(size):
    for epoch in range(2):
        numbers = range(epoch * size, (epoch + 1) * size)
        assert sorted(sample_index(number, size, 3) for number in numbers) == [*range(size)]


def test_a_batch_is_spread_over_a_file_of_any_size():
    size = 10**12
    assert {sample_index(number, size, 0) * 4 // size for number in range(8)} == {0, 1, 2, 3}
    assert sample_index(0, size, 0) != sample_index(0, size, 1)


@pytest.mark.parametrize(
    "content",
    [
        _TEXT.encode(),
        _TEXT.encode("utf-8-sig"),
        _TEXT.replace("\n", "\r\n").encode("utf-16"),
        gzip.compress(_TEXT.encode()),
    ],
    ids=["utf-8", "marked", "utf-16", "gzip"],
)
def test_every_byte_of_a_text_but_the_first_is_a_target_once(content, tmp_path):
    (tmp_path / "text").write_bytes(content)
    windows = _windows(tmp_path / "text")
    inputs, targets = (
        torch.cat(part) for part in zip(*map(windows.__getitem__, range(len(windows))))
    )
    counted = targets != -100
    assert bytes(targets[counted].tolist()) == _TEXT.encode()[1:]
    assert bytes(inputs[counted].tolist()) == _TEXT.encode()[:-1]


def test_a_long_text_is_tokenized_in_chunks_that_lose_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(tokens, "_CHUNK_CHARACTERS", 5)
    (tmp_path / "text").write_text(_TEXT, "utf-8")
    assert _windows(tmp_path / "text").tokens.tobytes() == _TEXT.encode()


@pytest.mark.parametrize(("vocab", "dtype"), [(1000, "<u2"), (70_000, "<u4")])
def test_token_files_are_mapped_and_never_copied(vocab, dtype, tmp_path):
    values = np.arange(50_000) * 7 % vocab
    values.astype(dtype).tofile(tmp_path / "raw.bin")
    np.save(tmp_path / "rows.npy", values.reshape(100, -1))
    raw, rows = _windows(tmp_path / "raw.bin", vocab), _windows(tmp_path / "rows.npy", vocab)
    assert raw.digest == rows.digest and isinstance(raw.tokens, np.memmap)
    sent = pickle.dumps(raw)
    assert len(sent) < 1000
    assert pickle.loads(sent)[3][0].tolist() == values[24:32].tolist()


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("absent.txt", lambda path: None, "cannot be read"),
        ("absent.bin", lambda path: None, "cannot be read"),
        ("folder", lambda path: path.mkdir(), "cannot be read"),
        ("empty.txt", lambda path: path.write_text(" \n"), "is empty"),
        ("short.txt", lambda path: path.write_text("Hello"), "5 tokens, and one sequence needs 9"),
        ("latin.txt", lambda path: path.write_bytes(b"caf\xe9 au lait"), "not Unicode"),
        ("empty.bin", lambda path: path.write_bytes(b""), "should hold raw uint16"),
        ("odd.bin", lambda path: path.write_bytes(b"abc"), "should hold raw uint16"),
        ("text.npy", lambda path: path.write_text("Hello, world"), "should hold a NumPy array"),
        ("real.npy", lambda path: np.save(path, np.ones(99)), "whole numbers, not float64"),
        ("high.npy", lambda path: np.save(path, np.arange(300)), "token 256, but .* vocab is 256"),
        ("low.npy", lambda path: np.save(path, np.arange(-1, 99)), "token -1"),
    ],
)
def test_bad_data_is_refused_before_any_rank_starts(name, write, message, tmp_path):
    write(tmp_path / name)
    with pytest.raises(InputError, match=message):
        _windows(tmp_path / name)


def test_samples_stack_in_their_own_structure():
    dataset = [(({"x": torch.ones(2)}, index), float(index)) for index in range(3)]
    (named, numbers), targets = read_batch(dataset, 0, range(3))
    assert named["x"].shape == (3, 2) and numbers.tolist() == targets.tolist()
    assert read_batch(dataset, 0, range(0))[0][0]["x"].shape == (0, 2)
