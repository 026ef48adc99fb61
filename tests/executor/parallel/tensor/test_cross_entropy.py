"""The loss on one peer: its values, its memory, and what it does to the logits."""

from functools import partial

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pipeloom.executor.parallel.tensor import vocab_parallel_cross_entropy
from pipeloom.executor.parallel.tensor.cross_entropy import cross_entropy
from pipeloom.executor.parallel.tensor.peers import Peers

VOCAB = 5003
LOSSES = {
    "public": partial(vocab_parallel_cross_entropy, mesh=None),
    "built-in": partial(cross_entropy, peers=Peers(None), vocab=VOCAB),
}
BOTH = pytest.mark.parametrize("loss_fn", LOSSES.values(), ids=LOSSES)


def example(dtype=torch.bfloat16):
    """Return logits of several chunks, targets, and the sum and gradient in fp64."""
    torch.manual_seed(0)
    logits, targets = (4 * torch.randn(3, 37, VOCAB)).to(dtype), torch.randint(VOCAB, (3, 37))
    targets[1, :5] = -100
    logits[0, 0, targets[0, 0]] = 30  # Its gradient is a small difference of numbers near 1.
    wide = logits.double().detach().requires_grad_()
    total = functional.cross_entropy(wide.flatten(0, 1), targets.flatten(), reduction="sum")
    return logits.requires_grad_(), targets, total, *torch.autograd.grad(total, wide)


@BOTH
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_the_gradient_is_rounded_once_and_the_callers_logits_stay(loss_fn, dtype):
    leaf, targets, expected, grad = example(dtype)
    logits = 1 * leaf
    total, count = loss_fn(logits, targets)
    (0.3 * total).backward()
    assert count == 106 and total.item() == pytest.approx(expected.item(), rel=1e-6)
    rounding = torch.finfo(dtype).eps
    torch.testing.assert_close(leaf.grad.double(), 0.3 * grad, rtol=rounding + 1e-5, atol=1e-7)
    assert torch.equal(logits, leaf)


@BOTH
def test_a_kept_graph_gives_the_same_gradient_again(loss_fn):
    leaf, targets, *_ = example()
    total, _ = loss_fn(1 * leaf, targets)
    (first,) = torch.autograd.grad(total, leaf, retain_graph=True)
    assert torch.equal(first, *torch.autograd.grad(total, leaf))


def test_a_caller_may_change_its_logits_before_the_backward():
    leaf, targets, _, grad = example(torch.float32)
    logits = 1 * leaf
    total, _ = LOSSES["public"](logits, targets)
    logits.detach().zero_()
    total.backward()
    torch.testing.assert_close(leaf.grad, grad.float())


class Storages(TorchDispatchMode):
    """Collects the sizes in bytes of what ops return, by address."""

    def __init__(self):
        super().__init__()
        self.sizes = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        storages = (leaf.untyped_storage() for leaf in tree_leaves(result) if torch.is_tensor(leaf))
        self.sizes |= {(storage.data_ptr(), storage.nbytes()) for storage in storages}
        return result


def test_the_built_in_loss_holds_nothing_large_but_the_logits():
    leaf, targets, *_ = example()
    logits = leaf.clone()  # Whose backward hands its gradient on as it is.
    address = logits.data_ptr()
    with Storages() as made:
        total, _ = LOSSES["built-in"](logits, targets)
        del logits
        torch.autograd.grad(total, leaf)
    assert {at for at, size in made.sizes if size > leaf.nbytes / 4} == {address}
