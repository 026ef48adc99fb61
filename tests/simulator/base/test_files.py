import gzip
import json
import os
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeloom.simulator import InputError, Scenario, load_scenario, simulate
from pipeloom.simulator.base import text
from pipeloom.simulator.base.documents import parse_document
from pipeloom.simulator.base.storage import write_atomically, write_document
from pipeloom.simulator.schedules.torch_csv import parse_csv
from tests.strategies import mutated

EXPECTED = Scenario(pp=2, micro_batches=1000, recompute="full", model="tiny", slow_ranks={1: 1.5})
TYPED = {
    "s.yaml": "PP: '2'\nMicro-Batches: 1e3\nrecompute: Full\nmodel: tiny\nslow_ranks: {1: 1.5}\n\n",
    "s.toml": 'pp = 2\nmicro-batches = 1e3\nrecompute = "FULL"\n'
    'model = "tiny"\nslow_ranks.1 = 1.5\n',
    "S.JSON": '{"pp": 2.0,\n"micro batches": "1e3", "recompute": "full", "model": "tiny",\n'
    '"slow_ranks": {"1": "1.5"}, "dp": null, "$schema": "scenario.schema.json"}',
}


@pytest.mark.parametrize("name", TYPED)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_scenario_reads_the_same_however_it_was_saved(tmp_path, name, encoding, newline):
    (tmp_path / name).write_bytes(TYPED[name].replace("\n", newline).encode(encoding))
    assert load_scenario(tmp_path / name) == EXPECTED


@pytest.mark.parametrize(
    "typed",
    [
        "0f0;0B0;;\r\n;1F0; 1b0\r\n;;\r\n\r\n",
        'sep=;\n"0F0";"0B0"\n(1F0;1B0)OVERLAP_F_B\n',
        "0UNSHARD\t0F0\t0B0\t0REDUCE_GRAD\n1F0\t1B0",
    ],
)
def test_a_schedule_csv_reads_the_same_however_it_was_saved(tmp_path, typed):
    (tmp_path / "s.csv").write_bytes(typed.encode("utf-16"))
    assert simulate(Scenario(schedule=tmp_path / "s.csv")).jobs == [["0F0", "0B0"], ["1F0", "1B0"]]


BOMB = "a: &a [1, 1, 1, 1, 1, 1, 1, 1, 1]\n" + "".join(
    f"{new}: &{new} [{', '.join(['*' + old] * 9)}]\n"
    for old, new in zip("abcdefghij", "bcdefghijk")
)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("s.yaml", "pp: 2\npp: 4\n", 'line 2.*duplicate key "pp".*Keep one'),
        ("s.json", '{"pp": 2, "pp": 4}', "'pp' is given twice"),
        ("s.toml", "pp = 2\npp = 4\n", "line 2.*keep one"),
        ("s.yaml", "micro_batches: 2\nmicro-batches: 4\n", "'micro_batches' is given twice"),
        ("s.yaml", "pp: [2\n", "line 2: not valid YAML"),
        ("s.json", '{"pp": 2,}', "line 1: not valid JSON"),
        ("s.yaml", "", "empty"),
        ("s.toml", "\n", "empty"),
        ("s.yaml", "pp:\xa02\ndp: 2\n", r"near 'pp:\\xa02"),
        ("s.yaml", "costs:\n  forward_ms:\n", "forward_ms has no value"),
        ("s.json", r'{"model": "\ud83d"}', "not a Unicode character"),
        ("s.yaml", "- 1\n", "keys with values"),
        ("s.yaml", "memory_gib: .nan\n", "memory_gib.*finite"),
        ("s.yaml", "pp: 010\n", None),
        ("s.yaml", "pp: !!python/object/apply:len [[1]]\n", "not valid YAML"),
        ("s.yaml", BOMB, "aliases"),
        ("s.yaml", "a: &a [*a]\n", "aliases"),
        ("s.yaml", "[" * 100_000, "nested deeper"),
        ("s.json", "[" * 100_000, "nested deeper"),
        ("s.json", "[" * 40 + "]" * 40, "nested deeper"),
        ("s.toml", "a = " + "[" * 100_000, "nested deeper"),
        ("s.json", '{"pp": ' + "9" * 5000 + "}", "digits"),
        ("s.json", "[" + "1," * 3_000_000 + "1]", "larger than the limit of 4 MiB"),
        ("s.yaml", "# " + "x" * 300_000, "larger than the limit"),
        ("s.yaml", "model: caf\xe9\n".encode("latin-1"), "line 1.*UTF-8"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_what_is_unclear_or_too_large_is_refused_with_the_file(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    if message is None:  # YAML 1.1 would read this as octal.
        assert load_scenario(tmp_path / name).pp == 10
        return
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        load_scenario(tmp_path / name)


def test_the_unpacked_size_is_limited(monkeypatch):
    monkeypatch.setattr(text, "MAX_UNPACKED_BYTES", 1 << 20)
    assert text.decode(gzip.compress(b"pp: 2"), "s.gz") == "pp: 2"
    with pytest.raises(InputError, match="unpacked: larger than the limit of 1 MiB"):
        text.decode(gzip.compress(bytes(3 << 20)), "s.gz")
    with pytest.raises(InputError, match="damaged"):
        text.decode(gzip.compress(b"pp: 2")[:-5], "s.gz")


def test_a_path_counts_from_the_scenarios_folder(tmp_path):
    (tmp_path / "gpu.yaml").write_text("base: h100\nmemory_gib: 3\n")
    (tmp_path / "s.yaml").write_text("model: tiny\ndevice: gpu.yaml\n")
    assert simulate(load_scenario(tmp_path / "s.yaml")).scenario.memory_gib == 3


@pytest.mark.parametrize("name", ["s.yaml", "s.json"])
def test_a_saved_scenario_reads_back(tmp_path, name):
    write_document(tmp_path / name, EXPECTED.to_dict())
    assert load_scenario(tmp_path / name) == EXPECTED


def test_a_failed_write_leaves_the_earlier_file_whole(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    write_atomically(tmp_path / "plan.json", "earlier")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(InputError, match="No space left"):
        write_atomically(tmp_path / "plan.json", "later")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [
        ("plan.json", "earlier")
    ]


SYNTAX = st.lists(
    st.sampled_from(
        [*"[]{}:,;=-\"'&*!|>?#%\n\t \x00", "pp", "1", "1e3", "0F0", "<<", "!!int ", "(", ")"]
    ),
    max_size=14,
).map("".join)


@settings(max_examples=300)
@given(SYNTAX | st.text(max_size=20), st.sampled_from(["s.yaml", "s.json", "s.toml", "s.csv"]))
def test_any_text_is_parsed_or_refused_by_file_name(typed, name):
    try:
        (parse_csv if name == "s.csv" else parse_document)(typed, name)
    except InputError as refusal:
        assert str(refusal).startswith(name)


@given(st.binary(max_size=20))
def test_any_bytes_are_decoded_or_refused(data):
    with suppress(InputError):
        assert "\r" not in text.decode(data, "file")


WITH_MODEL = Scenario(model={"layers": 4, "hidden": 8, "heads": 2, "vocab": 9}, pp=2, tp=2, dp=2)
WITH_COSTS = Scenario(pp=2, costs={"forward_ms": [1, 2], "activation_gib": 1}, slow_links={0: 2})


@settings(max_examples=400)
@given(
    st.data(), st.sampled_from([simulate(s).scenario.to_dict() for s in (WITH_MODEL, WITH_COSTS)])
)
def test_any_scenario_is_refused_or_gives_finite_json(data, document):
    keys = data.draw(mutated(document))
    if not isinstance(keys.get("model", {}), dict):
        return  # A name would be looked up on the hub.
    with suppress(InputError):
        if (scenario := Scenario(**keys)).micro_batches in range(100):
            assert json.dumps(simulate(scenario).to_dict(remedy=False), allow_nan=False)
