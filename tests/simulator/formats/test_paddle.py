import json

import pytest

from pipeloom.simulator import InputError, Scenario, export, make_plan


def settings_of(version=None, **keys):
    plan = make_plan(Scenario(**{"model": "tiny", "pp": 2} | keys))
    return json.loads(export(plan, "paddle", paddle_version=version).text)


@pytest.mark.parametrize("version", [None, "3.3", "3.3.1", 3])
def test_the_current_release_gets_nothing_that_it_asserts_against_or_ignores(version):
    settings = settings_of(version, tp=2, dp=3, micro_batches=6, micro_batch_size=2)
    assert settings["scheduler_pass"]["enable_send_recv_overlap"] is False
    assert "p2p_overlap: false" in settings["notes"][0]
    assert not any(name.startswith("FLAGS_") for name in settings["environment"])
    assert settings["hybrid_configs"]["mp_configs"] == {"mp_async_allreduce": True}
    assert settings["auto_parallel_strategy"]["pipeline"] == {
        "enable": True,
        "schedule_mode": "1F1B",
        "pp_degree": 2,
        "accumulate_steps": 6,
        "micro_batch_size": 2,
    }


def test_an_order_that_dynamic_fleet_ignores_comes_with_a_note():
    assert any("ignores schedule_mode" in note for note in settings_of(schedule="FThenB")["notes"])


@pytest.mark.parametrize("version", ["2.6", 2.6, "2.6.2"])
def test_the_older_form_is_behind_its_version(version):
    keys = {"tp": 2, "dp": 3, "micro_batches": 6, "micro_batch_size": 2, "tp_overlap": "paddle"}
    settings = settings_of(version, **keys)
    assert settings["hybrid_configs"].items() >= {"dp_degree": 3, "mp_degree": 2}.items()
    assert settings["pipeline_configs"]["accumulate_steps"] == 6
    assert settings["pipeline_configs"]["micro_batch_size"] == 2
    assert settings["scheduler_pass"] == {
        "schedule_mode": "1F1B",
        "num_micro_batches": 6,
        "pp_degree": 2,
        "enable_send_recv_overlap": True,
    }
    assert settings["environment"] == {"FLAGS_1f1b_backward_forward_overlap": "1"}
    assert sum(settings["model"]["layers_per_stage"]) == 8
    assert "auto_parallel_strategy" not in settings


@pytest.mark.parametrize(
    ("version", "keys", "reason"),
    [
        ("2.6", {"tp": 2, "schedule": "Eager1F1B", "tp_overlap": "paddle"}, "only under 1F1B"),
        ("2.6", {"tp": 2, "tp_overlap": "best"}, "Use paddle"),
        ("2.5", {}, "3.3 or 2.6"),
    ],
)
def test_what_a_version_lacks_is_refused(version, keys, reason):
    with pytest.raises(InputError, match=reason):
        settings_of(version, **keys)


def test_the_optimizer_is_sharded_on_its_own_axis():
    settings = settings_of(dp=4, zero=1)
    degrees = settings["hybrid_configs"]
    assert (degrees["dp_degree"], degrees["sharding_degree"]) == (1, 4)
    assert settings["auto_parallel_strategy"]["sharding"]["degree"] == 4
