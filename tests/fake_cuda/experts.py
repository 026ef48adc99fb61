"""A fake router's choices have no values, so the host is told that they are spread evenly."""

import torch

from pipeloom.executor.models.experts.route import Route
from pipeloom.executor.parallel.expert import dispatch


def install():
    begin, read, routed = Route.__init__, dispatch.read_counts, []

    def begin_and_note(route, choices, *args):
        routed[:] = [choices.numel()]
        begin(route, choices, *args)

    def read_even_counts(counts):
        experts = counts.size(-1)
        return read(counts) * torch.bincount(torch.arange(*routed) % experts, minlength=experts)

    Route.__init__, dispatch.read_counts = begin_and_note, read_even_counts
