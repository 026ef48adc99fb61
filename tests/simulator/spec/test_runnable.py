"""What is priced but not run is refused by name, by the executor's check and by the exports."""

import pytest

from pipeloom.simulator import InputError, Scenario, make_plan
from pipeloom.simulator.formats.targets import export, refusal
from pipeloom.simulator.spec.runnable import check_runnable

BASE = Scenario(model="tiny", pp=2, tp=2, dp=2, sequence_parallel=True)


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"fp8": True}, "fp8: true"),
        ({"tp_overlap": "pipelined"}, "tp_overlap: pipelined"),
    ],
)
def test_a_setting_that_is_only_priced_is_named(keys, named):
    plan = make_plan(BASE.replace(**keys))
    for source in (plan.setup, plan.scenario):
        with pytest.raises(InputError) as raised:
            check_runnable(source)
        assert named in str(raised.value)
    assert named in refusal(plan, "slurm") and named in refusal(plan, "paddle")
    assert named in (refusal(plan, "torch-csv") or " ".join(export(plan, "torch-csv").notes))


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"cp": 2}, "cp: 2"),
        ({"recompute": ["attention", "mlp"]}, "recompute: [attention, mlp]"),
        ({"recompute": "full", "recompute_layers": 1}, "recompute_layers: 1"),
    ],
)
def test_cp_and_partial_recomputation_get_a_slurm_script(keys, named):
    plan = make_plan(BASE.replace(**keys))
    assert refusal(plan, "slurm") is None
    assert named in refusal(plan, "paddle")


def test_an_expert_model_gets_a_script():
    plan = make_plan(BASE.replace(model="tiny-moe", ep=2))
    assert refusal(plan, "slurm") is None
