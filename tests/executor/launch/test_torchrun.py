"""Two torchrun agents stand for two nodes: on loopback, or in two network namespaces."""

import json
import os
import re
import signal
import socket
import sys
from contextlib import ExitStack, contextmanager
from functools import partial

import pytest

from pipeloom.executor.checkpoints.checkpoint import find_checkpoint
from pipeloom.simulator import Scenario, make_plan, save_plan
from pipeloom.simulator.results.run_folder import RunFolder
from tests.executor.launch.commands import (
    children_of,
    command,
    is_alive,
    wait_until,
)
from tests.executor.launch.namespaces import two_nodes
from tests.executor.training.runs import STAGES, execute, scenario
from tests.paths import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _torchrun(words, node=None):
    from torch.distributed.run import main

    if node:
        node.enter()
    os.chdir(ROOT)
    main(words)


def _kill_ranks(agent):
    for rank in children_of(agent.process.pid) if agent.process.is_alive() else ():
        os.kill(rank, signal.SIGKILL)


@contextmanager
def _two_agents(folder, *words, nodes=(None, None)):
    """Yield real agents. They are forked, so that only their ranks import torch."""
    env = {"GLOO_SOCKET_IFNAME": "" if nodes[0] else "lo", "OMP_NUM_THREADS": 1}
    master = nodes[0].address if nodes[0] else "127.0.0.1"
    shared = f"--nnodes 2 --master-addr {master} --master-port {_free_port()}".split()
    line = [*shared, "-m", "pipeloom.executor", "run", *words, "--json"]
    with ExitStack() as stack:
        agents = []
        for node in range(2):
            program = partial(_torchrun, node=nodes[node])
            agent = command(
                folder / f"node{node}", "--node-rank", node, *line, env=env, program=program
            )
            agents.append(stack.enter_context(agent))
            stack.callback(_kill_ranks, agents[-1])
        yield agents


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
    with _two_agents(tmp_path, *words) as agents:
        assert [agent.wait() for agent in agents] == [0, 0]
    result = json.loads(agents[0].out)
    assert agents[1].out == ""
    assert result["losses"] == pytest.approx(execute(plan, steps=3)["losses"])
    assert result["max_grad_error"] < 1e-4
    assert RunFolder(out).result() == result and RunFolder(out).latest_checkpoint()


@pytest.mark.namespaces
def test_two_nodes_on_their_own_network_train_lose_one_and_resume(tmp_path):
    out, stages = RunFolder(tmp_path / "run"), f"{STAGES}:sound"
    words = ("--stages", stages, "--pp", 2, "--device", "cpu", "--out", out.path, "--auto-resume")
    with two_nodes() as nodes:
        endless = ("--steps", 10**6, "--checkpoint-every", 20, "--timeout", 6)
        with _two_agents(tmp_path, *words, *endless, nodes=nodes) as (first, second):
            wait_until(lambda: out.checkpoints() or not first.process.is_alive())
            nodes[1].set_link("down")  # So that nothing tells the first node.
            _kill_ranks(second)
            assert first.wait() == 1
        assert re.match("rank 1 has not answered.* cut off", _errors(first.err)[0]), first.err

        nodes[1].set_link("up")
        saved = find_checkpoint(out.path).progress.step
        with _two_agents(tmp_path, *words, "--steps", saved + 3, nodes=nodes) as agents:
            assert [agent.wait() for agent in agents] == [0, 0]
    assert f"from step {saved}" in agents[0].err
    expected = execute(Scenario(pp=2, device="cpu"), stages=stages, steps=saved + 3)
    assert json.loads(agents[0].out)["losses"] == expected["losses"]


def test_a_rank_killed_on_one_node_ends_the_other(tmp_path):
    words = ("--stages", f"{STAGES}:sleeps", "--pp", 2, "--device", "cpu")
    with _two_agents(tmp_path, *words) as agents:
        wait_until(lambda: "step 1/" in agents[0].err)
        [first], [second] = (children_of(agent.process.pid) for agent in agents)
        # Rank 1 is asleep in a job, so no transfer of its own will tell it.
        os.kill(first, signal.SIGKILL)
        wait_until(lambda: not is_alive(second), seconds=10)
        assert all(agent.wait() for agent in agents)
    [message] = _errors(agents[1].err)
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


def test_a_signal_to_one_node_saves_on_both(tmp_path):
    out = tmp_path / "run"
    words = ("--stages", f"{STAGES}:sound", "--pp", 2, "--steps", 10**6, "--out", out)
    with _two_ranks(tmp_path, words, words) as (first, second):
        first.ranks_once_training()
        os.kill(second.process.pid, signal.SIGTERM)
        assert (first.wait(), second.wait()) == (143, 143)
    step = RunFolder(out).metrics()[0][-1]["step"]
    assert RunFolder(out).checkpoints() == [RunFolder(out).checkpoint_path(step)]
    for rank in (first, second):
        assert _errors(rank.err)[0].startswith(f"stopped by SIGTERM after step {step} of")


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
