"""Takes the setting that more frameworks run, where the other gains next to nothing."""

from collections.abc import Sequence
from dataclasses import replace

from pipeloom.simulator.costs.prices import price
from pipeloom.simulator.costs.step import RankCost
from pipeloom.simulator.plan.packed_draft import packed_if_large
from pipeloom.simulator.searching.best_first import Found
from pipeloom.simulator.searching.space import Space


def with_zero_1(space: Space, found: Found, limit_ms: float) -> Found:
    """Under a pipeline, `zero` 2 only hides 1's gather. `limit_ms` is per sequence."""
    setup = found.outline.setup
    if setup.zero != 2 or setup.pp == 1 or "zero" in space.question.fixed:
        return found
    plain = setup.replace(zero=1)
    if (
        space.question.wants_auto
        or space.plan(plain, (setup.schedule, setup.virtual_stages)) != plain
    ):
        return found
    old, ranks = found.outline.costs.ranks, price(plain, found.outline.stages).ranks
    ms = found.ms + _update_ms(ranks) - _update_ms(old)
    if ms > limit_ms * setup.global_batch_size:
        return found
    draft = found.draft  # The jobs cost the same, so they keep their pairs.
    draft = replace(draft, setup=plain, costs=replace(draft.costs, ranks=ranks))
    if [rank.resident_gib for rank in ranks] != [rank.resident_gib for rank in old]:
        return Found.of(draft)
    return Found(packed_if_large(draft), ms, found.gib)


def _update_ms(ranks: Sequence[RankCost]) -> float:
    """Return the end of the step, which all ranks start together."""
    return max(rank.optimizer_ms + rank.collective_ms.get("parameters", 0.0) for rank in ranks)
