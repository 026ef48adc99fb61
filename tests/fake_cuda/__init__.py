"""Runs the executor's CUDA and NCCL code without a GPU.

    @pytest.mark.fake_cuda
    def test_sum():
        assert run_on_fake_cuda(2, total) == [["all_reduce"]] * 2

    def total():                            # Runs on every rank, in a world whose backend is nccl.
        with gpu.never_waiting():
            dist.all_reduce(torch.ones(3, device="cuda"))
        return [call.name for call in gpu.calls]

A tensor on a CUDA device has a shape, a type and strides, and takes no memory. It has no values:
whatever the host reads from it is 1. Rank `r` is on `cuda:r`; with `backend="gloo"` all
share `cuda:0`. These ranks are not those of `run_on_ranks`, since torch stays patched.
"""

import functools
from contextlib import contextmanager

import torch
import torch.distributed as dist

from pipeloom.executor.comm.mesh import Backend
from pipeloom.executor.launch import World
from tests.fake_cuda import experts, guard, kernels, nccl, runtime, tensors
from tests.fake_cuda.gpu import gpu
from tests.ranks import Pool

__all__ = ["fake_world", "gpu", "run_on_fake_cuda"]


def run_on_fake_cuda(size, function, *args, backend="nccl", **kwargs):
    """Like `run_on_ranks`. What the function returns must hold no CUDA tensor."""
    assert not guard.why_unavailable(), guard.why_unavailable()
    return _pool.run(size, function, *args, backend=backend, **kwargs)


def fake_world():
    """Return the `World` that a launched rank would get."""
    backend = Backend(dist.get_backend(), torch.device("cuda", gpu.index))
    return World(dist.get_rank(), dist.get_world_size(), backend, 120)


@functools.cache
def _install():
    for part in (runtime, tensors, kernels, nccl, experts):
        part.install()


@contextmanager
def _fake_gpus(count):
    _install()
    gpu.reset(count)
    torch.cuda.set_device(0)
    with tensors.fake_tensors():
        yield
    nccl.close_groups()


_pool = Pool(_fake_gpus)
