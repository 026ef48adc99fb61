"""Makes an existing model tensor-parallel, by the names of its linear layers.

Only that instance changes: its projections are replaced, and under sequence parallelism a few of
its modules and parameters get hooks.
"""

import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pipeloom.executor.parallel.tensor.boundaries import gather_sequence, split_sequence
from pipeloom.executor.parallel.tensor.linear import (
    ColumnParallelLinear,
    RowParallelLinear,
    ShardedLayer,
    gather_once,
)
from pipeloom.executor.parallel.tensor.peers import Group, Peers
from pipeloom.executor.parallel.tensor.projections import (
    ATTENTION,
    Projections,
    check_divisible,
    find_projections,
    find_sharded_region,
    head_counts,
    head_norms,
    is_only_attention,
)
from pipeloom.executor.parallel.tensor.sharding import allocate, load_whole

Model = TypeVar("Model", bound=nn.Module)

_SUMMED = "pipeloom_grad_is_summed"


def parallelize(
    model: Model, mesh: Group | None, *, sequence_parallel: bool = False, overlap: bool = True
) -> Model:
    """Split the attention and MLP projections of `model` over `mesh`, in place, and return it.

    Every peer must start from the same weights. Under sequence parallelism, a model with an
    embedding still takes and returns whole sequences, and anything else takes and returns sequence
    shards. After a backward, the gradient of every parameter that stays replicated is whole.
    A `mesh` of None stands for one process.
    """
    peers = Peers(mesh, sequence_parallel, overlap)
    blocks = find_projections(model)
    for block in blocks:  # Before anything changes.
        check_divisible(block, peers.size)
    sharded_region = find_sharded_region(model, blocks) if peers.sequence_parallel else None
    for block in blocks:
        _convert(block, peers)
    if peers.size == 1:
        return model
    if sharded_region is not None and sharded_region is not model:
        layers = list(sharded_region.children())
        _change_input(layers[0], partial(split_sequence, peers=peers))
        _change_output(layers[-1], partial(gather_sequence, peers=peers))
    # These see only some of the tokens, or only some of the heads.
    partly_seen = head_norms(blocks) if sharded_region is None else [sharded_region]
    sum_replicated_gradients(nn.ModuleList(partly_seen), mesh)
    return model


def sum_replicated_gradients(module: nn.Module, mesh: Group | None) -> None:
    """From now on, sum the gradients of `module`'s unsharded parameters over the peers.

    That is what norms need when they see only a sequence shard. The tensor-parallel layers inside
    `module` are left alone. Each backward sums its own gradients, so accumulating them is safe.
    """
    peers = Peers(mesh)
    if peers.size == 1:
        return

    def total(grad: Tensor) -> Tensor:
        grad = grad.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(grad, group=peers.group)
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


def _convert(block: Projections, peers: Peers) -> None:
    for name in block.columns:
        _replace(block.module, name, ColumnParallelLinear, block.sections(name), peers)
    _replace(block.module, block.row_name, RowParallelLinear, block.row.out_features, peers)
    if block.kind is not ATTENTION:
        return
    for name, count in head_counts(block.module).items():
        setattr(block.module, name, count // peers.size)
    config = getattr(block.module, "config", None)
    if "qkv_proj" in block.columns and config is not None:  # Phi-3 cuts its output by the config.
        own = copy.copy(config)
        for name, count in head_counts(config).items():
            setattr(own, name, count // peers.size)
        block.module.config = own
    if peers.sequence_parallel and is_only_attention(block):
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
