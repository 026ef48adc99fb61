"""`p_norm` against gathering the tensor and taking torch's norm."""

import itertools
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from pipeloom.executor.parallel.tensor import p_norm
from pipeloom.simulator import InputError
from tests.ranks import run_on_ranks

ORDERS = (0, 0.5, 1, 1.5, 2, 3, math.inf, -math.inf)
ROWS = [4, 0, 1]  # Uneven, and one shard empty.


def compare(whole, p, dim=None, keepdim=False, device="cpu"):
    rank = dist.get_rank()
    shard = whole.split(ROWS)[rank].to(device, copy=True).requires_grad_()
    exact = whole.to(torch.float64, copy=True).requires_grad_()
    expected = torch.linalg.vector_norm(exact, p, dim, keepdim)
    weights = torch.randn(expected.shape, generator=torch.manual_seed(1)).to(whole.dtype)
    (expected * weights).sum().backward()
    expected_grad = torch.zeros_like(exact) if exact.grad is None else exact.grad
    if dim is not None and dim % whole.ndim:
        expected, weights = expected.split(ROWS)[rank], weights.split(ROWS)[rank]
    norm = p_norm(shard, p, dist.group.WORLD, dim, keepdim)
    (norm * weights.to(device)).sum().backward()
    grad = torch.zeros_like(shard) if shard.grad is None else shard.grad
    torch.testing.assert_close(
        (norm.cpu(), grad.cpu()),
        (expected.to(whole.dtype), expected_grad.split(ROWS)[rank].to(whole.dtype)),
        msg=lambda text: f"{text}\n{p=} {dim=} {keepdim=} {whole.dtype}",
    )


def check_shapes(dtype, device):
    whole = torch.randn(5, 3, 2, generator=torch.manual_seed(0)).to(dtype)
    for p, dim in itertools.product(ORDERS, (None, 0, 1, -1, -3)):
        compare(whole, p, dim, keepdim=dim in (None, -3, 1) and p > 1, device=device)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_value_and_gradient_equal_torchs(dtype, device):
    run_on_ranks(3, check_shapes, dtype, device, backend="nccl" if device == "cuda" else "gloo")


def check_corners():
    ties_and_zeros = torch.tensor([[3.0, 0, 1], [-3, 0, 1], [0, 0, 2], [1, 0, -1], [3, 0, 1]])
    for p, dim in itertools.product(ORDERS, (None, 0, 1)):
        compare(ties_and_zeros, p, dim)
    for p in ORDERS:
        compare(torch.zeros(5), p, dim=-1)
    for p, size in itertools.product((2, 3), (2e4, 1e-6)):  # The powers do not fit fp16.
        compare(torch.full((5,), size, dtype=torch.float16), p)


def test_ties_zeros_and_the_ends_of_fp16():
    run_on_ranks(3, check_corners)


def norms_with(value):
    found = []
    for holder, p in itertools.product(range(2), (2, math.inf)):
        shard = torch.tensor([1.0, value if dist.get_rank() == holder else 2.0])
        found.append(p_norm(shard, p, None).item())
    return found


def test_every_rank_sees_one_ranks_nan_or_inf():
    assert all(map(math.isnan, itertools.chain(*run_on_ranks(2, norms_with, math.nan))))
    assert run_on_ranks(2, norms_with, math.inf) == [[math.inf] * 4] * 2


def exchanged_elements():
    shard = torch.randn(1000, 10, requires_grad=True)
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        for dim in (None, 0, 1):
            p_norm(shard, 2, None, dim).sum().backward()
    return [call.args[0].numel() for call in all_reduce.call_args_list]


def test_only_partial_sums_are_exchanged():
    assert run_on_ranks(2, exchanged_elements)[0] == [1, 10]


@pytest.mark.parametrize(
    ("shard", "p", "dim", "message"),
    [
        (torch.ones(2), -1, None, "not -1"),
        (torch.ones(2), math.nan, None, "not nan"),
        (torch.ones(2), 2, -2, "no dim -2"),
        (torch.ones(2).long(), 2, None, "floats"),
    ],
)
def test_bad_arguments_are_refused(shard, p, dim, message):
    with pytest.raises(InputError, match=message):
        p_norm(shard, p, None, dim)
