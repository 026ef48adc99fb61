"""`ep_overlap`: pairs that are cut around the experts' all-to-alls."""

from itertools import pairwise

import pytest

from pipeloom.simulator import InputError, Scenario, load_plan, make_plan, save_plan, simulate
from pipeloom.simulator.costs.ops import stage_ops
from pipeloom.simulator.engine.memory import peak_memory_gib
from pipeloom.simulator.engine.scorer import score
from pipeloom.simulator.plan.checker import check_plan
from pipeloom.simulator.plan.cuts import as_paired
from pipeloom.simulator.planning.overlap.orders import pairable_orders
from pipeloom.simulator.planning.planner import make_draft
from pipeloom.simulator.results.overlap_report import overlap_report
from pipeloom.simulator.schedules import SCHEDULES
from pipeloom.simulator.schedules.shape import Shape
from pipeloom.simulator.spec.resolver import resolve

MODEL = {"layers": 6, "hidden": 4096, "heads": 32, "ffn_hidden": 8192, "vocab": 1024}
MODEL |= {"gated_mlp": True, "experts": 32, "experts_per_token": 8, "expert_ffn_hidden": 1536}
PLAIN = Scenario(
    model=MODEL, pp=3, dp=16, ep=16, zero=1, micro_batches=9, seq_len=8192, schedule="DualPipeV"
)
PAIRED = PLAIN.replace(ep_overlap=True)


def drafted(scenario):
    return make_draft(resolve(scenario))


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"schedule": "Interleaved1F1B"},
        {"schedule": "1F1B", "pp": 1},
        {"schedule": "ZBV"},
        {"schedule": "ZBH2", "framework": {"all_to_all_slowdown": 0.15}},
        {"recompute": "full", "recompute_layers": [1, 0, 0, 1, 1, 0]},
        {"recompute": ["experts", "norms"]},
        {"zero": 3, "dp": 32},
    ],
)
def test_pairs_shorten_the_step_and_survive_a_plan_file(keys, tmp_path):
    plan = make_plan(PAIRED.replace(**keys))
    check_plan(plan)
    result = simulate(plan)
    assert result.step_ms < 0.99 * score(drafted(PLAIN.replace(**keys)))
    assert result.step_ms == pytest.approx(score(result.draft))
    for backward, _, cuts in {pair.cuts: pair for pair in plan.pairs.values()}.values():
        ops = stage_ops(as_paired(plan.setup), plan.stages[backward.stage], backward.kind)
        assert {ops[cut - 1].name for cut in cuts.backward} == {"all_to_all"}
    save_plan(plan, tmp_path / "plan.json")
    loaded = load_plan(tmp_path / "plan.json")
    assert loaded.pairs == plan.pairs
    assert simulate(loaded).peak_memory_gib == result.peak_memory_gib


def test_no_schedule_gets_slower():
    for name in SCHEDULES:
        plain, paired = (drafted(each.replace(schedule=name)) for each in (PLAIN, PAIRED))
        assert score(paired) <= score(plain), name


def test_nothing_is_gained_while_the_host_cannot_keep_up():
    slow_host = {"framework": {"expert_host_us": 100_000}}
    plain, paired = (score(drafted(each.replace(**slow_host))) for each in (PLAIN, PAIRED))
    assert paired == pytest.approx(plain)


def test_dual_pipe_v_can_be_paired_as_deepseek_pairs_it():
    # In DualPipeV's steps 4 and 5, a forward goes with a backward of the rank's other stage.
    shape, schedule = Shape(4, 2, 11), SCHEDULES["DualPipeV"]
    order = next(pairable_orders(schedule.jobs(shape), schedule.placement(shape)))
    for rank, jobs in enumerate(order):
        pairs = [(a, b) for a, b in pairwise(jobs) if (a.kind, b.kind) == ("B", "F")]
        assert len(pairs) == 2 * (11 - 2 * 4 + rank + 1) + 4 - rank - 1
        assert all(backward.stage != forward.stage for backward, forward in pairs)


def test_a_pair_hides_no_more_than_its_all_to_alls():
    draft = drafted(PAIRED.replace(tp=2, dp=8, expert_tp=1, sequence_parallel=True))
    assert draft.pairs
    for backward, forward, _ in draft.pairs.values():
        jobs = [draft.costs.stages[job.stage].jobs[job.kind] for job in (backward, forward)]
        saved_ms = sum(job.ms for job in jobs) - draft.costs.pairs[backward].end_ms
        assert 0 < saved_ms < sum(job.expert_ms for job in jobs)


def test_it_adds_to_any_tp_overlap():
    keys = {"tp": 2, "dp": 8, "expert_tp": 1, "sequence_parallel": True, "micro_batch_size": 2}
    step_ms = {}
    for mode in ("none", "weight_grad", "pipelined", "paddle", "best"):
        step_ms[mode] = score(drafted(PAIRED.replace(tp_overlap=mode, **keys)))
        assert step_ms[mode] < score(drafted(PLAIN.replace(tp_overlap=mode, **keys)))
    assert step_ms["best"] <= step_ms["weight_grad"] < step_ms["none"]


def test_a_pair_holds_about_one_more_layer_and_never_makes_a_plan_too_large():
    keys = {"schedule": "1F1B", "pp": 1}
    plain = drafted(PLAIN.replace(**keys))
    (alone_gib,), (paired_gib,) = map(peak_memory_gib, (plain, drafted(PAIRED.replace(**keys))))
    assert 0 < paired_gib - alone_gib < plain.costs.stages[0].activation_gib / 2
    usable_share = 1 - plain.costs.reserve_gib / plain.setup.memory_gib
    tight = simulate(PAIRED.replace(memory_gib=(alone_gib + 0.01) / usable_share, **keys))
    assert tight.fits


def test_auto_is_no_slower_than_dual_pipe_v_and_above_its_bound():
    draft = drafted(PAIRED.replace(schedule="Auto", virtual_stages=2, auto_budget_s=0))
    assert draft.pairs
    assert draft.bound.lower_bound_ms <= score(draft) <= score(drafted(PAIRED)) * (1 + 1e-9)


def test_a_schedule_without_pairs_says_so():
    result = simulate(PAIRED.replace(schedule="FThenB"))
    assert any("ep_overlap overlaps nothing" in note for note in result.notes)


def test_the_report_shows_the_all_to_alls_and_the_step_without_them_hidden():
    report = overlap_report(PAIRED).to_dict()
    assert {op["name"] for op in report["ops"] if op["stream"] != "compute"} == {"all_to_all"}
    assert report["ep_step_ms"] == {"off": score(drafted(PLAIN)), "on": score(drafted(PAIRED))}
    assert 0 < report["hidden_fraction"] < 1
    assert "shorter than without" in report["verdict"]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"ep": 1}, "with ep 1 there are none"),
        ({"model": "llama3-8b", "ep": 1}, "this model has none"),
        ({"costs": {"forward_ms": 2}}, "read by the cost model"),
    ],
)
def test_it_is_refused_where_it_can_do_nothing(keys, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        resolve(PAIRED.replace(**keys))
    assert refusal.value.key == "ep_overlap"
