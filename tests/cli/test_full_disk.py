"""A full disk exits with 2, names the file, and costs nothing that was stored before."""

import shutil
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import pytest

from pipeloom.cli.streams import copy_of_stdout
from pipeloom.executor.models import build_whole, export_model
from pipeloom.executor.training.loop import run_on_rank
from pipeloom.executor.training.resolver import resolve_run, source_to_resume
from pipeloom.simulator import InputError, make_plan
from pipeloom.simulator.base.errors import DiskFullError
from pipeloom.simulator.base.storage import write_atomically
from pipeloom.simulator.results.run_folder import RunFolder
from pipeloom.simulator.spec.run_options import RunOptions
from tests.executor.training.runs import resume, scenario, world_of_pool
from tests.full_disk import files_limited_to
from tests.paths import TESTS
from tests.ranks import run_on_ranks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full and prlimit")

_FULL = Path("/dev/full")
_NO_SPACE = "cannot be written: No space left on device."


@pytest.fixture
def folder(tmp_path):
    sample = TESTS / "samples" / "v2" / "run"
    return RunFolder(shutil.copytree(sample, tmp_path / "run"))


def _contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize(
    "words",
    [
        "--version",
        "simulate --help",
        "schema",
        "simulate --pp 2",
        "simulate --pp 2 --json",
        "compare --pp 2 --json",
        "export --pp 2 --to trace",
    ],
)
def test_a_full_stdout_is_named(pipeloom, words):
    with _FULL.open("w") as full, redirect_stdout(full):
        outcome = pipeloom(words)
    assert outcome.status == 2 and outcome.err.endswith(f"Error: stdout: {_NO_SPACE}\n")


def test_the_status_is_2_when_not_even_the_message_can_be_written(pipeloom):
    with _FULL.open("w") as full, redirect_stderr(full):
        assert pipeloom("simulate --pp 0").status == 2
    with _FULL.open("w") as full:  # Python's own flush at exit would make it 120.
        line = [sys.executable, "-m", "pipeloom.cli", "simulate", "--pp", "2", "--json"]
        assert subprocess.run(line, stdout=full, stderr=full, timeout=120).returncode == 2


@pytest.mark.parametrize("words", ["plan --pp 2 -o", "export --pp 2 --to trace -o"])
def test_an_output_file_is_named_and_the_earlier_one_stays(pipeloom, words, tmp_path):
    assert f"/dev/full: {_NO_SPACE}" in pipeloom(words, _FULL).err
    file = tmp_path / "earlier.json"
    file.write_text("{}")
    with files_limited_to(100):
        outcome = pipeloom(words, file)
    assert outcome.status == 2 and f"{file}: cannot be written" in outcome.err
    assert _contents(tmp_path) == {file: b"{}"}


def test_a_download_is_named(pipeloom, monkeypatch):
    def download(*_):
        with _FULL.open("wb", buffering=0) as full:
            full.write(b"{}")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    outcome = pipeloom("simulate --model owner/name")
    assert (
        outcome.status == 2 and f"config.json in the Hugging Face cache: {_NO_SPACE}" in outcome.err
    )


def test_the_stdout_that_rank_0_keeps_for_generated_text_is_named():
    refused = pytest.raises(DiskFullError, match=f"stdout: {_NO_SPACE}")
    with _FULL.open("w") as full, redirect_stdout(full), copy_of_stdout() as copy, refused:
        print("text", file=copy, flush=True)


def test_a_replaced_file_keeps_its_permissions_and_may_have_the_longest_name(tmp_path):
    file = tmp_path / ("x" * 255)
    file.touch(0o600)
    write_atomically(file, "new")
    assert file.read_text() == "new" and file.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("continue_after", [None, 2])
def test_a_run_that_cannot_begin_leaves_the_earlier_one_whole(folder, continue_after):
    record, plan, before = folder.record(), folder.plan(), _contents(folder.path)
    with pytest.raises(DiskFullError, match=r"plan\.json: cannot be"), files_limited_to(100):
        folder.begin(record, plan, continue_after)
    assert _contents(folder.path) == before


def test_half_a_line_of_metrics_does_not_stop_the_next_run(folder):
    size = (folder.path / "metrics.jsonl").stat().st_size
    with pytest.raises(DiskFullError, match=r"metrics\.jsonl: cannot"), files_limited_to(size + 5):
        folder.append_metrics({"step": 3})
    resume(folder.path, steps=3, out=folder.path)
    assert [row["step"] for row in folder.metrics()[0]] == [1, 2, 3]


def _run_with_little_room(run, sizes):
    world = world_of_pool()
    with pytest.raises(DiskFullError) as refused, files_limited_to(sizes[world.rank]):
        run_on_rank(world, run)
    return str(refused.value)


@pytest.mark.parametrize(("sizes", "rank"), [((20_000, 10**6), 0), ((10**6, 5_000), 1)])
def test_a_checkpoint_that_does_not_fit_is_named_and_the_last_one_stays(folder, sizes, rank):
    before = _contents(folder.path / "checkpoints")
    request = RunOptions(resume=folder.path, out=folder.path, steps=3, keep_checkpoints=1)
    run = resolve_run(source_to_resume(request, {}), request)
    [message] = set(run_on_ranks(2, _run_with_little_room, run, sizes))
    assert f"__{rank}_0.distcp: cannot be written" in message
    assert _contents(folder.path / "checkpoints") == before


def test_an_export_that_does_not_fit_leaves_the_earlier_one(tmp_path):
    plan = make_plan(scenario())
    weights = dict(build_whole(plan).named_parameters())
    export_model(plan.setup, weights.__getitem__, tmp_path)
    before = _contents(tmp_path)
    with pytest.raises(InputError, match=r"safetensors: cannot be"), files_limited_to(2000):
        export_model(plan.setup, weights.__getitem__, tmp_path)
    assert _contents(tmp_path) == before
