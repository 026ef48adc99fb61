"""A pool of ranks that lives as long as the test session.

    def total(offset):                      # A module-level function, run once on every rank.
        value = torch.tensor(dist.get_rank() + offset)
        dist.all_reduce(value)
        return value

    assert run_on_ranks(2, total, 10) == [21, 21]

Each call gets a fresh default process group. After a failure the ranks are replaced. With
`backend="nccl"`, ranks share GPUs if there are too few.
"""

import gc
import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from contextlib import nullcontext, suppress
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist
from torch.distributed.tensor._redistribute import clear_redistribute_planner_cache
from torch.distributed.tensor.debug import _clear_sharding_prop_cache

from pipeloom.executor.launch.backend_choice import own_device, set_unique_nccl_host_id

MAX_RANKS = 8
_GRACE_S = 2  # How long the other ranks get to report once one has failed.
_LOOPBACK = "lo0" if os.uname().sysname == "Darwin" else "lo"

# CUDA does not survive a fork, and an import in the fork server may have started it.
_context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
# Importing these would otherwise cost every rank seconds.
multiprocessing.set_forkserver_preload(
    [
        "tests.rare_collections",
        "torch._dynamo",
        "torch._dynamo.testing",
        "torch.distributed.tensor",
        "pipeloom.cli.main",
        "pipeloom.cli.run_report",
        "pipeloom.executor.profiling.quick",
        "pipeloom.executor.training.resolver",
        "pipeloom.executor.checkpoints.reader",
        "pipeloom.executor.checkpoints.writer",
        "pytest",
    ]
)


class RanksFailed(AssertionError):
    """`errors` holds, by rank, a traceback or the reason why there is none."""

    def __init__(self, errors):
        super().__init__("\n".join(f"--- rank {rank}\n{text}" for rank, text in errors.items()))
        self.errors = errors


class Pool:
    """Each call runs inside `surroundings(size)`, a context manager that the ranks can import."""

    def __init__(self, surroundings=nullcontext):
        self._surroundings = surroundings
        self._ranks = []
        self._shares_gpus = set()  # Whether its calls on NCCL did, which keeps its first host ID.

    def run(self, size, function, *args, timeout_s=120, backend="gloo", **kwargs):
        """Return each rank's `function(*args, **kwargs)`, run in a world of `size` ranks."""
        assert 1 <= size <= MAX_RANKS
        if backend == "nccl" and torch.cuda.is_available():
            shares = size > torch.cuda.device_count()
            if self._shares_gpus - {shares}:
                self.replace()
            self._shares_gpus.add(shares)
        while len(self._ranks) < size:
            ours, theirs = _context.Pipe()
            process = _context.Process(target=_serve, args=(theirs,), daemon=True)
            process.start()
            theirs.close()
            self._ranks.append((process, ours))
        call = pickle.dumps((self._surroundings, function, args, kwargs))
        pipes = [pipe for _, pipe in self._ranks[:size]]
        with tempfile.TemporaryDirectory() as folder:
            try:
                for rank, pipe in enumerate(pipes):
                    pipe.send((backend, f"file://{folder}/store", rank, size, timeout_s, call))
                return _collect(pipes, timeout_s)
            except BaseException:
                self.replace()
                raise

    def replace(self):
        """End every rank. For tests that leave connections broken on purpose."""
        self._shares_gpus.clear()
        while self._ranks:
            process, pipe = self._ranks.pop()
            process.kill()
            process.join()
            pipe.close()


_shared = Pool()
run_on_ranks, replace_ranks = _shared.run, _shared.replace


def _collect(pipes, timeout_s):
    waiting = {pipe: rank for rank, pipe in enumerate(pipes)}
    results, errors = {}, {}
    deadline = time.monotonic() + timeout_s
    while waiting and (ready := wait(waiting, max(0, deadline - time.monotonic()))):
        for pipe in ready:
            rank = waiting.pop(pipe)
            try:
                results[rank], error = pickle.loads(pipe.recv_bytes())
            except (EOFError, ConnectionError):
                error = "The process died."
            if error:
                errors[rank] = error
                deadline = min(deadline, time.monotonic() + _GRACE_S)
    if errors or waiting:
        raise RanksFailed(errors | dict.fromkeys(waiting.values(), "Still running."))
    return [results[rank] for rank in range(len(pipes))]


def _serve(pipe):
    os.environ.update(GLOO_SOCKET_IFNAME=_LOOPBACK, NCCL_SOCKET_IFNAME=_LOOPBACK)
    with suppress(AttributeError, OSError):  # Keeps gloo's thread from starving the rank.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    torch.set_num_threads(1)
    gc.freeze()  # The imported modules would make each collection slow.
    with suppress(EOFError):
        while True:
            pipe.send_bytes(_answer(*pipe.recv()))
            # DTensor's caches take a later mesh of the same ranks for this call's.
            _clear_sharding_prop_cache()
            clear_redistribute_planner_cache()
            gc.collect()  # Ends the threads of the groups that a cycle still holds.


def _answer(backend, address, rank, size, timeout_s, call):
    try:
        surroundings, function, args, kwargs = pickle.loads(call)
        with surroundings(size):
            if backend == "nccl":
                torch.cuda.set_device(own_device(cpu_only=False, local_rank=rank))
                if size > torch.cuda.device_count():
                    set_unique_nccl_host_id(rank, _LOOPBACK)
            timeout = timedelta(seconds=timeout_s)
            dist.init_process_group(backend, address, timeout, world_size=size, rank=rank)
            torch.manual_seed(0)
            answer = pickle.dumps((function(*args, **kwargs), None))
            with suppress(RuntimeError):  # A test may have broken the connections on purpose.
                dist.barrier()
            dist.destroy_process_group()
        return answer
    except BaseException:
        return pickle.dumps((None, traceback.format_exc()))
