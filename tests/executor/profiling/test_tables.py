"""From made-up measurements to a device, so that the arithmetic is exact."""

from collections import defaultdict

import pytest

from pipeloom.executor.profiling.measurements import Measurements
from pipeloom.executor.profiling.miniature import miniature_of
from pipeloom.executor.profiling.tables import measured_device, op_times
from pipeloom.simulator import Scenario, make_plan, simulate
from pipeloom.simulator.engine.memory import peak_memory_gib
from pipeloom.simulator.planning.planner import draft_of
from pipeloom.simulator.spec.device import device_to_dict
from tests.mixed_models import mixed_setup

MODEL = {"layers": 6, "hidden": 64, "heads": 4, "vocab": 128}


@pytest.mark.parametrize("keys", [{}, {"flash_attention": False}, {"dtype": "bf16"}])
@pytest.mark.parametrize("gated_mlp", [False, True])
def test_a_stage_costs_what_its_parts_were_measured_to(keys, gated_mlp):
    model = MODEL | {"gated_mlp": gated_mlp}
    scenario = Scenario(model=model, device="cpu", seq_len=32, pp=2, layer_split=[4, 2], **keys)
    setup = make_plan(scenario).setup
    miniature = miniature_of(setup, 2)
    assert miniature.layer_split == (0, 3, 0)
    embedding, three_layers, head = (100, 1, 199), (3000, 3000, 1500), (500, 400, 300)
    job_us = {
        (stage, kind): us
        for stage, (f, i, w) in enumerate([embedding, three_layers, head])
        for kind, us in {"F": f, "I": i, "W": w, "B": i + w}.items()
    }
    measured = Measurements(job_us, defaultdict(lambda: 1.0), 2.0, 0.0, [])
    device = measured_device(setup, op_times(setup, miniature, measured), measured, "made up")
    result = simulate(scenario.replace(device=device_to_dict(device)))
    first_ms = {
        (span.job.stage, span.job.kind): span.end_ms - span.start_ms
        for spans in result.timeline.jobs
        for span in spans
    }
    expected = {(0, "F"): 4.1, (0, "B"): 6.2, (1, "F"): 2.5, (1, "B"): 3.7}
    assert first_ms == pytest.approx(expected, rel=1e-3)


def test_each_distinct_layer_is_measured_in_a_stage_of_its_own():
    setup = mixed_setup(MODEL, [1, 0, 0, 0, 0], device="cpu", seq_len=32, pp=2, tp=2)
    miniature = miniature_of(setup, 1)
    assert miniature.layer_split == (0, 1, 2, 0)
    assert [layer.mlp.ffn_hidden for layer in miniature.setup.model.layer_specs] == [384, 128, 128]
    job_us = {(stage, kind): us for stage, us in enumerate([1, 900, 600, 1]) for kind in "FIWB"}
    measured = Measurements(job_us, defaultdict(lambda: 1.0), 2.0, 0.0, [])
    times = op_times(setup, miniature, measured)
    up_us = {op.shape[-1]: us for op, us, _ in times if op.name == "up_proj"}
    assert up_us == pytest.approx({768: 900 / 10, 128: 300 / 10})


def test_a_rings_ops_add_up_to_the_time_of_its_whole_core():
    keys = {"cp": 4, "pp": 2, "recompute": "full", "recompute_layers": [1, 2]}
    setup = make_plan(Scenario(model=MODEL, device="cpu", seq_len=32, **keys)).setup
    miniature = miniature_of(setup, 1)
    job_us = {(stage, kind): 100.0 for stage in range(3) for kind in "FIWB"}
    op_us = defaultdict(lambda: 1.0, {(1, "cp ring"): 70.0, (1, "cp ring_grad"): 190.0})
    times = op_times(setup, miniature, Measurements(job_us, op_us, 2.0, 0.0, []))
    ring = [(op.name.endswith("_grad"), us) for op, us, _ in times if op.name.startswith("ring")]
    totals = [sum(us for grad, us in ring if grad == wanted) for wanted in (False, True)]
    assert totals == pytest.approx([70, 190])


def test_one_gpu_holds_the_miniature_of_a_model_that_needs_hundreds():
    scenario = Scenario(model="llama3-405b", device="h100", pp=16, tp=8, seq_len=8192)
    miniature = miniature_of(make_plan(scenario).setup, 1)
    assert max(peak_memory_gib(draft_of(miniature))) < 40


def test_a_miniature_has_one_gpus_experts_and_prices_every_op_of_theirs():
    sparse = {"gated_mlp": True, "experts": 8, "experts_per_token": 4, "expert_ffn_hidden": 64}
    keys = {"dp": 8, "ep": 4, "expert_tp": 2, "expert_imbalance": 1.5}
    setup = make_plan(Scenario(model=MODEL | sparse, device="cpu", seq_len=32, **keys)).setup
    miniature = miniature_of(setup, 1)
    mlp = miniature.setup.model.layer_specs[0].mlp
    assert (mlp.experts, mlp.experts_per_token, mlp.ffn_hidden) == (2, 2, 32)
    measured = Measurements(defaultdict(lambda: 100.0), defaultdict(lambda: 1.0), 2.0, 0.0, [])
    times_us = {op.name: us for op, us, _ in op_times(setup, miniature, measured)}
    assert times_us["expert_sort"] > 0 and times_us["expert_unsort_grad"] > 0
    # Twice the experts for a token, from two peers, on the busiest GPU.
    assert times_us["expert_up_proj"] == pytest.approx(2 * 2 * 1.5 * times_us["qkv_proj"])
