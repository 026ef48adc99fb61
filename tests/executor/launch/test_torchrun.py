"""Two torchrun agents on loopback stand for two nodes."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest

from pipeloom.simulator import make_plan, save_plan
from pipeloom.simulator.results.run_folder import RunFolder
from tests.executor.launch.commands import (
    PATIENCE_S,
    children_of,
    command,
    is_alive,
    wait_until,
)
from tests.executor.training.runs import STAGES, execute, scenario
from tests.paths import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def _two_agents(folder, *words):
    """Yield the agents, and the files with their stdout and stderr."""
    port, agents = _free_port(), []
    files = [(folder / f"out{node}", folder / f"err{node}") for node in range(2)]
    try:
        for node, (out, err) in enumerate(files):
            torchrun = f"--nnodes 2 --node-rank {node} --master-addr 127.0.0.1 --master-port {port}"
            line = ["-m", "torch.distributed.run", *torchrun.split(), "-m", "pipeloom.executor"]
            with out.open("w") as stdout, err.open("w") as stderr:
                agent = subprocess.Popen(
                    [sys.executable, *line, "run", *map(str, words), "--json"],
                    stdout=stdout,
                    stderr=stderr,
                    cwd=ROOT,
                    env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
                )
            agents.append(agent)
        yield agents, files
    finally:
        for agent in agents:
            for rank in children_of(agent.pid) if agent.poll() is None else ():
                os.kill(rank, signal.SIGKILL)
            agent.kill()
            agent.wait()


@contextmanager
def _two_ranks(folder, *words_by_rank):
    """Yield two commands in the environment that agents would give them, which start faster."""
    shared = {"WORLD_SIZE": 2, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1, "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": _free_port()}
    first, second = (
        command(folder / str(rank), "run", "--device", "cpu", *words, env=shared | {"RANK": rank})
        for rank, words in enumerate(words_by_rank)
    )
    with first as rank_0, second as rank_1:
        yield rank_0, rank_1


def _errors(text):
    return re.findall(r"^Error: (.*)", text, re.MULTILINE)


def test_two_nodes_train_a_saved_plan_and_one_rank_answers(tmp_path):
    plan, out = make_plan(scenario(pp=2)), tmp_path / "run"
    save_plan(plan, tmp_path / "plan.json")
    words = (tmp_path / "plan.json", "--steps", 3, "--verify", "--out", out)
    with _two_agents(tmp_path, *words) as (agents, files):
        assert [agent.wait(PATIENCE_S) for agent in agents] == [0, 0]
    result = json.loads(files[0][0].read_text())
    assert files[1][0].read_text() == ""
    assert result["losses"] == pytest.approx(execute(plan, steps=3)["losses"])
    assert result["max_grad_error"] < 1e-4
    assert RunFolder(out).result() == result and RunFolder(out).latest_checkpoint()


def test_a_rank_killed_on_one_node_ends_the_other(tmp_path):
    words = ("--stages", f"{STAGES}:sleeps", "--pp", 2, "--device", "cpu")
    with _two_agents(tmp_path, *words) as (agents, files):
        wait_until(lambda: "step 1/" in files[0][1].read_text())
        [first], [second] = (children_of(agent.pid) for agent in agents)
        # Rank 1 is asleep in a job, so no transfer of its own will tell it.
        os.kill(first, signal.SIGKILL)
        wait_until(lambda: not is_alive(second), seconds=10)
        assert all(agent.wait(PATIENCE_S) for agent in agents)
    [message] = _errors(files[1][1].read_text())
    assert re.match(r"rank 0 died\. Rank 1 was .*training step", message)


@pytest.mark.parametrize(
    ("function", "blame"), [("dies", "rank 1 died"), ("stops", "rank 1 has not answered")]
)
def test_rank_0_names_a_lost_rank_and_the_job_that_waited(function, blame, tmp_path):
    words = ("--stages", f"{STAGES}:{function}", "--pp", 2, "--timeout", 3)
    with _two_ranks(tmp_path, words, words) as (first, second):
        first.ranks_once_training()
        assert (first.wait(10), second.wait(10)) == (1, -signal.SIGKILL)
    [message] = _errors(first.err)
    assert re.match(rf"{blame}.* running 1F0 .* Rank 0 was waiting (in|after) 0[FB]\d", message)


def test_a_stopped_rank_0_is_noticed_without_its_supervisor(tmp_path):
    words = ("--stages", f"{STAGES}:sound", "--pp", 2, "--timeout", 3, "--steps", 10**6)
    with _two_ranks(tmp_path, words, words) as (first, second):
        first.ranks_once_training()
        os.kill(first.process.pid, signal.SIGSTOP)
        assert (second.wait(10), first.wait(10)) == (1, -signal.SIGKILL)
    assert re.match(r"rank 0 has not answered.* Rank 1 was", _errors(second.err)[0])


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ("--pp 2", "--pp 2 --schedule FThenB", "different plans: job order"),
        ("--pp 2", "--pp 2 --seed 1", "seed is 0 on rank 0, but 1 on rank 1"),
        ("--pp 2", "--pp 2 --dp 2", r"world size of 4 \(pp 2 × dp 2 × tp 1\), but .* started 2"),
    ],
)
def test_a_mismatch_is_refused_on_every_node(first, second, message, tmp_path):
    words = (["--stages", f"{STAGES}:sound", *flags.split()] for flags in (first, second))
    with _two_ranks(tmp_path, *words) as ranks:
        assert [rank.wait() for rank in ranks] == [2, 2]
    for rank in ranks:
        assert re.search(message, _errors(rank.err)[0]) and "Traceback" not in rank.err
