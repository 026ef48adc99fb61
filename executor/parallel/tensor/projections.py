"""Finds a model's attention and MLP projections by their names, and checks that they can split."""

import re
from collections.abc import Collection
from typing import NamedTuple

from torch import nn

from pipeloom.executor.parallel.tensor.linear import ShardedLayer
from pipeloom.simulator.base.errors import InputError


class _Kind(NamedTuple):
    columns: tuple[str, ...]
    rows: tuple[str, ...]


ATTENTION = _Kind(("qkv_proj", "q_proj", "k_proj", "v_proj"), ("o_proj", "out_proj"))
_FUSED_MLP = ("gate_up_fused_proj", "gate_up_proj")
_MLP = _Kind((*_FUSED_MLP, "gate_proj", "up_proj"), ("down_proj",))
_HEAD_NORMS = ("q_norm", "k_norm")
_HEAD_COUNT = re.compile(r"(num_|n_)?(attention_|key_value_|kv_)?heads?")


class Projections(NamedTuple):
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


def find_projections(model: nn.Module) -> list[Projections]:
    blocks = []
    for path, module in model.named_modules():
        path = path or type(model).__name__
        for kind in (ATTENTION, _MLP):
            if not (columns := _linear_children(path, module, kind.columns)):
                continue
            rows = _linear_children(path, module, kind.rows)
            if len(rows) != 1:
                raise InputError(
                    f"{path} has {', '.join(columns)}, so it needs one row-parallel partner "
                    f"named {' or '.join(kind.rows)}."
                )
            blocks.append(Projections(path, module, kind, columns, *rows.popitem()))
    if not blocks:
        names = ", ".join(ATTENTION.columns + _MLP.columns)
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


def check_divisible(block: Projections, tp: int) -> None:
    head_dim = getattr(block.module, "head_dim", None) if block.kind is ATTENTION else None
    unit, what = (head_dim, "heads") if isinstance(head_dim, int) else (1, "features")
    counts = {
        f"{what} of {block.path}.{name}": [width // unit for width in block.sections(name)]
        for name in block.columns
    }
    counts[f"input features of {block.path}.{block.row_name}"] = [block.row.in_features]
    if block.kind is ATTENTION:
        counts[f"heads of {block.path}"] = [*head_counts(block.module).values()]
    for subject, sizes in counts.items():
        for size in sizes:
            if size % tp:
                raise InputError(f"tp {tp} does not divide the {size} {subject}.")
    widths = {linear.out_features for linear in block.columns.values()}
    for norm in head_norms([block]):
        if tp > 1 and unit > 1 and any(p.numel() in widths for p in norm.parameters()):
            raise InputError(f"{block.path} normalises across its heads, so they cannot be split.")


def find_sharded_region(model: nn.Module, blocks: list[Projections]) -> nn.Module:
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


def head_counts(owner: object) -> dict[str, int]:
    counts = ((name, value) for name, value in vars(owner).items() if type(value) is int)
    return {name: count for name, count in counts if _HEAD_COUNT.fullmatch(name)}


def head_norms(blocks: list[Projections]) -> list[nn.Module]:
    children = (child for block in blocks for child in block.module.named_children())
    return [child for name, child in children if name in _HEAD_NORMS]


def is_only_attention(block: Projections) -> bool:
    """A module that also holds a layer's norms or MLP must go on seeing the shard."""
    own = {*block.columns, block.row_name, *_HEAD_NORMS}
    return all(name.partition(".")[0] in own for name, _ in block.module.named_parameters())
