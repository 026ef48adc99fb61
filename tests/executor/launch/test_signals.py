"""SIGTERM and SIGUSR1 save at the end of a step, and `--auto-resume` goes on from there."""

import json
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch.distributed as dist

from pipeloom.executor.checkpoints.checkpoint import find_checkpoint, verify_checkpoint
from pipeloom.executor.checkpoints.saver import Saver
from pipeloom.executor.launch.signals import StopAgreement
from pipeloom.executor.training.loop import run_on_rank
from pipeloom.executor.training.resolver import resolve_run
from pipeloom.simulator import InputError, Scenario
from pipeloom.simulator.base.errors import StoppedError
from pipeloom.simulator.results.run_folder import RunFolder
from pipeloom.simulator.spec.run_options import RunOptions
from tests.executor.launch.commands import command, is_alive
from tests.executor.training.runs import STAGES, execute, resume, scenario, world_of_pool
from tests.ranks import run_on_ranks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def _run(folder, function, *words):
    flags = ("--pp", 2, "--device", "cpu", "--steps", 10**6, "--out", folder / "run", "--json")
    return command(folder, "run", "--stages", f"{STAGES}:{function}", *flags, *words)


@pytest.mark.parametrize(
    ("send", "number"),
    [
        (lambda leader, ranks, number: os.kill(leader, number), signal.SIGUSR1),
        (lambda leader, ranks, number: os.killpg(leader, number), signal.SIGTERM),
        (lambda leader, ranks, number: os.kill(max(ranks), number), signal.SIGUSR1),
    ],
    ids=["command", "process group", "one rank"],
)
def test_a_signal_saves_the_step_and_the_run_goes_on_as_if_never_stopped(send, number, tmp_path):
    with _run(tmp_path, "sound", "--auto-resume") as run:
        ranks = run.ranks_once_training()
        send(run.process.pid, ranks, number)
        assert run.wait() == 128 + number
    assert not any(map(is_alive, ranks))
    out = tmp_path / "run"
    step = find_checkpoint(out).progress.step
    assert len(RunFolder(out).metrics()[0]) == step and RunFolder(out).result() is None
    assert f"stopped by {number.name} after step {step} of" in json.loads(run.out)["error"]

    source, flags = Scenario(pp=2, device="cpu"), {"stages": f"{STAGES}:sound", "steps": step + 2}
    resumed = execute(source, out=out, auto_resume=True, **flags)
    assert resumed["losses"] == execute(source, **flags)["losses"]


def test_a_second_signal_ends_a_step_that_would_never_end(tmp_path):
    with _run(tmp_path, "sleeps") as run:
        ranks = run.ranks_once_training()
        time.sleep(0.5)  # Into the second step.
        os.kill(run.process.pid, signal.SIGTERM)
        assert run.wait(1) is None
        os.kill(run.process.pid, signal.SIGTERM)
        assert run.wait(10) == 143
    assert not any(map(is_alive, ranks)) and not RunFolder(tmp_path / "run").checkpoints()
    assert "second signal" in run.err and "Traceback" not in run.err


def test_a_rank_that_is_behind_waits_for_the_decision_and_then_catches_up():
    behind, ahead = StopAgreement(), StopAgreement()
    assert (behind.signal_after(3), ahead.signal_after(4)) == (None, None)
    assert (behind.propose(), ahead.propose()) == (4, 5)
    with ThreadPoolExecutor(1) as thread:
        after_step_4 = thread.submit(behind.signal_after, 4)
        with pytest.raises(TimeoutError):
            after_step_4.result(0.1)
        for rank in (behind, ahead):
            rank.decide(5, signal.SIGTERM)
        assert after_step_4.result(10) is None
    assert behind.signal_after(5) == ahead.signal_after(5) == signal.SIGTERM


def _stop_while_saving(run, step):
    """The background write begins only once the rank knows that it stops."""
    world, stopping, write = world_of_pool(), threading.Event(), Saver._write
    world.stop.decide(step, signal.SIGTERM)
    signal_after = world.stop.signal_after

    def announced(after):
        if number := signal_after(after):
            assert not run.folder.checkpoints()
            dist.barrier()
            stopping.set()
        return number

    def late_write(*args):
        assert stopping.wait(60)
        write(*args)

    world.stop.signal_after = announced
    with mock.patch.object(Saver, "_write", late_write), pytest.raises(StoppedError):
        run_on_rank(world, run)
    verify_checkpoint(find_checkpoint(run.options.folder))


@pytest.mark.parametrize("step", [2, 3])
def test_a_stop_waits_for_the_save_in_flight_and_keeps_each_steps_own_state(step, tmp_path):
    source = scenario(pp=1, dp=2, zero=3)
    run = resolve_run(source, RunOptions(steps=5, checkpoint_every=2, out=tmp_path))
    run_on_ranks(2, _stop_while_saving, run, step)
    expected, folder = execute(source, steps=5)["losses"], RunFolder(tmp_path)
    for saved in range(step, 1, -1):
        assert resume(tmp_path)["losses"] == expected[saved:]
        folder.discard(folder.latest_checkpoint())
    assert not folder.checkpoints()


def test_auto_resume_can_be_repeated_wherever_an_attempt_ended(tmp_path):
    out, model = tmp_path / "run", tmp_path / "model"
    folder = RunFolder(out)

    def attempt():
        return execute(scenario(), steps=3, out=out, export=model, auto_resume=True)

    result = attempt()
    assert attempt()["losses"] == result["losses"] and folder.result() == result

    (out / "result.json").unlink()  # As after a kill during the export.
    assert attempt()["losses"] == folder.result()["losses"] == result["losses"]

    folder.discard(folder.latest_checkpoint())
    with pytest.raises(InputError, match="would replace it"):  # A finished run is kept.
        attempt()
    (out / "result.json").unlink()  # As after a kill before the first save.
    assert attempt()["losses"] == result["losses"]


def test_auto_resume_starts_from_another_run_and_then_from_its_own(tmp_path):
    expected = execute(scenario(), steps=4)["losses"]
    execute(scenario(), steps=1, out=tmp_path / "base")
    flags = {"resume": tmp_path / "base", "out": tmp_path / "run", "auto_resume": True}
    execute(scenario(), steps=2, **flags)
    result = execute(scenario(), steps=4, **flags)
    assert (result["first_step"], result["losses"]) == (2, expected[1:])
    assert len(RunFolder(tmp_path / "run").checkpoints()) == 2
