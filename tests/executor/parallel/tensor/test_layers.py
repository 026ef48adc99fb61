"""The sharded layers and loss, against torch's own in one process."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils._python_dispatch import TorchDispatchMode

from pipeloom.executor.comm.mesh import build_mesh
from pipeloom.executor.parallel.tensor import (
    ColumnParallelLinear,
    RowParallelLinear,
    Sharding,
    VocabParallelEmbedding,
    sharding_of,
    sum_replicated_gradients,
    vocab_parallel_cross_entropy,
    whole_of,
)
from pipeloom.simulator import InputError
from tests.executor.parallel.tensor.recording import recorded_collectives
from tests.ranks import run_on_ranks
from tests.toy_stages import plan_of


def plain_copy(layer, plain):
    with torch.no_grad():
        for name, parameter in layer.named_parameters():
            whole = whole_of(parameter, sharding_of(parameter), layer.peers.group)
            plain.get_parameter(name).copy_(whole)
    return plain


def assert_same_grads(layer, plain, **tolerances):
    for name, parameter in layer.named_parameters():
        grad = whole_of(parameter.grad, sharding_of(parameter), layer.peers.group)
        torch.testing.assert_close(grad, plain.get_parameter(name).grad, **tolerances)


def own(whole, sequence_parallel=True):
    return whole.chunk(dist.get_world_size(), -2)[dist.get_rank()] if sequence_parallel else whole


def check_mlp(device="cpu"):
    # On a GPU, `init_device_mesh` would pick NCCL even for ranks that share it.
    mesh = build_mesh(plan_of(tp=2).setup, device)
    for sharded, bias, overlap, shape in itertools.product(
        (False, True), (False, True), (False, True), ((3, 4, 6), (4, 6))
    ):
        keys = {"bias": bias, "sequence_parallel": sharded, "device": device}
        column = ColumnParallelLinear(6, 8, mesh, overlap=overlap, **keys)
        row = RowParallelLinear(8, 6, mesh, **keys)
        first = plain_copy(column, nn.Linear(6, 8, bias, device))
        second = plain_copy(row, nn.Linear(8, 6, bias, device))
        whole = torch.randn(shape, device=device, requires_grad=True)
        weights = torch.randn(shape, device=device)
        inputs = own(whole, sharded).detach().requires_grad_()
        output, expected = row(column(inputs).relu_()).mul_(2), 2 * second(first(whole).relu())
        output.backward(own(weights, sharded))
        expected.backward(weights)
        torch.testing.assert_close(output, own(expected, sharded))
        torch.testing.assert_close(inputs.grad, own(whole.grad, sharded))
        assert_same_grads(column, first)
        assert_same_grads(row, second)


def test_a_column_and_a_row_layer_equal_two_linear_layers():
    run_on_ranks(2, check_mlp)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["nccl", "gloo"])
def test_the_layers_on_cuda(backend):
    run_on_ranks(2, check_mlp, "cuda", backend=backend)


def check_own_norm():
    group, whole = dist.group.WORLD, torch.randn(2, 4, 6)
    column = ColumnParallelLinear(6, 8, group, sequence_parallel=True)
    sharded = nn.Sequential(nn.LayerNorm(6), column)
    plain = nn.Sequential(nn.LayerNorm(6), plain_copy(column, nn.Linear(6, 8)))
    for _ in range(2):  # A second call adds no second sum.
        sum_replicated_gradients(sharded, group)
    sharded(own(whole)).square().sum().backward()
    plain(whole).square().sum().backward()
    torch.testing.assert_close(sharded[0].weight.grad, plain[0].weight.grad)
    assert_same_grads(column, plain[1])


def test_a_norm_beside_the_layers_can_have_its_gradient_summed():
    run_on_ranks(2, check_own_norm)


def check_mixed_dtypes():
    bf16, fp32 = torch.bfloat16, torch.float32
    for input_dtype, weight_dtype, autocast in ((fp32, bf16, 0), (bf16, fp32, 0), (fp32, fp32, 1)):
        column = ColumnParallelLinear(6, 8, dist.group.WORLD, sequence_parallel=True)
        column.weight.data = column.weight.data.to(weight_dtype)  # The bias stays fp32.
        plain = plain_copy(column, nn.Linear(6, 8))
        whole = torch.randn(2, 4, 6, requires_grad=True)
        inputs = own(whole).detach().to(input_dtype).requires_grad_()
        with torch.autocast("cpu", bf16, enabled=bool(autocast)):
            output = column(inputs)
        output.sum().backward()
        plain(whole).sum().backward()
        assert output.dtype == (bf16 if autocast else weight_dtype)
        assert (inputs.grad.dtype, column.weight.grad.dtype) == (input_dtype, weight_dtype)
        loosely = {"rtol": 0.03, "atol": 0.03, "check_dtype": False}
        torch.testing.assert_close(inputs.grad, own(whole.grad), **loosely)
        assert_same_grads(column, plain, **loosely)


def test_mixed_dtypes():
    run_on_ranks(2, check_mixed_dtypes)


class Products(TorchDispatchMode):
    def __init__(self, events):
        super().__init__()
        self.events = events

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function is torch.ops.aten.mm.default:
            self.events.append("weight_grad" if result.shape == (5, 6) else "input_grad")
        elif function is torch.ops.aten.sum.dim_IntList:
            self.events.append("bias_grad")
        return result


def backward_order(**keys):
    column = ColumnParallelLinear(6, 10, dist.group.WORLD, **keys)
    output = column(torch.randn(2, 4, 6, requires_grad=True))
    with recorded_collectives([]) as events, Products(events):
        output.backward(torch.ones_like(output))
    return ", ".join(events)


@pytest.mark.parametrize(
    ("keys", "order"),
    [
        (
            {"sequence_parallel": True},
            "all_gather, input_grad, reduce_scatter, wait all_gather, weight_grad, bias_grad, "
            "wait reduce_scatter",
        ),
        ({"bias": False}, "input_grad, all_reduce, weight_grad, wait all_reduce"),
        ({"overlap": False}, "input_grad, weight_grad, bias_grad, all_reduce, wait all_reduce"),
    ],
)
def test_the_input_gradients_collective_runs_under_the_weight_gradient(keys, order):
    assert run_on_ranks(2, backward_order, **keys) == [order] * 2


def check_vocabulary(vocab):
    group = dist.group.WORLD
    for sharded in (False, True):
        embedding = VocabParallelEmbedding(vocab, 4, group, sequence_parallel=sharded)
        plain = plain_copy(embedding, nn.Embedding(vocab, 4))
        tokens, weights = torch.randint(vocab, (2, 6)), torch.randn(2, 6, 4)
        output, expected = embedding(tokens), plain(tokens)
        output.backward(own(weights, sharded))
        expected.backward(weights)
        torch.testing.assert_close(output, own(expected, sharded))
        assert_same_grads(embedding, plain)

    sharding = Sharding((2, 6, vocab), 2, (vocab,), group.rank(), group.size())
    for targets in (tokens.masked_fill(tokens == 1, -100), torch.full_like(tokens, -100)):
        whole = (30 * torch.randn(2, 6, vocab) - 200).requires_grad_()  # Far below the padding.
        logits = sharding.take(whole.detach()).requires_grad_()
        total, count = vocab_parallel_cross_entropy(logits, targets, group, vocab)
        expected = nn.functional.cross_entropy(whole.mT, targets, reduction="sum")
        (3 * total).backward()
        (3 * expected).backward()
        torch.testing.assert_close((total, count), (expected, (targets >= 0).sum()))
        torch.testing.assert_close(logits.grad, sharding.take(whole.grad))


@pytest.mark.parametrize("vocab", [9, 10, 2])  # Even, padded, and one peer all padding.
def test_the_embedding_and_the_loss_equal_torchs(vocab):
    run_on_ranks(3, check_vocabulary, vocab)


def check_refusals():
    group = dist.group.WORLD
    row, tokens = RowParallelLinear(4, 4, group, sequence_parallel=True), torch.tensor([5])
    for message, call in {
        "tp 2 to divide the sequence length, 7": lambda: row(torch.ones(1, 7, 2)),
        "tp 2 does not divide 3 output": lambda: ColumnParallelLinear(4, (4, 3, 3), group),
        "tp 2 does not divide 5 input": lambda: RowParallelLinear(5, 4, group),
        "axis named 'tp'": lambda: RowParallelLinear(4, 4, init_device_mesh("cpu", (1, 2))),
        "token is outside": lambda: VocabParallelEmbedding(5, 4, group)(tokens),
        "target is outside": lambda: vocab_parallel_cross_entropy(
            torch.ones(1, 3), tokens, group, 5
        ),
        "one target per token": lambda: vocab_parallel_cross_entropy(
            torch.ones(2, 3), tokens, group
        ),
    }.items():
        with pytest.raises(InputError, match=message):
            call()


def test_bad_input_is_refused_with_its_numbers():
    run_on_ranks(2, check_refusals)


@pytest.mark.parametrize("sections", [(8, 4, 4), (5,), (2,)])
def test_the_peers_blocks_cover_a_tensor_once(sections):
    whole = torch.arange(1, 2 * sum(sections) + 1).view(2, -1)
    shardings = [Sharding(tuple(whole.shape), 1, sections, rank, 4) for rank in range(4)]
    assert torch.equal(shardings[0].join([sharding.take(whole) for sharding in shardings]), whole)
    assert sum(sharding.take(whole).sum() for sharding in shardings) == whole.sum()
