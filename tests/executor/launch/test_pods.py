"""Runs the exported pods' command as a kubelet would, with folders in place of the volumes."""

import base64
import json
import re
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from os import environ

import pytest
import yaml

from pipeloom.cli.main import main
from tests.executor.launch.commands import PATIENCE_S, wait_until

STEPS = 60


@contextmanager
def pods(found, root):
    spec = found["Job"]["spec"]
    [container] = spec["template"]["spec"]["containers"]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        local = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}

    def mounted(text):
        return re.sub(r"(^|=)(?=/data|/etc/pipeloom)", lambda at: f"{at[1]}{root}", text)

    with ExitStack() as stack:
        started = []
        for index in range(spec["completions"]):
            env = {each["name"]: mounted(each.get("value", "")) for each in container["env"]}
            env |= local | {"JOB_COMPLETION_INDEX": str(index)}
            words = [
                re.sub(r"\$\$|\$\((\w+)\)", lambda at, env=env: env[at[1]] if at[1] else "$", word)
                for word in map(mounted, container["command"] + container["args"])
            ]
            pod = subprocess.Popen(
                [sys.executable, *words[1:]],
                cwd=mounted(container["workingDir"]),
                env=environ | env,
            )
            stack.callback(pod.wait)
            stack.callback(pod.send_signal, signal.SIGINT)  # torchrun then ends its ranks.
            started.append(pod)
        yield started


def test_two_pods_train_and_go_on_after_an_eviction(tmp_path, capfd):
    flags = "export --model tiny --device cpu --pp 2 --gpus-per-node 1 --seq-len 16"
    flags += f" --micro-batches 2 --to kubernetes --run-option steps={STEPS}"
    with pytest.raises(SystemExit):
        main([*flags.split(), "--run-option", "data=$(HOME) notes.txt"])
    found = {each["kind"]: each for each in yaml.safe_load_all(capfd.readouterr().out)}
    for folder in ("etc/pipeloom", "data"):
        (tmp_path / folder).mkdir(parents=True)
    for name, packed in found["ConfigMap"]["binaryData"].items():
        (tmp_path / "etc/pipeloom" / name).write_bytes(base64.b64decode(packed))
    (tmp_path / "data" / "$(HOME) notes.txt").write_text("Pods go on where they stopped. " * 99)
    run = tmp_path / "data/runs/pipeloom"
    metrics = run / "metrics.jsonl"

    with pods(found, tmp_path) as (first, second):
        wait_until(lambda: (metrics.exists() and metrics.read_text()) or first.poll() is not None)
        second.terminate()
        statuses = {first.wait(PATIENCE_S), second.wait(PATIENCE_S)}
    ignored = found["Job"]["spec"]["podFailurePolicy"]["rules"][1]
    assert ignored["action"] == "Ignore" and statuses <= {*ignored["onExitCodes"]["values"]}
    stopped_at = len(metrics.read_text().splitlines())

    with pods(found, tmp_path) as again:
        assert [pod.wait(PATIENCE_S) for pod in again] == [0, 0]
    assert f"from step {stopped_at}." in capfd.readouterr().err
    losses = [json.loads(line)["loss"] for line in metrics.read_text().splitlines()]
    assert len(losses) == STEPS and losses[-1] < losses[0] / 2
