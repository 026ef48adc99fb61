"""`pipeloom run` on ranks that it starts itself, and what it does when one of them goes wrong."""

import json
import os
import re
import signal
import sys
import threading

import pytest
import torch
import torch.distributed as dist

from pipeloom.executor.checkpoints.checkpoint import find_checkpoint
from pipeloom.executor.launch import launch
from pipeloom.simulator import InputError, Scenario
from tests.executor.launch.commands import command, is_alive, wait_until
from tests.executor.training.runs import STAGES, execute, resume

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def _run(folder, function, *words):
    stages = f"{STAGES}:{function}"
    return command(folder, "run", "--stages", stages, "--pp", 2, "--device", "cpu", *words)


def _only_error(run):
    assert "Traceback" not in run.err
    progress = ("Training", "The backend is gloo", "step ")
    [line] = [line for line in run.err.splitlines() if not line.startswith(progress)]
    return line


@pytest.mark.parametrize(
    ("function", "timeout_s", "blame"),
    [
        ("dies", 300, "rank 1 was killed by SIGKILL; it was last seen running 1F0"),
        ("stops", 3, "rank 1 has not answered within .* 3 s; it was last seen running 1F0"),
        ("sleeps", 3, "rank 1 stalled, running 1F0"),
    ],
)
def test_every_rank_ends_with_one_message(function, timeout_s, blame, tmp_path):
    with _run(tmp_path, function, "--timeout", timeout_s, "--json") as run:
        ranks = run.ranks_once_training()
        assert run.wait(10) == 1
    assert len(ranks) == 2 and not any(map(is_alive, ranks))
    message = _only_error(run)
    assert re.match(f"Error: {blame} while training step 2", message)
    assert re.search(r"Rank 0 was waiting (in|after) 0[FB]\d", message)
    assert json.loads(run.out) == {"ok": False, "error": message.removeprefix("Error: ")}


def test_a_stages_exception_is_one_line_with_its_job_and_its_place(tmp_path):
    with _run(tmp_path, "raises", "--out", tmp_path / "run") as run:
        assert run.wait() == 1
    expected = r"rank 1 failed, running 1F0 .* step 2: ZeroDivisionError: .*stages.py, line \d+"
    assert re.search(expected, _only_error(run))
    assert re.search(expected, (tmp_path / "run" / "failure.txt").read_text())


@pytest.mark.parametrize(
    ("send", "number", "status"),
    [
        (os.killpg, signal.SIGINT, 130),
        (os.kill, signal.SIGTERM, 143),
        (os.kill, signal.SIGKILL, -9),
    ],
    ids=["ctrl-c", "sigterm", "sigkill"],
)
def test_no_rank_outlives_the_command(send, number, status, tmp_path):
    with _run(tmp_path, "sleeps") as run:
        ranks = run.ranks_once_training()
        os.kill(ranks[0], signal.SIGSTOP)
        send(run.process.pid, number)
        assert run.wait(10) == status
    wait_until(lambda: not any(map(is_alive, ranks)), seconds=10)
    assert "Traceback" not in run.err


def test_a_kill_during_a_save_leaves_the_last_checkpoint_whole(tmp_path):
    out = tmp_path / "run"
    with _run(tmp_path, "dies_in_second_save", "--out", out, "--checkpoint-every", 2) as run:
        assert run.wait() == 1
    assert (out / "checkpoints" / ".unfinished").exists()
    assert find_checkpoint(out).progress.step == 2
    sound = f"{STAGES}:sound"
    expected = execute(Scenario(pp=2, device="cpu"), stages=sound)["losses"]
    assert resume(out, stages=sound, out=out)["losses"] == expected[2:]
    metrics = (out / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in metrics] == [*range(1, 11)]


def _sum_ranks(world, offset) -> tuple[int, str, int]:
    total = torch.tensor([world.rank + offset])
    dist.all_reduce(total)
    world.report(world.rank)
    return total.item(), str(world.backend), os.sched_getscheduler(0)


def test_a_process_with_threads_starts_fresh_ranks():
    events, done = [], threading.Event()
    threading.Thread(target=done.wait).start()
    try:
        value = launch(_sum_ranks, (10,), mesh=[("dp", 2)], cpu_only=True, on_event=events.append)
    finally:
        done.set()
    assert value == (21, "gloo", os.SCHED_BATCH)
    assert sorted(events) == [0, 1]


def test_more_ranks_than_a_machine_takes_are_refused():
    with pytest.raises(InputError, match=r"too many for this machine.*torchrun"):
        launch(_sum_ranks, (0,), mesh=[("pp", 512), ("dp", 512)])
