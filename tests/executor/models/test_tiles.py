"""Tiles and the ring's routes, against the mask that they stand for."""

import itertools
from types import SimpleNamespace

import pytest
import torch

from pipeloom.executor.models.tiled.attention import Pattern
from pipeloom.executor.models.tiled.kernels import Flash
from pipeloom.executor.models.tiled.tiles import Samples, Spans
from pipeloom.executor.parallel.context.peers import ContextPeers
from pipeloom.executor.parallel.context.ring import Ring
from pipeloom.simulator.costs.transformer.context_parallel import ring_transfers
from tests.executor.models.families import packed_positions

BATCH, TOKENS = 3, 24


def _expected(positions, window):
    """A query sees as far back as its position in its sample, and as the window."""
    back = torch.arange(TOKENS)[:, None] - torch.arange(TOKENS)
    return ((back >= 0) & (back <= positions[:, :, None]) & (back < window)).long()


def _count(seen, tile, query_places, key_places):
    if isinstance(spans := tile.visible, Spans):
        own = len(query_places)
        assert spans.bounds[-1] == BATCH * own and spans.longest == spans.bounds.diff().max()
        for start, stop in itertools.pairwise(spans.bounds.tolist()):
            places = query_places[start % own :][: stop - start]
            band = torch.ones(len(places), len(places)).tril().triu(1 - (spans.window or own))
            seen[start // own, places[:, None], places] += band.long()
        return
    queries, keys = query_places[tile.queries], key_places[tile.keys]
    assert keys.tolist() == [*range(TOKENS)[tile.key_places]]
    assert tile.visible == "all" or len(queries) == len(keys)
    shape = {"all": torch.clone, "lower": torch.tril, "upper": torch.triu}[tile.visible]
    seen[tile.rows, queries[:, None], keys] += shape(torch.ones(len(queries), len(keys)).long())


@pytest.mark.parametrize("cp", [1, 2, 3, 4, 6])
def test_every_visible_score_is_in_one_tile_and_no_other_is(cp):
    for window, seed, kernel in itertools.product(
        (None, 1, 2, 3, 4, 5, 8, 13), (None, 0, 1), (None, Flash())
    ):
        positions = None if seed is None else packed_positions(BATCH, TOKENS, seed)
        seen = torch.zeros(BATCH, TOKENS, TOKENS, dtype=torch.long)
        runner = SimpleNamespace(query=torch.empty(BATCH, 1, TOKENS // cp, 1), kernel=kernel)
        pieces = torch.arange(TOKENS).view(2 * cp, -1)
        for rank in range(cp):
            transfers = ring_transfers(TOKENS // cp, cp, window or TOKENS)
            ring = Ring(ContextPeers(cp, rank), transfers)
            pattern = Pattern(Samples(BATCH, TOKENS, positions), window, ring if cp > 1 else None)
            for step in range(transfers + 1):
                places = (pieces[[*ring.pieces(at, rank)]].flatten() for at in (0, step))
                query_places, key_places = places
                for tile in pattern.tiles(step, runner):
                    _count(seen, tile, query_places, key_places)
        whole = torch.arange(TOKENS).expand(BATCH, -1) if positions is None else positions
        assert torch.equal(seen, _expected(whole, window or TOKENS)), (window, seed, kernel)
