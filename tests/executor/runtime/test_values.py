"""What goes into a pipeline and between its stages arrives as it would in one process."""

import enum
import json
from collections import UserDict, defaultdict, deque, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.attention.flex_attention import create_block_mask, create_mask
from torch.nn.utils.rnn import pack_sequence

from pipeloom.executor import Pipeline
from pipeloom.executor.base.trees import TensorSpec, layout_of, leaves, with_leaves
from pipeloom.executor.comm.transport import headers
from pipeloom.executor.runtime.passes.arguments import CallingConvention
from pipeloom.executor.runtime.passes.batches import split_batch
from pipeloom.simulator import InputError
from tests.random_stages import Named, Record
from tests.ranks import run_on_ranks
from tests.toy_stages import (
    WIDTH,
    OneProcess,
    assert_same_grads,
    batch,
    plan_of,
    seeded,
    squared_error,
)

X, Y = torch.arange(6.0).view(2, 3), torch.arange(2)


class Phase(enum.Enum):
    EARLY = 1


@dataclass(frozen=True, slots=True)
class Doubling:
    value: torch.Tensor

    def __post_init__(self):
        object.__setattr__(self, "value", 2 * self.value)


def _through_header(tree):
    _, text = headers.header_tensors("", layout_of(tree))
    layout = headers._from_json(json.loads(bytes(text.tolist()))[1])
    assert layout == layout_of(tree)
    return with_leaves(TensorSpec, layout, leaves(torch.Tensor, tree))


def test_containers_keep_their_type_through_a_header():
    from transformers.modeling_outputs import BaseModelOutput

    local = namedtuple("OnlyInThisTest", "a b")
    for tree in (
        Named(X, Y),
        Record(X, [Named(Y, None)]),
        Doubling(X),
        local(X, 2.5),
        BaseModelOutput(last_hidden_state=X, attentions=(Y, Y)),
        BaseModelOutput(last_hidden_state=X),
        pack_sequence([X, X]),
        X.max(0),
        SimpleNamespace(x=X, phase=Phase.EARLY),
        UserDict(x=X),
        defaultdict(list, {(1, "a"): deque([X], 4)}),
        [X.shape, X.dtype, X.device, np.int32(3), np.float64(0.5), True, "tuple", ["node"]],
    ):
        arrived = _through_header(tree)
        assert (type(arrived), repr(arrived)) == (type(tree), repr(tree))


def test_dicts_in_another_order_have_another_layout():
    assert layout_of({"a": X, "b": X}) != layout_of({"b": X, "a": X})


@pytest.mark.parametrize("name", [("pathlib", "Path"), ("builtins", "eval"), ("this", "s")])
def test_a_header_can_name_nothing_but_a_loaded_container(name):
    with pytest.raises(InputError, match="no container class"):
        headers._from_json(["node", ["class", *name], None])


class Options:
    def __init__(self, **values):
        vars(self).update(values)


def test_a_plain_object_cannot_pass_between_ranks():
    with pytest.raises(InputError, match="a Options cannot pass between ranks"):
        headers.header_tensors("", layout_of((X, Options())))


class TakesPair(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)

    def forward(self, pair: tuple[torch.Tensor, torch.Tensor]):
        return self.linear(pair[0])


class TakesParts(TakesPair):
    def forward(self, first, second):
        return self.linear(first)


class Adds(TakesPair):
    def forward(self, *args, **kwargs):
        return self.linear(sum(args))


def _lora(module):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(module, peft.LoraConfig(r=1, target_modules=["linear"]))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda module: torch.compile(module, backend="eager"),
        checkpoint_wrapper,
        torch.jit.script,
        _lora,
        lambda module: torch.compile(checkpoint_wrapper(module), backend="eager"),
    ],
    ids=["compile", "checkpoint", "script", "peft", "two"],
)
def test_a_wrapped_stage_is_called_as_the_inner_module_is(wrap):
    for kind, count in ((TakesPair, 1), (TakesParts, 2)):
        args, _ = CallingConvention(wrap(kind())).arguments((X, X))
        assert len(args) == count


def test_an_annotation_or_a_name_says_whether_a_named_tuple_is_spread():
    def count(forward, inputs):
        stage = type("Stage", (nn.Module,), {"forward": forward})()
        return [type(own) for own in CallingConvention(stage).arguments(inputs)[0]]

    def annotated(self, state: Named, extra=None): ...

    one = namedtuple("One", "hidden")
    assert count(annotated, Named(X, X)) == [Named]
    assert count(lambda self, x, mask=None: x, Named(X, X)) == [torch.Tensor] * 2
    assert count(lambda self, state: state, one(X)) == [one]
    assert count(lambda self, hidden: hidden, one(X)) == [torch.Tensor]
    assert len(CallingConvention(Adds()).arguments((X, X))[0]) == 2


def _pieces(extra, rows=5):
    micro_batches = split_batch({"extra": extra, "x": torch.zeros(rows, 3)}, None, 2)
    return [own.inputs["extra"] for own in micro_batches.values()]


def test_what_has_an_entry_for_each_row_is_split_with_the_rows():
    assert _pieces([*"abcde"]) == [[*"abc"], [*"de"]]
    assert _pieces(Record(range(5), "hello")) == [
        Record(range(3), "hello"),
        Record(range(3, 5), "hello"),
    ]
    assert [own.tolist() for own in _pieces(np.arange(5))] == [[0, 1, 2], [3, 4]]
    ragged = _pieces([torch.ones(length) for length in range(5)])
    assert [[len(row) for row in own] for own in ragged] == [[0, 1, 2], [3, 4]]
    layers = _pieces([torch.ones(5, 1)] * 3)
    assert [[len(layer) for layer in own] for own in layers] == [[3] * 3, [2] * 3]


def test_anything_else_goes_to_every_micro_batch():
    for extra in (Options(scale=2), np.ones(3), np.float32(2), "hello", len, None):
        assert all(own is extra for own in _pieces(extra))
    assert _pieces([1, 2]) == [[1, 2]] * 2


@pytest.mark.parametrize(
    "extra",
    [
        (1, 2, 3, 4, 5),
        [torch.ones(5)] * 5,
        Options(lengths=[1] * 5),
        Options(a=Options(b=torch.ones(5))),
    ],
)
def test_what_may_or_may_not_be_per_row_is_refused(extra):
    with pytest.raises(InputError, match=r"inputs\['extra'\].*ready micro-batches"):
        _pieces(extra)


def test_a_block_mask_is_split_with_its_function():
    document = torch.randint(2, (5, 8), generator=torch.Generator().manual_seed(0)).cumsum(1)
    whole = create_block_mask(
        lambda b, h, q, k: document[b, q] == document[b, k], 5, None, 8, 8, "cpu", BLOCK_SIZE=2
    )

    def dense(mask):
        return create_mask(mask.mask_mod, mask.shape[0], 1, 8, 8, "cpu"), mask.to_dense()

    joined = [torch.cat(own) for own in zip(*map(dense, _pieces(whole)))]
    torch.testing.assert_close(joined, dense(whole))


class TakesExtras(nn.Linear):
    def forward(self, x, options, weights, lengths):
        scales = torch.from_numpy(weights).float() * torch.tensor(lengths) * options.scale
        return super().forward(x) * scales[:, None]


def _with_extras(plan):
    build = seeded(lambda index: (nn.Linear if index else TakesExtras)(WIDTH, WIDTH))
    pipeline, whole = Pipeline(plan, build, squared_error), OneProcess(plan, build)
    for step in range(3):
        x, y = batch(7, seed=step)
        options = [Options(scale=step + 1) for _ in range(2)][dist.get_rank()]
        inputs = x, options, np.linspace(step, 3, 7), [1, 2, 3, 1, 2, 3, 1]
        pipeline.step(inputs, y)
        whole.step(squared_error, inputs, y)
        assert_same_grads(pipeline, whole)
    return pipeline._steps.shapes["step"].strict


def test_objects_arrays_and_lists_as_inputs():
    assert run_on_ranks(2, _with_extras, plan_of(pp=2, micro_batches=3)) == [False] * 2
