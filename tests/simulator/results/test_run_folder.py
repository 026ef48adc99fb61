import shutil

import pytest

from pipeloom.simulator import InputError
from pipeloom.simulator.results.run_folder import RunFolder, is_run_folder
from tests.paths import TESTS

_SAMPLE = TESTS / "samples" / "v1" / "run"


@pytest.fixture
def folder(tmp_path):
    return RunFolder(shutil.copytree(_SAMPLE, tmp_path / "run"))


def test_a_version_1_run_opens():
    folder = RunFolder(_SAMPLE)
    assert (folder.record().kind, folder.record().steps) == ("training", 2)
    assert [row["loss"] for row in folder.metrics()[0]] == folder.result()["losses"]
    assert folder.median_timeline().step_ms == folder.result()["measured_step_ms"]
    assert folder.plan().setup.pp == 2
    assert folder.latest_checkpoint().name == "step-000002"


def test_a_newer_run_is_refused(folder):
    (folder.path / "run.json").write_text('{"format_version": 2}')
    for read in (folder.record, folder.plan, folder.timelines):
        with pytest.raises(InputError, match="this run has format version 2"):
            read()


def test_another_folder_is_not_a_run(tmp_path):
    folder = RunFolder(tmp_path)
    assert not is_run_folder(tmp_path)
    assert (folder.metrics(), folder.result(), folder.latest_checkpoint()) == (([], 0), None, None)
    with pytest.raises(InputError, match="not a run's folder"):
        folder.record()


def test_metrics_are_followed_by_whole_lines(folder):
    _, offset = folder.metrics()
    with (folder.path / "metrics.jsonl").open("a", buffering=1) as stream:
        stream.write('{"step": 3}\n{"step"')
        rows, offset = folder.metrics(offset)
        assert rows == [{"step": 3}]
        stream.write(": 4}\n")
    assert folder.metrics(offset)[0] == [{"step": 4}]


@pytest.mark.parametrize("line", ["[]", "{}", '{"step": "3"}', "\0" * 9])
def test_a_damaged_line_of_metrics_is_named_before_anything_is_removed(folder, line):
    with (folder.path / "metrics.jsonl").open("a") as stream:
        stream.write(f"{line}\n")
    with pytest.raises(InputError, match=r"metrics\.jsonl"):
        folder.begin(folder.record(), folder.plan(), continue_after=2)
    assert folder.result() and folder.timelines()


def test_going_on_keeps_the_checkpoints_and_the_result_and_drops_later_metrics(folder):
    result = folder.result()
    folder.append_metrics({"step": 3})
    folder.begin(folder.record(), folder.plan(), continue_after=2)
    assert [row["step"] for row in folder.metrics()[0]] == [1, 2]
    assert folder.latest_checkpoint() and result and folder.result() == result


def test_a_new_run_removes_the_earlier_runs_files_and_no_others(folder):
    mine = folder.path / "checkpoints" / "mine.pt"
    mine.touch()
    folder.begin(folder.record(), folder.plan())
    assert (folder.metrics()[0], folder.checkpoints(), folder.timelines()) == ([], [], {})
    assert mine.exists()
