"""One run at a time in a folder."""

import errno
import fcntl
import os
import signal
import sys

import pytest

from pipeloom.executor.training.folders import lock_folders, share_locks
from pipeloom.simulator import InputError
from pipeloom.simulator.spec.models.lookup import model_origin
from pipeloom.simulator.spec.run_options import RunOptions
from tests.executor.launch.commands import command, is_alive, wait_until
from tests.executor.launch.test_torchrun import _two_ranks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

_ENDLESS = ("--model", "tiny", "--seq-len", 8, "--pp", 2, "--steps", 10**6, "--no-profile")


def _is_locked(folder):
    try:
        with lock_folders(RunOptions(out=folder)):
            return False
    except InputError:
        return True


def _contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_a_second_run_is_refused_and_a_killed_one_leaves_no_lock(pipeloom, tmp_path):
    out, export, other = (tmp_path / "runs" / name for name in ("out", "export", "other"))
    (tmp_path / "link").symlink_to(out)
    words = (*_ENDLESS, "--device", "cpu", "--out", out, "--export", export)
    with command(tmp_path, "run", *words) as first:
        ranks = first.ranks_once_training()
        os.killpg(first.process.pid, signal.SIGSTOP)  # So that any change is the second run's.
        before = _contents(out.parent)
        for flags in (
            ("--out", out),
            ("--overwrite --out", out),
            ("--overwrite --out", tmp_path / "link"),
            ("--resume", out, "--out", out),
            ("--checkpoint-every 1 --resume", out),
            ("--overwrite --out", other, "--export", export),
            ("--overwrite --export", out),
        ):
            second = pipeloom("run --model tiny --steps 1 --json", *flags)
            assert second.status == 2 and "is in use by another run" in second.json["error"]
        assert _contents(out.parent) == before
        first.process.kill()
        wait_until(lambda: not any(map(is_alive, ranks)))
    wait_until(lambda: not _is_locked(out) and not _is_locked(export))


def test_a_rank_on_another_node_keeps_the_lock_until_it_is_gone(tmp_path):
    out = tmp_path / "run"
    words = (*_ENDLESS, "--out", out)
    with _two_ranks(tmp_path, words, words) as (first, second):
        first.ranks_once_training()
        os.kill(second.process.pid, signal.SIGSTOP)
        first.process.kill()
        first.wait()
        assert _is_locked(out)
    assert not _is_locked(out)


def test_a_rank_keeps_the_lock_after_its_parent_has_ended_in_order(tmp_path):
    request = RunOptions(out=tmp_path)
    rank = share_locks(request)
    with lock_folders(request):
        rank.__enter__()
    assert _is_locked(tmp_path)
    rank.__exit__(None, None, None)
    assert not _is_locked(tmp_path)


def test_a_refused_run_leaves_no_folder(pipeloom, tmp_path):
    assert pipeloom("run --pp 2 --out", tmp_path / "runs" / "a").status == 2
    assert not list(tmp_path.iterdir())


def test_out_and_export_may_be_one_folder(tmp_path):
    with lock_folders(RunOptions(out=tmp_path, export=tmp_path / ".." / tmp_path.name)):
        assert _is_locked(tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_folder_made_for_its_lock_does_not_hide_a_hub_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with lock_folders(RunOptions(export="owner/name")):
        assert model_origin("owner/name") == "hub"


def test_a_file_system_without_locks_is_noted(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    with lock_folders(RunOptions(out=tmp_path)) as [note], share_locks(RunOptions(out=tmp_path)):
        assert f"{tmp_path} has no locks" in note
