"""A periodic save is written while training goes on."""

import json
import threading

import pytest
import torch
import torch.distributed as dist

from pipeloom.executor.checkpoints import writer
from pipeloom.executor.training.loop import run_on_rank
from pipeloom.executor.training.resolver import resolve_run, source_to_resume
from pipeloom.executor.training.trainer import Trainer
from pipeloom.simulator import InputError
from pipeloom.simulator.results.run_folder import RunFolder
from pipeloom.simulator.spec.run_options import RunOptions
from tests.executor.training.runs import execute, resume, saved_weights, scenario, world_of_pool
from tests.ranks import run_on_ranks

_LAYOUT = scenario(pp=1, dp=2)


def _write_during_step_4(run, fails=False):
    """The save of step 2 cannot begin until step 3 has changed the weights."""
    write, step, may_write = writer.write_sharded, Trainer.step, threading.Event()

    def slow_write(*args):
        assert may_write.wait(60)
        return write(*args)

    def step_and_release(trainer, number):
        if number == 4:
            assert not run.folder.checkpoints()
            dist.barrier()
            may_write.set()
        return step(trainer, number)

    def no_room(*_):
        raise OSError(28, "No space left on device")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writer, "write_sharded", slow_write)
        patch.setattr(Trainer, "step", step_and_release)
        if fails and dist.get_rank() == 1:
            patch.setattr(torch, "save", no_room)
        try:
            run_on_rank(world_of_pool(), run)
        except InputError as error:
            return str(error)
    return None


def _run(folder):
    flags = {"steps": 4, "checkpoint_every": 2, "no_profile": True, "out": folder}
    return resolve_run(_LAYOUT, RunOptions(**flags))


def test_a_checkpoint_holds_its_own_step_however_late_it_is_written(tmp_path):
    run = _run(tmp_path / "late")
    assert run_on_ranks(2, _write_during_step_4, run) == [None, None]
    _, last = run.folder.checkpoints()
    run.folder.discard(last)
    execute(_LAYOUT, steps=2, no_profile=True, out=tmp_path / "two")
    late, expected = saved_weights(tmp_path / "late"), saved_weights(tmp_path / "two")
    torch.testing.assert_close(late, expected, rtol=0, atol=0)


def test_a_write_that_fails_in_the_background_fails_the_run(tmp_path):
    [message] = set(run_on_ranks(2, _write_during_step_4, _run(tmp_path), fails=True))
    assert "__1_0.distcp: cannot be written: No space left" in message
    assert not list((tmp_path / "checkpoints").iterdir())


def _without_a_summary(run):
    run_on_rank(world_of_pool(), run)


def test_resuming_in_place_keeps_the_earlier_result_until_there_is_a_new_one(tmp_path):
    first, folder = execute(scenario(), steps=1, no_profile=True, out=tmp_path), RunFolder(tmp_path)
    options = RunOptions(resume=tmp_path, out=tmp_path, steps=2, no_profile=True)
    run_on_ranks(1, _without_a_summary, resolve_run(source_to_resume(options, {}), options))
    assert json.loads((tmp_path / "result.json").read_text())["losses"] == first["losses"]
    assert folder.result() is None
    resume(tmp_path, steps=3, no_profile=True, out=tmp_path)
    assert folder.result()["steps"] == 3
