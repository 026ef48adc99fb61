"""One layer's routing of one micro-batch: all of it that has no gradient.

Recomputation finds it in the context. It thus sends the same rows, and counts no token twice.
"""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from pipeloom.executor.parallel.expert.dispatch import Dispatch
from pipeloom.executor.parallel.expert.grouped import RowGroups
from pipeloom.executor.parallel.expert.peers import ExpertPeers
from pipeloom.executor.parallel.expert.permutation import Permutation
from pipeloom.executor.parallel.tensor.peers import InFlight


class Route:
    """`choices` is [batch, this peer's tokens, experts_per_token]. `report` gets the imbalance.

    Padding, where `unpadded` is false, is routed like any token, but `sequence_counts` omits it.
    """

    def __init__(
        self,
        choices: Tensor,
        experts: int,
        peers: ExpertPeers,
        report: Callable[[float], None] | None,
        unpadded: Tensor | None = None,
    ) -> None:
        self.choices, self._peers, self._report = choices, peers, report
        flat = choices.flatten(1)
        by_sequence = flat.new_zeros(len(flat), experts)
        self._by_sequence = by_sequence.scatter_add_(1, flat, torch.ones_like(flat))
        self._counts = InFlight(by_sequence.sum(0), None)
        if unpadded is not None:
            counted = unpadded.unsqueeze(-1).expand_as(choices).flatten(1).long()
            self._by_sequence = torch.zeros_like(by_sequence).scatter_add_(1, flat, counted)
        if peers.exchanges:
            self._counts = peers.start_counts(self._counts.result)

    @cached_property
    def permutation(self) -> Permutation:
        return Permutation(self.choices.flatten(0, 1))

    @cached_property
    def dispatch(self) -> Dispatch:
        dispatch = Dispatch(self._counts.wait(), self._peers)
        if self._report is not None:
            self._report(dispatch.imbalance)
        return dispatch

    @cached_property
    def groups(self) -> RowGroups:
        return self.dispatch.groups if self._peers.exchanges else RowGroups(self._counts.result)

    @cached_property
    def sequence_counts(self) -> InFlight:
        """[batch, experts]: the rows of each whole sequence. The first use starts the sum."""
        return self._peers.start_sequence_sum(self._by_sequence)
