"""A small file that would take gigabytes is refused before it is parsed."""

import gzip
import json
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeloom.cli.main import main
from pipeloom.cli.prompts import read_prompts
from pipeloom.simulator import InputError, Scenario, compare, load_plan, load_scenario, make_plan
from pipeloom.simulator.base import parser_limits, text
from pipeloom.simulator.base.documents import parse_document
from pipeloom.simulator.base.errors import LimitError
from pipeloom.simulator.base.limits import JsonLimit
from pipeloom.simulator.formats.nccl_tests import parse_nccl_tests
from pipeloom.simulator.plan.plan_file import plan_from_dict, plan_to_dict
from pipeloom.simulator.schedules.torch_csv import parse_csv


@pytest.mark.parametrize("load", [load_plan, load_scenario])
def test_a_plan_of_millions_of_empty_programs_is_never_parsed(tmp_path, monkeypatch, load):
    plan = b'{"format_version": 1, "programs": [' + b"[]," * 2_100_000 + b"[]]}"
    (tmp_path / "plan.json.gz").write_bytes(gzip.compress(plan, 1))
    monkeypatch.delattr(json, "loads")
    with pytest.raises(LimitError, match=r"plan.json.gz: .* 2,000,000 lists and objects"):
        load(tmp_path / "plan.json.gz")


@given(st.lists(st.text('[{,"\\a', min_size=3), min_size=2, max_size=6))
def test_what_json_strings_hold_does_not_count(strings):
    typed = json.dumps(strings)
    with pytest.MonkeyPatch.context() as patch:
        # Strings then span the pieces that are counted at a time.
        patch.setattr(parser_limits, "MIB", 5)
        parser_limits.check_json_size(typed, "s", JsonLimit(1, len(strings)))
        with pytest.raises(LimitError, match="values"):
            parser_limits.check_json_size(typed, "s", JsonLimit(1, len(strings) - 1))


@pytest.mark.parametrize("program", [["0F0"] * 200_000, ["0SEND_F0+" * 200_000]])
def test_a_plan_with_far_more_actions_than_jobs_is_refused_by_their_count(program):
    document = plan_to_dict(make_plan(Scenario(pp=2)))
    with pytest.raises(InputError, match="actions are more than its stages"):
        plan_from_dict(document | {"programs": [program, []]})


@pytest.mark.parametrize("key", ["programs", "overlaps", "mesh"])
def test_only_the_first_wrong_item_of_a_list_is_described(key):
    document = plan_to_dict(make_plan(Scenario(pp=2)))
    with pytest.raises(InputError, match=key) as refusal:
        plan_from_dict(document | {key: [[1] * 50] * (1 if key == "programs" else 50)})
    assert refusal.value.__context__.error_count() == 1


@pytest.mark.parametrize("form", ["{} = 1", "[{}]", "[[{}]]", "x = {{{} = 1}}"])
@pytest.mark.parametrize("part", ["a.", '"#".', "'\"' . "])
def test_a_toml_key_of_thousands_of_parts_is_never_parsed(monkeypatch, form, part):
    monkeypatch.delattr(tomllib, "loads")
    with pytest.raises(LimitError, match="nested deeper"):
        parse_document(form.format(part * 30_000 + "z"), "s.toml")


@pytest.mark.parametrize(("name", "form"), [("s.toml", "pp = {}"), ("s.yaml", "pp: {}")])
def test_a_hex_number_too_long_to_print_is_refused(name, form):
    with pytest.raises(LimitError, match="digits"):
        parse_document(form.format("0x" + "f" * 5000), name)


def test_dots_in_toml_values_and_comments_are_no_keys():
    dots = "a." * 99
    typed = f"""# {dots}\na = "\\"{dots}"\nb = '''\n{dots}'''\nc = \"\"\"\n"{dots}\"\"\"\n"""
    typed += f"d = {[1.5] * 99}\n" + "".join(f"e.k{key} = 1.5\n" for key in range(99))
    assert parse_document(typed, "s.toml") == tomllib.loads(typed)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("s.toml.gz", "a = [" + "1," * 200_000 + "]", "limit of 0.25 MiB"),
        ("s.yaml.gz", f"a: &a {'x' * 100_000}\nb: [{'*a,' * 500}]", "aliases"),
        ("s.json.gz", '{"programs": 1, "model": "' + "x" * 5_000_000 + '"}', "limit of 4 MiB"),
    ],
    ids=["toml", "yaml", "json"],
)
def test_gzip_lifts_no_limit(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(gzip.compress(content.encode(), 1))
    with pytest.raises(LimitError, match=message):
        load_scenario(tmp_path / name)


def test_files_of_countless_lines_are_refused(tmp_path):
    with pytest.raises(LimitError, match="more lines"):
        parse_csv("\n" * 200_000, "s.csv")
    with pytest.raises(LimitError, match="more rows"):
        parse_nccl_tests("1\n" * 200_000, "log")
    (tmp_path / "prompts.txt").write_text("a\n" * 1_100_000)
    with pytest.raises(LimitError, match="more lines"):
        read_prompts(tmp_path / "prompts.txt")


@pytest.mark.parametrize("name", ["s.csv.gz", "S.TSV.GZ", "s.csv"])
def test_a_schedule_csv_may_be_gzipped(tmp_path, capsys, name):
    file = tmp_path / name
    file.write_bytes(gzip.compress(b"0F0,0B0\n1F0,1B0\n"))
    jobs = [["0F0", "0B0"], ["1F0", "1B0"]]
    assert compare(Scenario(pp=2, micro_batches=1), [str(file)]).results[0].jobs == jobs
    assert make_plan(Scenario(schedule=file)).placement == (0, 1)
    with pytest.raises(SystemExit, match="0"):
        main(["check", str(file), "--json"])
    assert json.loads(capsys.readouterr().out)["ok"]


@pytest.mark.parametrize("encoding", ["utf-32", "utf-32-le", "utf-32-be", "utf-16-be"])
def test_wide_encodings_open_with_or_without_a_mark(encoding):
    assert text.decode("# é\r\npp: 2".encode(encoding), "s") == "# é\npp: 2"


def test_running_out_of_memory_is_a_message_and_status_2(monkeypatch, capsys):
    def exhaust(*_):
        raise MemoryError

    monkeypatch.setattr("pipeloom.simulator.results.comparison.resolve", exhaust)
    with pytest.raises(SystemExit, match="2"):
        main(["compare", "--pp", "2", "--json"])
    out, error = capsys.readouterr()
    assert error.startswith("Error: out of memory") and not json.loads(out)["ok"]
