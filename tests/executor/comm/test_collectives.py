import torch
import torch.distributed as dist

from pipeloom.executor.comm.collectives import as_summable, broadcast, reduce_scatter_single
from tests.executor.comm.every_type import assert_same_values, tensors_of_every_type
from tests.ranks import run_on_ranks


def check_broadcast(device="cpu"):
    tensors = tensors_of_every_type(dist.get_rank(), device)
    for tensor in tensors:
        broadcast(tensor, 1)
    assert_same_values(tensors, tensors_of_every_type(1))


def check_complex_sum(device="cpu"):
    rank, whole = dist.get_rank(), torch.arange(6, device=device) * (1 + 2j)
    own = whole.new_empty(3)
    reduce_scatter_single(as_summable(own), as_summable(whole * (rank + 1)))
    torch.testing.assert_close(own, 3 * whole.chunk(2)[rank])


def test_a_broadcast_carries_every_type_and_stride():
    run_on_ranks(2, check_broadcast)


def test_complex_tensors_are_reduce_scattered():
    run_on_ranks(2, check_complex_sum)
