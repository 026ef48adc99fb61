"""Starts `pipeloom serve` as users do, on a free loopback port."""

import asyncio
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx

SERVE = [sys.executable, "-m", "pipeloom.cli", "serve"]
# Offline, so that no generated model name reaches the network. No GPU, so that runs act alike.
ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": "", "PIPELOOM_TOKEN": ""}


@dataclass
class Server:
    process: subprocess.Popen
    url: str
    data_dir: Path
    client: httpx.Client

    def descendants(self):
        """Return the process ids of the server's workers, runs and ranks."""
        parents = {pid: parent for pid, parent, _ in _living_processes()}
        found = {self.process.pid}
        while more := {pid for pid, parent in parents.items() if parent in found} - found:
            found |= more
        return found - {self.process.pid}

    def metric(self, sample):
        lines = self.client.get("/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(sample))


@contextmanager
def serving(data_dir, *flags, cwd=None):
    command = [*SERVE, "--port", "0", "--data-dir", str(data_dir), "--json", *flags]
    process = subprocess.Popen(
        command, stdout=subprocess.PIPE, cwd=cwd, env=os.environ | ENVIRONMENT
    )
    try:
        url = json.loads(process.stdout.readline())["url"]
        with httpx.Client(base_url=url, timeout=180, trust_env=False) as client:
            yield Server(process, url, Path(data_dir), client)
    finally:
        process.terminate()
        try:
            process.communicate(timeout=60)
        finally:
            process.kill()


def alive(pids):
    return {pid for pid, _, _ in _living_processes()} & set(pids)


def resident_mib(pids):
    return sum(kib for pid, _, kib in _living_processes() if pid in pids) / 1024


def eventually(condition, timeout_s=120):
    """Return the condition's first true value."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return value


def _living_processes():
    """Yield each process's id, its parent's, and its resident KiB."""
    for file in Path("/proc").glob("[0-9]*/stat"):
        try:
            fields = file.read_text().rpartition(")")[2].split()
        except OSError:
            continue
        if fields and fields[0] != "Z":
            kib = int(fields[21]) * os.sysconf("SC_PAGE_SIZE") // 1024
            yield int(file.parent.name), int(fields[1]), kib


def awaited(coroutine):
    """Run it in a thread of its own, since Playwright may hold this one's event loop."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, coroutine).result()
