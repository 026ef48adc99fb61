"""Stored cuts name ops. Release 84efb19 wrote the samples of format 1."""

import json
from itertools import product
from zlib import crc32

import pytest

from pipeloom.simulator import InputError, Scenario, load_plan, make_plan, simulate
from pipeloom.simulator.costs.op import Op
from pipeloom.simulator.costs.ops import stage_ops_by_block
from pipeloom.simulator.plan import cuts
from pipeloom.simulator.plan.format_1 import format_1_op_ids
from pipeloom.simulator.plan.plan_file import plan_from_dict, plan_to_dict
from pipeloom.simulator.schedules.stages import Stage
from pipeloom.simulator.spec.resolver import resolve
from tests.paths import TESTS

SAMPLES = TESTS / "samples"
VARIANTS = ("", "-gpt-selective", "-gpt-sp-full", "-llama-full", "-llama-sp-selective")
BOTH = (False, True)


def sample(version, variant=""):
    return json.loads((SAMPLES / f"v{version}/plan-overlap{variant}.json").read_text())


def by_pair(document, suffix):
    return {
        tuple(pair): (overlap[f"backward_{suffix}"], overlap[f"forward_{suffix}"])
        for overlap in document["overlaps"]
        for pair in overlap["pairs"]
    }


def test_format_1s_op_lists_are_the_releases():
    lists = []
    for gated, qk_norm, (tp, sp), flash, recompute in product(
        BOTH, BOTH, ((1, False), (2, False), (2, True)), BOTH, ("none", "selective", "full")
    ):
        model = {"layers": 5, "hidden": 64, "heads": 8, "vocab": 256}
        keys = {"tp": tp, "sequence_parallel": sp, "flash_attention": flash, "recompute": recompute}
        setup = resolve(Scenario(model=model | {"gated_mlp": gated, "qk_norm": qk_norm}, **keys))
        for *ends, kind in product(BOTH, BOTH, "FBIW"):
            ops = format_1_op_ids(setup, Stage(0, range(1, 3), *ends), kind)
            lists.append([op.name for op in ops])
    # Of the names that the release's `stage_ops` gives for these, with `tp_overlap: none`.
    assert crc32(repr(lists).encode()) == 2946499740


@pytest.mark.parametrize("variant", VARIANTS)
def test_format_1s_counts_become_the_names_that_the_planner_wrote_in_format_2(variant):
    old, new = sample(1, variant), sample(2, variant)
    assert by_pair(old, "cuts") == by_pair(new, "cuts") != {}
    migrated = plan_from_dict(old)
    assert by_pair(plan_to_dict(migrated), "cuts_after") == by_pair(new, "cuts_after")
    assert migrated.pairs == plan_from_dict(new).pairs
    assert simulate(migrated).draft.costs.pairs.keys() == migrated.pairs.keys()


def test_a_cut_names_the_last_op_before_it():
    assert by_pair(sample(2), "cuts_after")["1B0", "1F1"] == (
        [["head", "all_reduce", 0], [1, "all_reduce", 0], [1, "all_reduce", 1]],
        [[1, "attention", 0], [1, "all_reduce", 0], [1, "up_proj", 0]],
    )


@pytest.mark.parametrize(("version", "variant"), [*product((1, 2), VARIANTS)])
def test_cuts_stay_at_their_ops_when_layers_gain_an_op(version, variant, monkeypatch):
    def with_new_op(*job):
        return [
            (block, (ops[0], Op("new", ()), *ops[1:]) if isinstance(block, int) else ops)
            for block, ops in stage_ops_by_block(*job)
        ]

    def ops_before_cuts(plan, blocks_of):
        paired, found = cuts.as_paired(plan.setup), []
        for pair in plan.pairs.values():
            for job, counts in zip(pair, pair.cuts):
                blocks = blocks_of(paired, plan.stages[job.stage], job.kind)
                ops = [(block, op.name) for block, listed in blocks for op in listed]
                found += [[op for op in ops[:count] if op[1] != "new"] for count in counts]
        return found

    path = SAMPLES / f"v{version}/plan-overlap{variant}.json"
    before = load_plan(path)
    monkeypatch.setattr(cuts, "stage_ops_by_block", with_new_op)
    after = load_plan(path)
    assert after.pairs != before.pairs
    assert ops_before_cuts(after, with_new_op) == ops_before_cuts(before, stage_ops_by_block)


def test_format_2s_counts_are_not_read():
    document = sample(2)
    expected = plan_from_dict(document).pairs
    document["overlaps"][0]["backward_cuts"] = [1, 999]
    del document["overlaps"][0]["forward_cuts"]
    assert plan_from_dict(document).pairs == expected


def test_a_cut_before_the_first_op_is_null():
    document = sample(1)
    document["overlaps"][0]["forward_cuts"][0] = 0
    saved = plan_to_dict(plan_from_dict(document))
    assert saved["overlaps"][0]["forward_cuts_after"][0] is None
    assert plan_from_dict(saved).pairs[0, "B", 0].cuts.forward[0] == 0


@pytest.mark.parametrize(
    ("cut", "cause"),
    [
        ([0, "up_prj", 0], "0F2 cannot overlap: .*'up_prj' in layer 0.*Did you mean 'up_proj'"),
        ([0, "rotary", 0], "'rotary' in layer 0, but the job runs no such op there"),
        ([1, "up_proj", 0], "in layer 1, but the job runs no op there"),
        (["head", "loss", 0], "in the head, but the job runs no op there"),
        ([0, "all_reduce", 2], "occurrence 2 of 'all_reduce' in layer 0, but the last one is 1"),
        (["tail", "loss", 0], "forward_cuts_after.1.0: should be 'embedding' or 'head'"),
        ([-1, "loss", 0], "forward_cuts_after.1.0: should be greater than or equal to 0"),
    ],
)
def test_a_cut_at_an_op_that_the_job_lacks_is_refused(cut, cause):
    document = sample(2)
    document["overlaps"][0]["forward_cuts_after"][1] = cut
    with pytest.raises(InputError, match=cause):
        plan_from_dict(document)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"forward_cuts": [2, 99]}, "a cut after op 99, but the job has 15 ops"),
        ({"pairs": [["7B0", "7F2"]]}, "7B0 cannot overlap: the stages are 0 to 1"),
    ],
)
def test_a_format_1_cut_outside_the_plan_is_refused(change, cause):
    document = sample(1)
    document["overlaps"][0] |= change
    with pytest.raises(InputError, match=cause):
        plan_from_dict(document)


def test_cuts_without_a_model_are_refused():
    document = plan_to_dict(make_plan(Scenario(pp=2, micro_batches=3)))
    with pytest.raises(InputError, match="the plan has no model"):
        plan_from_dict(document | {"overlaps": sample(2)["overlaps"]})
