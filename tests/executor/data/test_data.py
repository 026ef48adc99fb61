import gzip
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from pipeloom.executor.data import files
from pipeloom.executor.data.batches import read_batch, sample_index
from pipeloom.simulator import InputError
from tests.executor.data.datasets import BYTES, counted_bytes, resolved, rows

_TEXT = "Größe zählt.\nAnd so does a second line.\n"
# Written by megatron-core 0.19.2's IndexedDatasetBuilder: three documents, in four sequences.
_MEGATRON = Path(__file__).parent / "megatron"


def _windows(path, vocab=256, **flags):
    [windows] = resolved(path, BYTES | {"vocab": vocab}, **flags).tokens.parts
    return windows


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
    monkeypatch.setattr(files, "_CHUNK_CHARACTERS", 5)
    (tmp_path / "text").write_text(_TEXT * 2, "utf-8")
    assert _windows(tmp_path / "text").tokens.tobytes() == _TEXT.encode() * 2


@pytest.mark.parametrize(("vocab", "dtype"), [(1000, "<u2"), (70_000, "<u4")])
def test_token_files_are_mapped_and_never_copied(vocab, dtype, tmp_path):
    values = np.arange(50_000) * 7 % vocab
    values.astype(dtype).tofile(tmp_path / "raw.bin")
    np.save(tmp_path / "rows.npy", values.reshape(100, -1))
    raw, rows = _windows(tmp_path / "raw.bin", vocab), _windows(tmp_path / "rows.npy", vocab)
    assert raw.digest == rows.digest and isinstance(raw.tokens.base, np.memmap)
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


def test_an_array_in_fortran_order_is_read_by_rows(tmp_path):
    np.save(tmp_path / "rows.npy", np.asfortranarray(np.arange(30).reshape(5, 6)))
    assert _windows(tmp_path / "rows.npy").tokens.tolist() == [*range(30)]


@pytest.mark.parametrize("name", ["uint16.bin", "int32.bin", "int32.idx", "int32"])
@pytest.mark.parametrize("vocab", [300, 70_000])
def test_megatrons_index_gives_the_type_of_its_tokens(name, vocab):
    assert _windows(_MEGATRON / name, vocab).tokens.tolist() == [n * 7 % 300 for n in range(41)]


@pytest.mark.parametrize(
    ("suffix", "change", "message"),
    [
        (".bin", lambda data: data[:-4], "has 160 bytes, but int32.idx describes 164"),
        (".idx", lambda data: data[:-9], "cut short: it should list 4 sequences"),
        (".idx", lambda data: data[:20], "not a Megatron index"),
        (".idx", lambda data: data[:17] + b"\7" + data[18:], "not one of whole numbers"),
    ],
)
def test_a_megatron_file_that_does_not_match_its_index_is_refused(
    suffix, change, message, tmp_path
):
    shutil.copytree(_MEGATRON, tmp_path, dirs_exist_ok=True)
    file = tmp_path / f"int32{suffix}"
    file.write_bytes(change(file.read_bytes()))
    with pytest.raises(InputError, match=message):
        _windows(tmp_path / "int32.bin", 300)


def test_files_of_every_kind_make_one_dataset(tmp_path):
    np.save(tmp_path / "a.npy", np.frombuffer(b"-from numpy", np.uint8))
    (tmp_path / "b.txt").write_text("-one, ")
    (tmp_path / "c.txt").write_text("two")
    (tmp_path / "d.jsonl").write_text('{"prompt": "p", "completion": "first"}')
    (tmp_path / "e.jsonl.gz").write_bytes(gzip.compress(b'{"text": "-2nd"}'))
    given = sorted(tmp_path.iterdir())
    expected = [b"from num", b"py", b"one, two", b"first", b"2nd"]
    assert counted_bytes(resolved(given).tokens) == expected
    assert counted_bytes(resolved(tmp_path / "*.*").tokens) == expected
    packed = resolved(given, pack=True).tokens
    assert counted_bytes(packed) == [*expected[:3], b"first2nd"]
    assert read_batch(packed, 0, range(4))[0].positions.shape == (4, 8)


def test_a_pipe_is_read_like_a_file():
    read, write = os.pipe()
    with os.fdopen(read), os.fdopen(write, "wb") as stream:
        stream.write(_TEXT.encode())
        stream.close()
        assert _windows(f"/dev/fd/{read}").tokens.tobytes() == _TEXT.encode()


@pytest.mark.parametrize("share", [0.001, 0.1, 0.37, 0.5, 0.999])
def test_each_window_is_either_trained_on_or_held_out(share, tmp_path):
    np.save(tmp_path / "a.npy", np.arange(31 * 8 + 1))
    data = resolved(tmp_path / "a.npy", val_share=share).data
    train, val = ([int(inputs[0]) for inputs, _ in rows(side)] for side in (data.train, data.val))
    assert sorted(train + val) == [*range(0, 31 * 8, 8)]
    assert len(val) == min(30, max(1, round(31 * share)))
