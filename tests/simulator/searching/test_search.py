import json
import shlex

import pytest

from pipeloom.cli.main import main
from pipeloom.simulator import InputError, Scenario, load_plan, simulate
from pipeloom.simulator.formats.targets import export
from pipeloom.simulator.searching import best_plan, search

SMALL = Scenario(model="llama3-8b", seq_len=2048, global_batch_size=16, tp_overlap="weight_grad")


@pytest.fixture(scope="module")
def found():
    return search(SMALL.replace(memory_gib=40), 8)


def test_every_result_is_whole_and_simulates_to_the_same_time(found):
    document = json.loads(json.dumps(found.to_dict()))
    for entry in document["results"] + document["frontier"]:
        again = simulate(Scenario(**entry["scenario"])).to_dict(jobs=False)
        assert again.items() <= entry.items() and "jobs" not in entry
        assert entry["fits"]
    times = [entry["step_ms"] for entry in document["results"]]
    assert times[1:] == sorted(times[1:]) and times[0] <= 1.01 * times[1] and len(times) == 10


def test_ties_are_the_plans_within_the_cost_models_error(found):
    best, *others = found.to_dict()["results"]
    limit_ms = best["step_ms"] * (1 + found.results[0].typical_error)
    assert [entry["tie"] for entry in others] == [entry["step_ms"] <= limit_ms for entry in others]
    assert best["why_lost"] is None
    for entry in others:
        is_faster = entry["step_ms"] < best["step_ms"]
        assert ("faster, but needs" if is_faster else "slower") in entry["why_lost"]


def test_a_near_miss_is_what_its_change_would_give(found):
    best = found.results[0]
    for miss in found.near_misses:
        changed = simulate(best.scenario.replace(**miss.changes))
        assert (changed.step_ms, changed.fits) == (pytest.approx(miss.step_ms), miss.fits)
        assert ("does not fit" in miss.reason) == (not miss.fits)
    reasons = {miss.label: miss.reason for miss in found.near_misses}
    assert "more recomputation" in reasons["recompute: full"]


@pytest.mark.parametrize(
    "fixed",
    [
        {"pp": 4, "schedule": "zbv", "recompute": "full"},
        {"tp": 1, "zero": 0, "micro_batch_size": 1, "p2p_overlap": False},
        {"virtual_stages": 3, "dp": 2, "sequence_parallel": False},
        {"layer_split": [9, 9, 8, 6], "tp": 2},
        {"micro_batches": 4, "pp": 2},
    ],
)
def test_keys_that_are_set_stay_fixed_even_at_their_defaults(fixed):
    found = search(SMALL.replace(**fixed).replace(**fixed, global_batch_size=16, cp=1), 8, top=3)
    for result in found.results + found.frontier:
        setup = result.plan.setup
        assert (setup.gpus, setup.global_batch_size) == (8, 16)
        expected = fixed | ({"schedule": "ZBV"} if "schedule" in fixed else {})
        assert result.scenario.to_dict().items() >= expected.items()


@pytest.mark.parametrize(
    ("framework", "target"),
    [("megatron",) * 2, ("paddle",) * 2, ("torch", "torch-csv"), ("torchtitan",) * 2],
)
def test_plans_for_a_framework_export_as_they_were_priced(framework, target):
    scenario = SMALL.replace(tp_overlap=None, memory_gib=40, micro_batch_size=1)
    found = search(scenario, 8, framework=framework, top=4)
    for result in found.results + found.frontier:
        assert not any("runs this plan with" in note for note in export(result.plan, target).notes)


@pytest.mark.parametrize(("pp", "zeros"), [(1, {2, 3}), (2, {0, 1, 3})])
def test_megatron_is_offered_its_fsdp_but_not_zero_2_in_a_pipeline(pp, zeros):
    scenario = SMALL.replace(tp=1, cp=1, pp=pp, memory_gib=48, micro_batch_size=1)
    found = search(scenario, 8, framework="megatron", top=3)
    chosen = {result.setup.zero for result in found.results + found.frontier}
    assert 3 in chosen and chosen <= zeros


def test_megatron_recomputes_the_same_number_of_layers_in_every_stage():
    scenario = SMALL.replace(tp=1, cp=1, pp=2, zero=1, micro_batch_size=2, seq_len=8192)
    best = best_plan(scenario.replace(schedule="1F1B"), 8, framework="megatron")
    assert best.fit == "safe" and 0 < best.setup.recompute_layers < 16
    assert (
        f"--recompute-num-layers {best.setup.recompute_layers}"
        in export(best.plan, "megatron").text
    )


def test_torchtitan_is_offered_experts_as_it_lays_them_out():
    scenario = Scenario(model="qwen3-30b-a3b", tp=2, cp=2, pp=1, global_batch_size=16)
    best = best_plan(scenario, 16, framework="torchtitan")
    assert best.setup.expert_tp == 1 and best.setup.ep % 2 == 0 and best.setup.zero >= 2
    assert "expert_parallel_degree" in export(best.plan, "torchtitan").text


@pytest.mark.parametrize(("batch", "zero"), [(256, 1), (8, 2)])
def test_a_pipeline_takes_zero_2_only_where_it_saves_over_1_percent(batch, zero):
    scenario = SMALL.replace(tp=1, cp=1, pp=2, micro_batch_size=1, schedule="1F1B")
    best = best_plan(
        scenario.replace(global_batch_size=batch, recompute="none", gpus_per_node=2), 8
    )
    one, two = (simulate(best.scenario.replace(zero=each)).step_ms for each in (1, 2))
    assert best.setup.zero == zero and (one <= 1.01 * two) == (zero == 1)
    assert best.step_ms == pytest.approx((one, two)[zero - 1])


def test_a_fixed_key_that_rules_out_some_of_a_frameworks_plans_is_named():
    found = search(SMALL, 4, framework="torch", top=3)
    assert {result.scenario.tp for result in found.results + found.frontier} == {1}
    assert "against tp_overlap: weight_grad were left out" in found.notes[0]


def test_layers_move_off_a_slow_rank():
    scenario = SMALL.replace(pp=4, tp=1, schedule="1F1B", slow_ranks={1: 2.0})
    best = search(scenario, 4, top=1).results[0]
    assert best.layer_split[1] <= 5 and sum(best.layer_split) == 32
    assert best.step_ms < 0.75 * simulate(best.scenario.replace(layer_split="even")).step_ms


def test_without_a_global_batch_all_plans_share_one_and_a_note_says_which():
    found = search(SMALL.replace(global_batch_size=None), 6, top=4)
    assert {result.plan.setup.global_batch_size for result in found.results} == {24}
    assert "24 sequences" in found.notes[0]


def test_with_only_micro_batches_fixed_plans_are_ranked_by_throughput():
    results = search(SMALL.replace(micro_batches=4), 4, top=6).results
    rates = [result.tokens_per_s for result in results]
    assert rates == sorted(rates, reverse=True)
    assert len({result.plan.setup.global_batch_size for result in results}) > 1


def test_given_costs_leave_the_schedule_to_choose():
    scenario = Scenario(
        costs={"activation_gib": 1}, micro_batches=8, memory_gib=4, virtual_stages=1
    )
    times = {result.schedule: result.step_ms for result in search(scenario, 4).results}
    assert times == {"ZBH1": 27, "1F1B": 33}


def test_a_schedule_file_fixes_its_shape(tmp_path):
    path = tmp_path / "own.csv"
    path.write_text("0F0,0F1,0B0,0B1\n1F0,1B0,1F1,1B1\n")
    for result in search(SMALL.replace(schedule=path), 8, top=2).results:
        assert result.jobs[0] == ["0F0", "0F1", "0B0", "0B1"]
        assert result.plan.setup.global_batch_size == 16


def test_auto_is_no_slower_than_the_best_named_schedule():
    scenario = SMALL.replace(pp=4, tp=1, global_batch_size=8)
    auto = search(scenario.replace(schedule="Auto"), 4).results[0]
    assert auto.schedule == "Auto"
    assert auto.step_ms <= search(scenario, 4, top=1).results[0].step_ms * (1 + 1e-9)
    assert simulate(auto.scenario).step_ms == auto.step_ms


def test_a_large_search_plans_pairs_for_its_most_promising_candidates():
    scenario = SMALL.replace(tp_overlap=None, tp=4, pp=4, global_batch_size=32)
    best = search(scenario, 16, top=1).results[0]
    assert best.scenario.tp_overlap == "best" and best.plan.pairs
    assert (
        best.step_ms
        < search(scenario.replace(tp_overlap="weight_grad"), 16, top=1).results[0].step_ms
    )


def test_pairs_at_pp_1_are_found_where_there_is_room_for_them():
    scenario = Scenario(model="llama3-8b", tp=2, seq_len=8192, global_batch_size=64)
    best = best_plan(scenario, 16)
    assert best.setup.pp == 1 and best.scenario.tp_overlap == "best" and best.step_ms < 3554


def test_a_plan_is_tuned_by_stage_where_that_beats_recomputing_every_layer():
    scenario = SMALL.replace(tp=1, cp=1, pp=1, zero=3, micro_batch_size=2, seq_len=8192)
    best = best_plan(scenario.replace(memory_gib=60), 8)
    assert best.fit == "safe" and 0 < best.setup.recompute_layers[0] < 32
    assert simulate(best.scenario).step_ms == pytest.approx(best.step_ms)
    assert best.step_ms < simulate(best.scenario.replace(recompute_layers=None)).step_ms


def test_progress_only_rises_and_can_stop_the_search():
    seen = []
    search(SMALL.replace(tp=2), 4, top=2, progress=seen.append)
    shares = [each.share for each in seen]
    assert shares == sorted(shares) and shares[0] < shares[-1] == 1

    def stop(_):
        raise TimeoutError

    with pytest.raises(TimeoutError):
        search(SMALL, 4, progress=stop)


@pytest.mark.parametrize(
    ("keys", "options", "reason"),
    [
        ({}, {}, "how many GPUs"),
        ({}, {"gpus": 0}, "at least 1"),
        ({}, {"gpus": 10**9}, "above the limit"),
        ({}, {"gpus": 8, "top": 0}, "top should be"),
        ({}, {"gpus": 8, "framework": "megatorn"}, "Did you mean 'megatron'"),
        ({"model": None, "tp_overlap": None}, {"gpus": 8}, "needs a model"),
        ({"tp": 3}, {"gpus": 8}, "tp 3, which cannot make 8"),
        ({"tp": 16}, {"gpus": 16}, "does not divide the model's kv_heads"),
        ({"dp": 3}, {"gpus": 6}, "16 is not a multiple of dp 3. Use 15 or 18"),
        (
            {"dp": 2, "micro_batch_size": 2, "micro_batches": 2, "global_batch_size": 16},
            {"gpus": 2},
            "16 is not dp 2 .* = 8",
        ),
        ({"tp": 2}, {"gpus": 8, "framework": "torch"}, "Use tp_overlap: none, or leave it unset"),
        ({"schedule": "ZBV"}, {"gpus": 8, "framework": "megatron"}, "no ZBV schedule"),
        ({"schedule": "Auto"}, {"gpus": 8, "framework": "paddle"}, "no Auto schedule"),
        ({"schedule": "1F1B", "virtual_stages": 2}, {"gpus": 8}, "needs virtual_stages 1"),
        ({"slow_ranks": {9: 2}}, {"gpus": 8}, "no rank 9"),
    ],
)
def test_a_search_that_cannot_be_made_is_refused_with_the_reason(keys, options, reason):
    with pytest.raises(InputError, match=reason):
        search(SMALL.replace(**keys), **options)


@pytest.mark.parametrize(
    "flags",
    [
        "--model llama3-8b --gpus 4 --slow-ranks 1=1.5 --no-dp-overlap --for megatron",
        "--costs forward_ms=2,p2p_ms=0.1 --gpus 3",
    ],
)
def test_the_command_ends_with_how_to_save_the_winner(flags, capsys, tmp_path, monkeypatch):
    def run(*words):
        with pytest.raises(SystemExit) as stop:
            main(list(words))
        assert stop.value.code == 0
        return capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    printed, progress = run("search", *flags.split(), "--top", "2", "--json")
    best = json.loads(printed)["results"][0]
    assert "Searching: 100%" in progress
    table = run("search", *flags.split(), "--top", "2").out
    assert best["schedule"] in table
    run(*shlex.split(table.split("To save it: pipeloom ")[1]))
    assert simulate(load_plan("plan.json")).step_ms == best["step_ms"]
