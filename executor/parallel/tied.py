"""Tied parameters are copies of one weight in several stages. They start equal, and get one sum."""

from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pipeloom.executor.autograd.local import local, zero_grad_of
from pipeloom.executor.base.trees import TensorSpec
from pipeloom.executor.comm.collectives import as_summable, broadcast, gather_objects
from pipeloom.executor.comm.groups import AxisGroup, Groups
from pipeloom.executor.comm.host_flags import receive_flags, send_flags
from pipeloom.simulator.base.errors import InputError, suggest
from pipeloom.simulator.plan.plan import Plan

Member = tuple[int, str]  # A stage, and the name of one of its parameters.


class Tie(NamedTuple):
    """This rank's part of one group of tied parameters."""

    members: list[Member]
    copies: list[Tensor]
    peers: list[int]  # The other pipeline ranks that have a copy.
    group: dist.ProcessGroup | None  # None when no other rank has a copy.
    source: int  # The world rank that has the group's first member.

    @property
    def repeats(self) -> list[Tensor]:
        """This rank's copies but the group's first, which is the one that a norm counts."""
        return self.copies[1:] if self.source == dist.get_rank() else self.copies

    def equalise(self) -> None:
        first = local(self.copies[0])
        if self.group is not None:
            broadcast(first, self.source, self.group)
        for copy in self.copies[1:]:
            local(copy).copy_(first)

    def following(self, stages: Mapping[int, nn.Module], present: Container[Tensor]) -> "Tie":
        """Return the tie after its stages have changed. A copy that is gone is found by name."""
        if all(copy in present for copy in self.copies):
            return self
        parameters = _named_parameters(stages)
        for stage, name in self.members:
            if (stage, name) not in parameters:
                raise InputError(f"tied: stage {stage} no longer has the parameter '{name}'.")
        return self._replace(copies=[*dict.fromkeys(parameters[key] for key in self.members)])

    def sum_grads(self, grads: dict[Tensor, Tensor], rows: slice, pipeline: AxisGroup) -> None:
        """If no copy has a gradient, none gets one."""
        own = [grads[copy].to_dense() for copy in self.copies if copy in grads]
        sends = [send_flags([bool(own)], pipeline, peer, topic=0) for peer in self.peers]
        elsewhere = [receive_flags(1, pipeline, peer, topic=0)[0] for peer in self.peers]
        for send in sends:
            send.wait()
        if not own and not any(elsewhere):
            return
        total = sum(own[1:], own[0]).contiguous() if own else zero_grad_of(self.copies[0])
        if self.group is not None:
            dist.all_reduce(as_summable(torch.atleast_1d(total)[rows]), group=self.group)
        for index, copy in enumerate(copy for copy in self.copies if copy.requires_grad):
            grads[copy] = total.clone() if index else total


def find_ties(
    plan: Plan, groups: Groups, stages: Mapping[int, nn.Module], tied: Sequence[Sequence[Member]]
) -> list[Tie]:
    """Every rank calls this with the same `tied`. A mistake in it is refused on all of them."""
    if not tied:
        return []
    parameters = _named_parameters(stages)
    _check_members(groups, parameters, tied, len(plan.stages))
    ties = []
    for members in tied:
        ranks = list(dict.fromkeys(plan.stages[stage].rank for stage, _ in members))
        group = groups.among(sorted(ranks), use="tied") if len(ranks) > 1 else None
        if own := [key for key in members if key in parameters]:
            copies = [*dict.fromkeys(parameters[key] for key in own)]
            peers = [rank for rank in ranks if rank != groups.pp.position]
            ties.append(Tie(own, copies, peers, group, groups.pp.ranks[ranks[0]]))
    return ties


def as_members(tied: Any) -> list[list[Member]]:
    try:
        members = [[(int(stage), str(name)) for stage, name in group] for group in tied or ()]
    except (TypeError, ValueError):
        raise InputError(
            'tied is a list of groups of (stage, parameter name), as in [[(0, "embed.weight"), '
            '(3, "head.weight")]].'
        ) from None
    return [group for group in members if group]


def _named_parameters(stages: Mapping[int, nn.Module]) -> dict[Member, Tensor]:
    return {
        (index, name): parameter
        for index, stage in stages.items()
        for name, parameter in stage.named_parameters(remove_duplicate=False)
    }


def _check_members(
    groups: Groups,
    parameters: Mapping[Member, Tensor],
    tied: Sequence[Sequence[Member]],
    stage_count: int,
) -> None:
    own = {key: TensorSpec.of(parameter) for key, parameter in parameters.items()}
    gathered = gather_objects(own, groups.pp.host_group)
    specs = {key: spec for own in gathered for key, spec in own.items()}
    group_of: dict[Member, int] = {}
    for number, members in enumerate(tied):
        for stage, name in members:
            if not 0 <= stage < stage_count:
                raise InputError(f"tied: there is no stage {stage}; the plan has {stage_count}.")
            if (stage, name) not in specs:
                hint = suggest(name, (known for index, known in specs if index == stage))
                raise InputError(f"tied: stage {stage} has no parameter '{name}'. {hint}")
            if group_of.setdefault((stage, name), number) != number:
                raise InputError(f"tied: stage {stage}'s {name} is in two groups. Join them.")
        if len({specs[key] for key in members}) > 1:
            found = ", ".join(f"stage {key[0]}'s {key[1]} is {specs[key]}" for key in members)
            raise InputError(f"tied parameters must be alike, but {found}.")
