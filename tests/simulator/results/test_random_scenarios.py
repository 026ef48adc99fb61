"""Whatever keys go together, a scenario is refused, or is priced whole and consistently."""

import json

import pytest

from pipeloom.simulator import InputError, simulate
from pipeloom.simulator.plan.plan_file import plan_from_dict, plan_to_dict
from pipeloom.simulator.planning.planner import make_draft
from pipeloom.simulator.results.result import scored
from pipeloom.simulator.spec.resolver import resolve
from tests.random_scenarios import DENSE_KEYS, EXPERT_KEYS, random_scenario


def possible(seeds):
    for seed in seeds:
        try:
            yield seed, simulate(random_scenario(seed))
        except InputError:
            continue


def test_a_plan_survives_saving_and_both_ways_of_timing_it_agree():
    results = dict(possible(range(60)))
    assert len(results) > 30
    for seed, result in results.items():
        # Loading runs the checker.
        loaded = plan_from_dict(json.loads(json.dumps(plan_to_dict(result.plan))))
        assert simulate(loaded).to_dict(remedy=False) == result.to_dict(remedy=False), seed
        assert simulate(result.scenario).step_ms == result.step_ms, seed
        one_pass = scored(result.draft)
        assert one_pass.step_ms == pytest.approx(result.step_ms), seed
        assert one_pass.peak_memory_gib == pytest.approx(result.peak_memory_gib), seed
        assert one_pass.breakdown_ms == pytest.approx(result.breakdown_ms), seed
        assert sum(result.breakdown_ms.values()) == pytest.approx(result.step_ms), seed
        assert min(result.breakdown_ms.values()) >= 0, seed


def answer(scenario):
    document = scored(make_draft(resolve(scenario))).to_dict(jobs=False, remedy=False)
    return document | {"scenario": None}


def test_a_key_changes_the_answer_or_is_refused():
    ignored = []
    for seed, result in possible(range(16)):
        scenario = random_scenario(seed)
        for key, (default, *_, other) in (DENSE_KEYS | EXPERT_KEYS).items():
            if (key, other) == ("expert_tp", scenario.tp):  # That is its default.
                continue
            try:
                before, after = (answer(scenario.replace(**{key: one})) for one in (default, other))
            except InputError:
                continue
            if before == after:
                ignored.append((seed, key, result.setup))
    assert not ignored
