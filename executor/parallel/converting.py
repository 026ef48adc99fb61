"""Makes an existing model tensor-parallel, by the names of its linear layers.

Only that instance changes: its projections are replaced, and under sequence parallelism a few of
its modules and parameters get hooks.
"""

import copy
import inspect
import re
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pipeloom.executor.parallel.boundaries import gather_sequence, split_sequence
from pipeloom.executor.parallel.linear import (
    ColumnParallelLinear,
    RowParallelLinear,
    ShardedLayer,
    gather_once,
)
from pipeloom.executor.parallel.peers import Group, Peers, process_group
from pipeloom.executor.parallel.sharding import allocate, load_whole
from pipeloom.simulator.errors import InputError

Model = TypeVar("Model", bound=nn.Module)


class _Kind(NamedTuple):
    columns: tuple[str, ...]
    rows: tuple[str, ...]


_ATTENTION = _Kind(("qkv_proj", "q_proj", "k_proj", "v_proj"), ("o_proj", "out_proj"))
_FUSED_MLP = ("gate_up_fused_proj", "gate_up_proj")
_MLP = _Kind((*_FUSED_MLP, "gate_proj", "up_proj"), ("down_proj",))
_SUMMED = "pipeloom_grad_is_summed"
_HEAD_NORMS = ("q_norm", "k_norm")
_HEAD_COUNT = re.compile(r"(num_|n_)?(attention_|key_value_|kv_)?heads?")


class _Block(NamedTuple):
    """A module's column layers, and the row layer that ends them."""

    path: str
    module: nn.Module
    kind: _Kind
    columns: dict[str, nn.Linear]
    row_name: str
    row: nn.Linear

    def sections(self, name: str) -> tuple[int, ...]:
        width = self.columns[name].out_features
        if name in _FUSED_MLP:
            return (width // 2, width // 2)
        if name == "qkv_proj":
            query = self.row.in_features
            return (query, (width - query) // 2, (width - query) // 2)
        return (width,)


def parallelize(
    model: Model, mesh: Group, *, sequence_parallel: bool = False, overlap: bool = True
) -> Model:
    """Split the attention and MLP projections of `model` over `mesh`, in place, and return it.

    Every peer must start from the same weights. Under sequence parallelism, a model with an
    embedding still takes and returns whole sequences, and anything else takes and returns sequence
    shards. After a backward, the gradient of every parameter that stays replicated is whole.
    """
    peers = Peers(mesh, sequence_parallel, overlap)
    blocks = _find_blocks(model)
    for block in blocks:  # Before anything changes.
        _check_divisible(block, peers.size)
    sharded_region = _sharded_region(model, blocks) if peers.sequence_parallel else None
    for block in blocks:
        _convert(block, peers)
    if peers.size == 1:
        return model
    if sharded_region is not None and sharded_region is not model:
        layers = list(sharded_region.children())
        _change_input(layers[0], partial(split_sequence, peers=peers))
        _change_output(layers[-1], partial(gather_sequence, peers=peers))
    # These see only some of the tokens, or only some of the heads.
    partly_seen = _head_norms(blocks) if sharded_region is None else [sharded_region]
    sum_replicated_gradients(nn.ModuleList(partly_seen), mesh)
    return model


def sum_replicated_gradients(module: nn.Module, mesh: Group) -> None:
    """From now on, sum the gradients of `module`'s unsharded parameters over the peers.

    That is what norms need when they see only a sequence shard. The tensor-parallel layers inside
    `module` are left alone. Each backward sums its own gradients, so accumulating them is safe.
    """
    group = process_group(mesh)

    def total(grad: Tensor) -> Tensor:
        grad = grad.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(grad, group=group)
        return grad

    plain = (part for part in module.modules() if not isinstance(part, ShardedLayer))
    for parameter in (parameter for part in plain for parameter in part.parameters(recurse=False)):
        if _SUMMED in vars(parameter) or not parameter.is_floating_point():
            continue
        # A frozen parameter takes no hook, but may be thawed later.
        trained = parameter.requires_grad
        parameter.requires_grad_().register_hook(total)
        parameter.requires_grad_(trained)
        vars(parameter)[_SUMMED] = True


def _find_blocks(model: nn.Module) -> list[_Block]:
    blocks = []
    for path, module in model.named_modules():
        path = path or type(model).__name__
        for kind in (_ATTENTION, _MLP):
            if not (columns := _linear_children(path, module, kind.columns)):
                continue
            rows = _linear_children(path, module, kind.rows)
            if len(rows) != 1:
                raise InputError(
                    f"{path} has {', '.join(columns)}, so it needs one row-parallel partner "
                    f"named {' or '.join(kind.rows)}."
                )
            blocks.append(_Block(path, module, kind, columns, *rows.popitem()))
    if not blocks:
        names = ", ".join(_ATTENTION.columns + _MLP.columns)
        raise InputError(f"{type(model).__name__} has no linear layer named any of: {names}.")
    return blocks


def _linear_children(path: str, module: nn.Module, names: Collection[str]) -> dict[str, nn.Linear]:
    found = {}
    for name, child in module.named_children():
        if name not in names:
            continue
        if isinstance(child, ShardedLayer):
            raise InputError(f"{path}.{name} is tensor-parallel already.")
        if type(child) is not nn.Linear:
            raise InputError(f"{path}.{name} is a {type(child).__name__}, not a plain nn.Linear.")
        found[name] = child
    return found


def _check_divisible(block: _Block, tp: int) -> None:
    head_dim = getattr(block.module, "head_dim", None) if block.kind is _ATTENTION else None
    unit, what = (head_dim, "heads") if isinstance(head_dim, int) else (1, "features")
    counts = {
        f"{what} of {block.path}.{name}": [width // unit for width in block.sections(name)]
        for name in block.columns
    }
    counts[f"input features of {block.path}.{block.row_name}"] = [block.row.in_features]
    if block.kind is _ATTENTION:
        counts[f"heads of {block.path}"] = [*_head_counts(block.module).values()]
    for subject, sizes in counts.items():
        for size in sizes:
            if size % tp:
                raise InputError(f"tp {tp} does not divide the {size} {subject}.")
    widths = {linear.out_features for linear in block.columns.values()}
    for norm in _head_norms([block]):
        if tp > 1 and unit > 1 and any(p.numel() in widths for p in norm.parameters()):
            raise InputError(f"{block.path} normalises across its heads, so they cannot be split.")


def _sharded_region(model: nn.Module, blocks: list[_Block]) -> nn.Module:
    """Return the module inside which hidden states are sequence shards."""
    if not any(isinstance(module, nn.Embedding) for module in model.modules()):
        return model
    for module in model.modules():
        if isinstance(module, nn.ModuleList | nn.Sequential):
            inside = set(module.modules())
            has_embedding = any(isinstance(part, nn.Embedding) for part in inside)
            if not has_embedding and all(block.module in inside for block in blocks):
                return module
    raise InputError(
        f"sequence parallelism needs {type(model).__name__} to keep its layers in one ModuleList "
        "or Sequential, apart from its embedding."
    )


def _convert(block: _Block, peers: Peers) -> None:
    for name in block.columns:
        _replace(block.module, name, ColumnParallelLinear, block.sections(name), peers)
    _replace(block.module, block.row_name, RowParallelLinear, block.row.out_features, peers)
    if block.kind is not _ATTENTION:
        return
    for name, count in _head_counts(block.module).items():
        setattr(block.module, name, count // peers.size)
    config = getattr(block.module, "config", None)
    if "qkv_proj" in block.columns and config is not None:  # Phi-3 cuts its output by the config.
        own = copy.copy(config)
        for name, count in _head_counts(config).items():
            setattr(own, name, count // peers.size)
        block.module.config = own
    if peers.sequence_parallel and _is_only_attention(block):
        # Attention reads the sequence's length off its input, and q, k and v share one gather.
        _change_input(block.module, partial(gather_once, peers=peers))


def _replace(
    parent: nn.Module,
    name: str,
    layer_type: Callable[..., ShardedLayer],
    outputs: object,
    peers: Peers,
) -> None:
    linear = getattr(parent, name)
    has_bias = linear.bias is not None
    layer = layer_type(linear.in_features, outputs, peers, bias=has_bias, device="meta")
    allocate(layer, linear.weight.device, linear.weight.dtype)
    for key, whole in linear.named_parameters():
        parameter = layer.get_parameter(key).requires_grad_(whole.requires_grad)
        load_whole(parameter, whole)
    setattr(parent, name, layer.train(linear.training))


def _head_counts(owner: object) -> dict[str, int]:
    counts = ((name, value) for name, value in vars(owner).items() if type(value) is int)
    return {name: count for name, count in counts if _HEAD_COUNT.fullmatch(name)}


def _head_norms(blocks: list[_Block]) -> list[nn.Module]:
    children = (child for block in blocks for child in block.module.named_children())
    return [child for name, child in children if name in _HEAD_NORMS]


def _is_only_attention(block: _Block) -> bool:
    """A module that also holds a layer's norms or MLP must go on seeing the shard."""
    own = {*block.columns, block.row_name, *_HEAD_NORMS}
    return all(name.partition(".")[0] in own for name, _ in block.module.named_parameters())


def _change_input(module: nn.Module, change: Callable[[Tensor], Tensor]) -> None:
    def hook(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args:
            return (change(args[0]), *args[1:]), kwargs
        name = next(iter(inspect.signature(module.forward).parameters))
        return args, kwargs | {name: change(kwargs[name])}

    module.register_forward_pre_hook(hook, with_kwargs=True)


def _change_output(module: nn.Module, change: Callable[[Tensor], Tensor]) -> None:
    def hook(_: nn.Module, args: object, output: Any) -> Any:
        return (change(output[0]), *output[1:]) if isinstance(output, tuple) else change(output)

    module.register_forward_hook(hook)
