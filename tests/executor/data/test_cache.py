import os
import shutil
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pipeloom.executor.data import cache, corpus, files
from pipeloom.executor.data.sources import open_source
from pipeloom.executor.training.model_encoder import ModelEncoder
from pipeloom.simulator import InputError
from tests.executor.data.chat_model import PLAIN, write_chats, write_lines
from tests.executor.data.datasets import counted_bytes, resolved

_BYTE = {"values": np.dtype("u1")}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PIPELOOM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def _write_three(append):
    append("values", np.arange(3))
    return {}


def test_a_file_is_tokenized_once_whatever_its_name_or_the_sequence_length(tmp_path, monkeypatch):
    data = write_lines(tmp_path / "a.jsonl", [{"text": "-some words"}])
    resolved(data)
    monkeypatch.delattr(ModelEncoder, "encode")
    moved = data.rename(tmp_path / "b.jsonl")
    assert counted_bytes(resolved(moved, seq_len=5).tokens) == [b"some ", b"words"]


@pytest.mark.parametrize("is_large", [False, True])
def test_an_edit_that_keeps_the_size_and_the_mtime_is_seen(is_large, tmp_path, monkeypatch):
    if is_large:
        monkeypatch.setattr(cache, "_ALWAYS_HASHED_BYTES", 0)
        monkeypatch.setattr(cache, "_SETTLED_NS", 10**7)
    for word in ("one", "two"):
        data = write_lines(tmp_path / "a.jsonl", [{"text": f"-{word}"}])
        os.utime(data, (0, 0))
        time.sleep(0.03)
        assert counted_bytes(resolved(data).tokens) == [word.encode()]
    assert (tmp_path / "cache" / "hashes").exists() == is_large


def test_another_template_or_tokenizer_gives_other_tokens(chat_model, tmp_path):
    model, data = shutil.copytree(chat_model, tmp_path / "m"), write_chats(tmp_path / "a", [1])
    digests = [resolved(data, model, 99).settings.data_digest]
    (model / "chat_template.jinja").write_text("red" + PLAIN)
    digests.append(resolved(data, model, 99).settings.data_digest)
    file = model / "tokenizer.json"
    file.write_text(file.read_text().replace('"normalizer": null', '"normalizer": {"type": "NFD"}'))
    digests.append(resolved(data, model, 99).settings.data_digest)
    assert len(set(digests)) == 3


def test_of_several_that_start_together_one_writes():
    writers = []

    def write(append):
        writers.append(time.sleep(0.1))
        return _write_three(append)

    with ThreadPoolExecutor(4) as pool:
        entries = list(pool.map(lambda _: cache.cached("key", _BYTE, write), range(4)))
    assert len(writers) == 1
    assert [entry.arrays["values"].values.tolist() for entry in entries] == [[0, 1, 2]] * 4


def test_an_interrupted_killed_or_damaged_entry_is_written_again(folder):
    def interrupted(append):
        append("values", np.arange(2))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cache.cached("key", _BYTE, interrupted)
    [lock] = folder.iterdir()
    (killed := folder / f".{lock.stem}-0").mkdir()
    os.truncate(cache.cached("key", _BYTE, _write_three).arrays["values"].path, 1)
    assert not killed.exists()
    assert cache.cached("key", _BYTE, _write_three).arrays["values"].values.tolist() == [0, 1, 2]


def test_a_file_that_changes_while_it_is_read_is_refused(tmp_path, monkeypatch):
    data, encode = write_lines(tmp_path / "a.jsonl", [{"text": "one"}]), ModelEncoder.encode
    monkeypatch.setattr(ModelEncoder, "encode", lambda *all: data.write_text("") or encode(*all))
    with pytest.raises(InputError, match="has changed while it was read"):
        resolved(data)


def test_a_home_that_cannot_be_written_stops_no_run(tmp_path, monkeypatch):
    data = write_lines(tmp_path / "a.jsonl", [{"text": "-one"}])
    monkeypatch.delenv("PIPELOOM_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(data))
    assert counted_bytes(resolved(data).tokens) == [b"one"]


@pytest.mark.parametrize("line", ["x" * 999, f'{{"text": "{"x" * 999}"}}'], ids=["text", "jsonl"])
def test_memory_does_not_grow_with_the_file(line, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_CHUNK_CHARACTERS", 5000)
    monkeypatch.setattr(corpus, "_BATCH_CHARACTERS", 5000)
    encoder, peaks = ModelEncoder(resolved(None).plan.setup), []
    for count in (200, 3000):
        (tmp_path / "data").write_text(f"{line}\n" * count)
        tracemalloc.start()
        open_source([str(tmp_path / "data")], encoder, False, corpus.no_progress_bar)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]
