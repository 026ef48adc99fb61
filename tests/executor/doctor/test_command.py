"""`pipeloom doctor` as a whole, alone and on ranks that torchrun's variables describe."""

import json
import multiprocessing
import os
import signal
import socket
import time
from contextlib import ExitStack

import pytest
import torch.distributed as dist

from pipeloom.cli.main import main
from pipeloom.executor.doctor import checks, command, overlap, step
from tests.executor.launch.commands import PATIENCE_S, _main

FAULTS = {
    "raise": lambda: 1 / 0,
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "hang": lambda: time.sleep(PATIENCE_S),
}


def _main_with_fault(fault, *arguments):
    """Forked ranks inherit the fault, which takes the place of the check of the links."""

    def check_links(_):
        kind, rank = fault
        if kind == "fail":
            return checks.Check("links", False, "It is slow.")
        if dist.get_rank() == rank:
            FAULTS[kind]()
        return dist.barrier()

    # With a GPU, or a torch built for one, ranks would be spawned without these changes.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    command.SpawnProcess = command.ForkProcess
    if fault:
        checks.check_links = check_links
    # No test may depend on this machine's speed.
    overlap._LEAST_HIDDEN, step._MOST_FACTOR_ON_CPUS = 0, float("inf")
    _main(*arguments)


def _doctor(folder, flags, fault=None, environments=({},)):
    """Return each process's exit status, and the first one's stdout and stderr."""
    processes, context = [], multiprocessing.get_context("forkserver")
    with ExitStack() as stack:
        for index, env in enumerate(environments):
            files = folder / f"out{index}", folder / f"err{index}"
            for file in files:
                file.touch()
            words = ["doctor", "--cpu", *flags.split()]
            process = context.Process(target=_main_with_fault, args=(fault, words, files, env))
            process.start()
            stack.callback(process.kill)
            processes.append(process)
        for process in processes:
            process.join(PATIENCE_S)
    statuses = [process.exitcode for process in processes]
    return statuses, (folder / "out0").read_text(), (folder / "err0").read_text()


def _two_nodes():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    shared = {"WORLD_SIZE": 2, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1, "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    return [shared | {"RANK": rank} for rank in range(2)]


def test_two_healthy_nodes_pass_every_check(tmp_path):
    statuses, out, err = _doctor(tmp_path, "--json --seconds 600", environments=_two_nodes())
    report = json.loads(out)
    assert statuses == [0, 0], err
    assert (report["ok"], report["backend"], report["ranks"]) == (True, "gloo", 2)
    assert [check["name"] for check in report["checks"]] == [
        "versions",
        "backend",
        "links between nodes",
        *(f"gradients {layout}" for layout in ("pp", "dp", "tp", "ZeRO", "split backward")),
        "overlap between nodes",
        "step",
    ]
    assert all(check["ok"] and check["detail"] in err for check in report["checks"])


def test_one_rank_says_what_it_cannot_judge(tmp_path):
    statuses, out, _ = _doctor(tmp_path, "--ranks 1 --only overlap --only links")
    assert statuses == [0]
    assert out.splitlines()[2:] == [
        "not judged links: One rank has no links.",
        "not judged overlap: One rank has no transfers to hide.",
        "No check failed. Not judged: links, overlap.",
    ]


@pytest.mark.parametrize(
    ("fault", "under_torchrun", "cause"),
    [
        (("kill", 1), False, "rank 1 was killed by SIGKILL"),
        (("hang", 1), False, "rank 1 stalled, checking links"),
        (("raise", 1), True, "ZeroDivisionError"),
        (("kill", 0), True, "rank 0 was killed by SIGKILL"),
    ],
)
def test_a_fault_is_a_failed_check_after_the_earlier_ones(tmp_path, fault, under_torchrun, cause):
    flags = "--json --only links --only step" + " --timeout 3" * (fault[0] == "hang")
    statuses, out, _ = _doctor(tmp_path, flags, fault, _two_nodes() if under_torchrun else [{}])
    report = json.loads(out)
    assert set(statuses) == {1} and not report["ok"]
    found = [(check["name"], check["ok"]) for check in report["checks"]]
    assert found == [("versions", True), ("backend", True), ("links", False)]
    assert cause in report["checks"][-1]["detail"]
    assert report["not_run"] == ["step"]


def test_a_failed_check_is_exit_status_1_on_every_node(tmp_path):
    statuses, out, _ = _doctor(tmp_path, "--only links", ("fail", None), _two_nodes())
    assert statuses == [1, 1]
    assert out.splitlines()[2:] == ["FAILED     links: It is slow.", "Failed: links."]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--ranks 0", "at least 1"),
        ("--ranks 100000", "too many"),
        ("--timeout nan", "--timeout"),
        ("--seconds 0", "--seconds"),
        ("--only cables", "cables"),
    ],
)
def test_bad_flags_are_refused(flags, cause, capsys):
    with pytest.raises(SystemExit) as stop:
        main(["doctor", *flags.split()])
    assert stop.value.code == 2 and cause in capsys.readouterr().err
