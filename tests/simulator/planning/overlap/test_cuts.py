import json
import random
from collections import Counter
from itertools import combinations, combinations_with_replacement

import pytest

from pipeloom.simulator.planning.overlap import best
from pipeloom.simulator.planning.overlap.best import best_cuts
from pipeloom.simulator.planning.overlap.blocks import cut_in_blocks
from pipeloom.simulator.planning.overlap.cutter import _are_valid
from pipeloom.simulator.planning.overlap.ops_file import OpsFile
from pipeloom.simulator.planning.overlap.paddle import paddle_cuts
from pipeloom.simulator.planning.overlap.streams import OpLists, StreamOp, pauses, time_pair
from pipeloom.simulator.results.overlap_report import cut_lists
from pipeloom.simulator.schedules.jobs import Cuts
from tests.paths import TESTS

RECORDED = json.loads((TESTS / "data/overlap_cuts.json").read_text())
CASES = {case["name"]: OpsFile.parse(case) for case in RECORDED}


def compute(us):
    return StreamOp("compute", us, False)


def collective(us):
    return StreamOp("all_reduce", us, True)


@pytest.mark.parametrize("name", CASES)
def test_paddles_rule_gives_the_cuts_that_paddle_made(name):
    case = CASES[name]
    expected = Cuts(tuple(case.backward_cuts), tuple(case.forward_cuts))
    assert paddle_cuts(case.lists(), case.window_us) == expected


def test_paddles_rule_ends_cleanly_when_the_forward_runs_out():
    lists = OpLists((compute(9), collective(400)) * 3, (compute(100), compute(100)))
    assert paddle_cuts(lists) == Cuts((2,), (2,))


def test_best_hides_what_paddle_cannot_on_eight_layers():
    lists = CASES["8 GPT layers"].lists()
    assert cut_lists(lists, "paddle", 400).hidden_fraction == pytest.approx(0.175, abs=5e-4)
    assert cut_lists(lists, "best", 400).hidden_fraction >= 0.97
    assert cut_lists(lists, "none", 400).hidden_fraction == 0


def test_two_streams_worked_by_hand():
    lists = CASES["two all-reduces each way"].lists()
    timing = time_pair(lists, Cuts((2, 4), (2, 4)))
    starts = [span.start_us for span in timing.spans]
    assert starts == [0, 500, 500, 900, 900, 1400, 1400, 1800, 1800, 2300]
    assert timing[1:] == (500, 2300, 2600)


@pytest.mark.parametrize(("collective_us", "end_us"), [(1000, 1000), (55, 105)])
def test_compute_slows_only_while_a_collective_runs(collective_us, end_us):
    lists = OpLists((collective(collective_us),), (compute(100),), slowdown=0.1)
    timing = time_pair(lists, Cuts((1,), (1,)))
    assert timing.end_us == pytest.approx(end_us)
    assert timing.spans[1].end_us == pytest.approx(min(110, end_us))


def every_cutting(lists):
    stops, places = pauses(lists.backward), range(len(lists.forward) + 1)
    for count in range(len(stops) + 1):
        for backward in combinations(stops, count):
            for forward in combinations_with_replacement(places, count):
                yield Cuts(backward, forward)


@pytest.mark.parametrize("seed", range(150))
def test_best_equals_brute_force(seed):
    rng = random.Random(seed)

    def ops():
        kinds = [rng.choice([compute, compute, collective]) for _ in range(rng.randint(0, 8))]
        return tuple(kind(rng.choice([0, 20, 90, 250, 400, 1000])) for kind in kinds)

    lists = OpLists(ops(), ops(), slowdown=rng.choice([0, 0, 0.15]))
    cuts = best_cuts(lists)
    fastest_us = min(time_pair(lists, each).end_us for each in every_cutting(lists))
    assert time_pair(lists, cuts).end_us == pytest.approx(fastest_us)
    assert set(cuts.backward) <= set(pauses(lists.backward))


def layers(count):
    backward = (compute(310), collective(400), compute(90), compute(700), collective(350))
    forward = (compute(40), compute(260), collective(400), compute(420), collective(350))
    return OpLists(backward * count + (compute(5),), (compute(7),) + forward * count, 0.1)


def test_the_work_of_best_grows_no_faster_than_the_layers(monkeypatch):
    calls = Counter()

    def counted(*arguments):
        calls[depth] += 1
        return unbeaten(*arguments)

    unbeaten = best._unbeaten
    monkeypatch.setattr(best, "_unbeaten", counted)
    for depth in (700, 4000):
        best._block_cuts.cache_clear()
        best_cuts.__wrapped__(layers(depth))
    assert 0 < calls[4000] < 6 * calls[700]


def test_cutting_in_blocks_is_valid_and_loses_almost_nothing():
    lists = layers(130)
    cuts = cut_in_blocks(lists, best._block_cuts)
    assert _are_valid(cuts, lists)
    assert time_pair(lists, cuts).end_us < 1.005 * time_pair(lists, best_cuts(lists)).end_us


@pytest.mark.parametrize("width", [1, 4, 16])
def test_skipping_hopeless_states_changes_no_cut(monkeypatch, width):
    rng = random.Random(width)

    def ops():
        kinds = rng.choices([compute, compute, collective], k=40)
        return tuple(kind(rng.choice([0, 20, 90.1, 250, 400.7])) for kind in kinds)

    cases = [OpLists(ops(), ops(), rng.choice([0, 0.15])) for _ in range(15)]
    skipping = [best._searched(lists, width) for lists in cases]
    monkeypatch.setattr(best, "_MARGIN_US", 1e9)
    assert skipping == [best._searched(lists, width) for lists in cases]
