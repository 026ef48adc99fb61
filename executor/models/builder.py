"""Builds the built-in transformer from a plan: a rank's stages, their loss, and the whole model."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from pipeloom.executor.base.compilation import check_compiler
from pipeloom.executor.comm.groups import Groups
from pipeloom.executor.models.blocks import Build
from pipeloom.executor.models.pretrained import runnable_model
from pipeloom.executor.models.seeds import seed_weights
from pipeloom.executor.models.stage import TransformerStage
from pipeloom.executor.models.weights import find_weights
from pipeloom.executor.parallel.context.peers import ContextPeers
from pipeloom.executor.parallel.expert.peers import expert_peers
from pipeloom.executor.parallel.tensor.cross_entropy import cross_entropy
from pipeloom.executor.parallel.tensor.peers import Group, Peers
from pipeloom.executor.parallel.tensor.sharding import allocate, mark_partial_grad, sharding_of
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.plan.plan import Plan
from pipeloom.simulator.schedules.stages import Stage
from pipeloom.simulator.spec.scenario import DType
from pipeloom.simulator.spec.setup import Setup

DTYPES: dict[DType, torch.dtype] = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
}


def build_stage(
    plan: Plan,
    index: int,
    *,
    group: Group | None = None,
    seed: int = 0,
    device: torch.device | str = "cpu",
    dtype: torch.dtype | None = None,
    initialize: bool = True,
    groups: Groups | None = None,
) -> TransformerStage:
    """Return this rank's shard of a stage. `group` holds its tensor-parallel peers.

    Under `cp` it is the `DeviceMesh`, which has the context-parallel ones too.
    Experts find their peers in `groups`, which by default has the ranks in the plan's own order.

    The weights are the model's own if it has any, and else seeded. Without `initialize` they are
    left for the caller to load, and on the meta device for `parameter_loader`.
    """
    return build_part(
        plan.setup, plan.stages[index], group, seed, device, dtype, initialize, groups
    )


def build_whole(
    plan: Plan,
    *,
    seed: int = 0,
    device: torch.device | str = "cpu",
    dtype: torch.dtype | None = None,
    initialize: bool = True,
) -> TransformerStage:
    """Return the plan's model in one piece, unsharded, eager and without recomputation."""
    alone: dict[str, Any] = {"tp": 1, "cp": 1, "ep": 1, "expert_tp": None, "ep_overlap": False}
    setup = replace(plan.setup, **alone, sequence_parallel=False, recompute="none", compile=False)
    whole = Stage(0, range(runnable_model(setup).layers), has_embedding=True, has_head=True)
    return build_part(setup, whole, None, seed, device, dtype, initialize)


def build_part(
    setup: Setup,
    part: Stage,
    group: Group | None = None,
    seed: int = 0,
    device: torch.device | str = "cpu",
    dtype: torch.dtype | None = None,
    initialize: bool = True,
    groups: Groups | None = None,
) -> TransformerStage:
    """Like `build_stage`, for any run of layers."""
    model = runnable_model(setup)
    has_values = torch.device(device).type != "meta"
    if setup.compile and has_values:
        check_compiler(device)
    peers = _peers(setup, group)
    experts = expert_peers(setup, groups, peers.rank, device)
    context_peers = _context_peers(setup, group)._replace(log=experts.log)
    build = Build(setup, model, peers, context_peers, experts)
    with torch.device("meta"):  # The layers' own random start would cost time and a random state.
        stage = TransformerStage(build, part, seed)
    allocate(stage, device, dtype or DTYPES[setup.dtype])
    _mark_partial_grads(stage)
    if initialize and has_values:
        if weights := find_weights(setup):
            weights.load_into(stage)
        else:
            seed_weights(stage, model, seed)
    return stage


def parameter_loader(
    stage: TransformerStage, device: torch.device, seed: int, initialize: bool
) -> Callable[[str], Tensor]:
    """Return a function that makes one parameter of a stage, with the values of `build_part`.

    They are in fp32, for the master weights. Without `initialize` they are zeros.
    """
    if stage.setup.compile:
        check_compiler(device)
    model, empty = stage.model, dict(stage.named_parameters())
    weights = find_weights(stage.setup) if initialize else None
    if weights:
        weights.load_tensors(stage.named_buffers())

    def load(name: str) -> Tensor:
        dtype = torch.float32 if initialize else empty[name].dtype
        parameter = nn.Parameter(torch.zeros(empty[name].shape, device=device, dtype=dtype))
        vars(parameter).update(vars(empty[name]))
        if weights:
            weights.load_tensors([(name, parameter)])
        elif initialize:
            seed_weights(_with_only(name, parameter), model, seed)
        return parameter

    return load


def _with_only(name: str, parameter: nn.Parameter) -> nn.Module:
    module = nn.Module()
    module._parameters[name] = parameter  # `register_parameter` refuses a name with dots.
    return module


def make_loss(
    setup: Setup, group: Group | None = None
) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """Return the loss of the last stage's logits, as a sum and a count of the targets."""
    vocab = runnable_model(setup).vocab
    return partial(cross_entropy, peers=_peers(setup, group), vocab=vocab, compiles=setup.compile)


def tied_groups(plan: Plan) -> list[list[tuple[int, str]]]:
    """Return the copies of a parameter that different stages hold, as (stage, name)."""
    last = len(plan.stages) - 1
    if last == 0 or not runnable_model(plan.setup).tied_embeddings:
        return []
    return [[(0, "embedding.weight"), (last, "embedding.weight")]]


def _peers(setup: Setup, group: Group | None) -> Peers:
    if isinstance(group, DeviceMesh) and setup.tp == 1 and setup.cp > 1:
        group = None  # A mesh may leave out an axis of size 1.
    peers = Peers(group, setup.sequence_parallel, setup.tp_overlap in ("weight_grad", "best"))
    if peers.size != setup.tp:
        raise InputError(f"the plan has tp {setup.tp}, but the group has {peers.size} ranks.", "tp")
    return peers


def _context_peers(setup: Setup, mesh: Group | None) -> ContextPeers:
    if setup.cp == 1:
        return ContextPeers()
    if isinstance(mesh, DeviceMesh) and "cp" in (mesh.mesh_dim_names or ()):
        group = mesh.get_group("cp")
        if group.size() == setup.cp:
            return ContextPeers(setup.cp, group.rank(), group)
    raise InputError(
        f"the plan has cp {setup.cp}, so its stages need a mesh with an axis 'cp' of that size.",
        "cp",
    )


def _mark_partial_grads(stage: TransformerStage) -> None:
    peers = stage.peers
    for name, parameter in stage.named_parameters():
        sees_some_heads = peers.size > 1 and name.endswith(("q_norm.weight", "k_norm.weight"))
        routes_some = peers.size > 1 and name.endswith("router.weight")
        is_whole = sharding_of(parameter) is None and ".expert_" not in name
        if is_whole and (peers.sequence_parallel or sees_some_heads or routes_some):
            mark_partial_grad(parameter)
