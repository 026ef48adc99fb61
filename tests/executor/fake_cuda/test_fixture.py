"""The fixture catches what it claims to."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

from tests.fake_cuda import gpu, run_on_fake_cuda
from tests.ranks import run_on_ranks

pytestmark = pytest.mark.fake_cuda


def _ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, device="cuda")


def _refused(message, function, *args):
    with pytest.raises(AssertionError, match=message):
        function(*args)


def _break_rules():
    rank = dist.get_rank()
    _refused("tensor on cpu", dist.all_reduce, torch.ones(3))
    _refused("another rank's GPU", dist.all_reduce, torch.ones(3, device=f"cuda:{1 - rank}"))
    _refused("not contiguous", dist.send, _ones(3, 2).T, 1 - rank)
    for dtype in (torch.int16, torch.complex64):
        _refused("which it lacks", dist.group.WORLD.send, [_ones(3, dtype=dtype)], 1 - rank, 0)
    _refused("on another rank", dist.all_reduce, _ones(3 + rank))
    _refused("on another rank", dist.broadcast, _ones(3), rank)
    _refused(
        "on another rank", dist.all_reduce, _ones(3), [dist.ReduceOp.SUM, dist.ReduceOp.MAX][rank]
    )
    # Tags are ignored, so the first message meets the first receive.
    if rank == 0:
        dist.send(_ones(3), 1, tag=1)
    else:
        _refused("on another rank", dist.recv, _ones(5), 0, None, 2)
    gpu.calls.clear()
    dist.all_reduce(_ones(3))
    return [(call.name, call.numel) for call in gpu.calls]


def test_what_nccl_would_refuse_or_garble_fails():
    assert run_on_fake_cuda(2, _break_rules) == [[("all_reduce", 3)]] * 2


def _both_send_first():
    group, peer = dist.new_group(), 1 - dist.get_rank()
    group.timeout = timedelta(seconds=0.2)
    with pytest.raises(RuntimeError):
        dist.isend(_ones(1), peer, group)


def test_two_ranks_that_both_send_first_hang_however_small_the_message():
    run_on_fake_cuda(2, _both_send_first)


def _wait_in_every_way():
    values = _ones(3)
    waits = [
        lambda: values.sum().item(),
        lambda: bool(values.any()),
        lambda: values.tolist(),
        lambda: values.cpu(),
        lambda: torch.empty(3).copy_(values),
        lambda: torch.equal(values, values),
        lambda: values.nonzero(),
        lambda: values[values > 0],
        lambda: torch.tensor([1.0, 2.0], device="cuda"),
        lambda: torch.ones(3).cuda(),
        torch.cuda.synchronize,
        torch.cuda.current_stream().synchronize,
        dist.barrier,
        lambda: dist.all_gather_object([None], "text"),
    ]
    with gpu.never_waiting():
        for wait in waits:
            _refused("the host waits", wait)
        torch.ones(3, pin_memory=True).to("cuda", non_blocking=True).mul(torch.tensor(2.0))
    return values.tolist(), gpu.waits


def test_every_way_of_waiting_for_the_device_is_seen():
    [(values, waits)] = run_on_fake_cuda(1, _wait_in_every_way)
    assert (values, waits) == ([1, 1, 1], ["a blocking copy from cuda to cpu"])


def _mix_devices():
    with pytest.raises(RuntimeError, match="device"):
        _ones(3) + torch.ones(3)
    module = nn.Linear(2, 3)
    weight = module.weight
    return module.cuda().weight is weight, str(weight.device), (torch.arange(3) * 2).tolist()


def test_host_tensors_stay_real_and_do_not_mix_with_the_devices():
    assert run_on_fake_cuda(1, _mix_devices) == [(True, "cuda:0", [0, 2, 4])]


def _count_memory():
    matrix = _ones(1024, 1024).requires_grad_()
    loss = matrix.T.exp().relu().sum()  # The view is free, and autograd saves both results.
    saved = gpu.allocated
    del loss
    return saved, gpu.allocated, torch.cuda.max_memory_allocated()


def test_memory_is_counted_while_a_tensor_or_autograd_holds_it():
    assert run_on_fake_cuda(1, _count_memory) == [(3 * 2**22 + 512, 2**22, 3 * 2**22 + 512)]


def _kernels(dtype, kv_heads):
    query, key = (_ones(1, n, 8, 16, dtype=dtype).requires_grad_() for n in (4, kv_heads))
    mixed = functional.scaled_dot_product_attention(
        query, key, key, is_causal=True, enable_gqa=True
    )
    functional.rms_norm(mixed, [16], _ones(16, dtype=dtype)).sum().backward()
    return gpu.ops


@pytest.mark.parametrize(
    ("dtype", "kv_heads", "kernel"),
    [
        (torch.bfloat16, 2, "_scaled_dot_product_flash_attention_backward"),
        (torch.float32, 4, "_scaled_dot_product_efficient_attention_backward"),
        (torch.float32, 2, "_softmax_backward_data"),
    ],
)
def test_attention_and_norms_take_a_gpus_kernels(dtype, kv_heads, kernel):
    [ops] = run_on_fake_cuda(1, _kernels, dtype, kv_heads)
    assert {kernel, "_fused_rms_norm", "_fused_rms_norm_backward"} <= ops


def _has_cuda():
    return torch.cuda.is_available()


def test_the_ordinary_ranks_are_left_alone():
    assert run_on_fake_cuda(1, _has_cuda) == [True]
    assert run_on_ranks(1, _has_cuda) == [_has_cuda()] == [False]
