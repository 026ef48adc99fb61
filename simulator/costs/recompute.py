"""What a layer's forward saves under each `recompute`, and which ops its backward runs again."""

from collections.abc import Iterator, Sequence
from itertools import count, groupby
from math import prod
from typing import NamedTuple

from pipeloom.simulator.costs.op import Op
from pipeloom.simulator.costs.transformer.node import Node, Part
from pipeloom.simulator.costs.workload import Workload
from pipeloom.simulator.spec.models.layers import DenseMlp, GroupedQueryAttention, LayerSpec
from pipeloom.simulator.spec.scenario import RecomputedPart

# Megatron's --recompute-modules: core_attn with mla_up_proj, mlp, and moe.
_PARTS: dict[RecomputedPart, tuple[Part, ...]] = {
    "attention": ("latent_up", "attention_core"),
    "mlp": ("mlp",),
    "experts": ("experts",),
}
_HALVES: dict[Part | None, str] = {
    "attention": "attention",
    "latent_up": "attention",
    "attention_core": "attention",
    "mlp": "mlp",
    "experts": "mlp",
}


class Region(NamedTuple):
    """Neighbouring nodes. The backward runs `redone` first, and then their gradient ops."""

    nodes: Sequence[Node]
    saved: Sequence[int]  # By each node's forward.
    redone: Sequence[Op] = ()

    @property
    def recomputed_bytes(self) -> int:
        return max(0, sum(map(_saved, self.nodes)) - sum(self.saved))


def kept(nodes: Sequence[Node]) -> Region:
    return Region(nodes, [*map(_saved, nodes)])


def layer_regions(work: Workload, spec: LayerSpec, nodes: Sequence[Node]) -> list[Region]:
    """Return the layer's regions in the forward's order."""
    if work.recompute == "none":
        return [kept(nodes)]
    if work.recompute == "full":
        whole = _from_input(nodes, prod(work.residual_shape) * work.residual_bytes)
        return [_stopping_early(whole) if work.framework.recompute_stops_early else whole]
    if work.recompute == "selective":
        if work.framework.selective == "alternate_matmuls":
            return [_alternate_matmuls(work, spec, nodes)]
        return _by_part(work, nodes, {"attention_core"})
    parts = {part for name in work.recompute for part in _PARTS.get(name, ())}
    if "norms" not in work.recompute:
        return _by_part(work, nodes, parts)
    return [*_with_norms(work, nodes, parts)]


def end_regions(work: Workload, nodes: Sequence[Node]) -> list[Region]:
    """In the embedding and the head, only the layers of multi-token prediction are recomputed."""
    regions: list[Region] = []
    for own, group in groupby(nodes, lambda node: node.part in ("embedding", "head")):
        run = list(group)
        regions += [kept(run)] if own else layer_regions(work, work.model.layer_specs[-1], run)
    return regions


def _saved(node: Node) -> int:
    return node.forward.saved_bytes if node.forward else 0


def _forward_ops(nodes: Sequence[Node]) -> list[Op]:
    return [node.forward for node in nodes if node.forward]


def _from_input(nodes: Sequence[Node], input_bytes: int) -> Region:
    first = next(index for index, node in enumerate(nodes) if node.forward)
    saved = [input_bytes * (index == first) for index in range(len(nodes))]
    return Region(nodes, saved, _forward_ops(nodes))


def _stopping_early(region: Region) -> Region:
    """torch's checkpoint stops at the last tensor to be saved. A matmul saves before it runs."""
    last = max(index for index, op in enumerate(region.redone) if op.saved_bytes)
    return region._replace(redone=region.redone[: last + (not region.redone[last].outputs)])


def _by_part(work: Workload, nodes: Sequence[Node], parts: set[Part]) -> list[Region]:
    # Queries, keys and values that are made again from the latents need not be saved.
    from_latents = "latent_up" in parts and any(node.part == "latent_up" for node in nodes)
    regions = []
    for half, group in groupby(nodes, lambda node: node.part in parts and _HALVES[node.part]):
        run = list(group)
        if half == "mlp":
            regions.append(_from_input(run, _norm_output_bytes(work)))
        elif half == "attention":
            saved = [
                0 if from_latents and node.part == "attention_core" else node.checkpoint_bytes
                for node in run
            ]
            regions.append(Region(run, saved, _forward_ops(run)))
        else:
            regions.append(kept(run))
    return regions


def _norm_output_bytes(work: Workload) -> int:
    return prod(work.residual_shape) * work.value_bytes


def _with_norms(work: Workload, nodes: Sequence[Node], parts: set[Part]) -> Iterator[Region]:
    """The attention or MLP after a norm does not save its input, which the norm makes again."""
    norm: list[Op] = []
    for half, group in groupby(nodes, lambda node: _HALVES.get(node.part)):
        run = list(group)
        regions = _by_part(work, run, parts)
        if half and norm:
            saved = [size for region in regions for size in region.saved]
            reader = next(index for index, size in enumerate(saved) if size)
            saved[reader] = max(0, saved[reader] - _norm_output_bytes(work))
            regions = [Region(run, saved, norm + [op for each in regions for op in each.redone])]
        yield from regions
        norm = _forward_ops(run[-1:]) if run[-1].part == "norms" else []


def _alternate_matmuls(work: Workload, spec: LayerSpec, nodes: Sequence[Node]) -> Region:
    """torchtitan's policy: save the results of fused attention, of every other matmul, and of
    reduce-scatters and all-to-alls. Its q, k and v, and its gate and up, are separate matmuls.
    """
    sections: dict[str, Sequence[int]] = {}
    if isinstance(spec.attention, GroupedQueryAttention):
        sections["qkv_proj"] = spec.attention.qkv_sections
    if isinstance(spec.mlp, DenseMlp):
        sections["up_proj"] = spec.mlp.up_sections
    heads = spec.attention.heads // work.tp
    attention_bytes = work.tokens * heads * spec.attention.value_dim * work.value_bytes
    saved = [*_from_input(nodes, prod(work.residual_shape) * work.residual_bytes).saved]
    redone: list[Op] = []
    matmuls = count()
    for index, node in enumerate(nodes):
        if (op := node.forward) is None:
            continue
        if node.part == "attention_core" and work.flash_attention:
            saved[index] += attention_bytes
            attention_bytes = 0
        elif op.collective and op.collective.kind == "reduce_scatter":
            saved[index] += _norm_output_bytes(work)
        elif op.collective and op.collective.kind == "all_to_all":
            saved[index] += node.output_bytes or op.bytes
        elif op.flops and node.weight_grad:
            widths = sections.get(op.name, (1,))
            share = sum(width for width in widths if next(matmuls) % 2) / sum(widths)
            saved[index] += round(node.output_bytes * (1 - share))
            redone += [_share_of(op, share)] if share else []
        else:
            redone.append(op)
    return Region(nodes, saved, redone)


def _share_of(matmul: Op, share: float) -> Op:
    """Return the matmul that makes only a share of the output's columns."""
    *leading, columns = matmul.shape
    return matmul._replace(
        shape=(*leading, round(columns * share)),
        flops=round(matmul.flops * share),
        bytes=round(matmul.bytes * share),
        outputs=round(matmul.outputs * share),
    )
