"""Whatever the layout and its switches, a run computes what one process does."""

import functools
import inspect
import json
import random

import pytest
import torch

from pipeloom.simulator import compare
from pipeloom.simulator.schedules import SCHEDULES
from tests.executor.training.runs import GPT, LLAMA, execute, saved_weights, scenario

_MODELS = {"gpt": GPT | {"layers": 6, "dropout": 0.1}, "llama": LLAMA | {"layers": 6}}
_BATCH = 12
_LAYOUTS = [
    (pp, tp, dp)
    for pp in (1, 2, 3, 4)
    for tp in (1, 2, 4)
    for dp in (1, 2, 3)
    if 1 < pp * tp * dp <= 8
]
_SCHEDULES = [*SCHEDULES, "Auto"]
_SWITCHES = ("sequence_parallel", "p2p_overlap", "dp_overlap", "scatter_gather", "flash_attention")
_LOSS_TOLERANCES = {"fp32": 1e-5, "fp16": 1e-3, "bf16": 1e-2}


def _sample(seed):
    """Every layout and every schedule comes up; the rest is drawn."""
    rng = random.Random(seed)
    pp, tp, dp = _LAYOUTS[seed % len(_LAYOUTS)]
    return {key: rng.random() < 0.5 for key in (*_SWITCHES, "fp32_residual")} | {
        "model": "gpt" if tp == 4 else rng.choice([*_MODELS]),
        "pp": pp,
        "tp": tp,
        "dp": dp,
        "schedule": _SCHEDULES[seed % len(_SCHEDULES)],
        "micro_batch_size": 2 if dp == 1 else rng.choice([1, 2]),
        "zero": rng.randint(0, 3),
        "recompute": rng.choice(["none", "selective", "full"]),
        "tp_overlap": rng.choice(["none", "weight_grad", "paddle", "best"]),
        "dtype": rng.choice(["fp32", "fp32", "fp32", "bf16", "fp16"]),
    }


@functools.cache
def _one_rank(model, flash_attention):
    keys = {"global_batch_size": _BATCH, "flash_attention": flash_attention}
    return execute(scenario(_MODELS[model], micro_batch_size=_BATCH, **keys), steps=2)


@pytest.mark.parametrize("seed", range(max(len(_LAYOUTS), len(_SCHEDULES))))
def test_sampled_layouts_match_one_process(seed):
    keys = _sample(seed)
    expected = _one_rank(keys["model"], keys["flash_attention"])
    keys |= {"model": _MODELS[keys["model"]], "global_batch_size": _BATCH}
    keys |= {"auto_budget_s": 0} if keys["schedule"] == "Auto" else {}
    result = execute(scenario(**keys), steps=2, verify=True)
    assert result["max_grad_error"] < min(1e-1, 10 * _LOSS_TOLERANCES[keys["dtype"]]), keys
    tolerance = _LOSS_TOLERANCES[keys["dtype"]]
    assert result["losses"] == pytest.approx(expected["losses"], rel=tolerance), keys
    assert result["grad_norms"] == pytest.approx(expected["grad_norms"], rel=5 * tolerance), keys


def test_the_built_in_model_runs_a_users_schedule(tmp_path):
    rows = "0F0,0F1,3F0,3I0,3F1,3B1,3W0,0I1,0B0,0W1\n1F0,2F0,1F1,2F1,2I0,2B1,1B1,1I0,1W0,2W0\n"
    (tmp_path / "mine.csv").write_text(rows)
    layout = scenario(schedule=tmp_path / "mine.csv", tp=2, micro_batch_size=2)
    assert execute(layout, steps=1, verify=True)["max_grad_error"] < 1e-5


def test_dropout_gives_the_same_run_with_any_recomputation():
    model = GPT | {"dropout": 0.1}
    plain, *others = (
        execute(scenario(model, pp=2, recompute=recompute), steps=2, verify=True)
        for recompute in ("none", "selective", "full")
    )
    assert plain["losses"] != execute(scenario(GPT, pp=2), steps=2)["losses"]
    for result in others:
        assert result["max_grad_error"] < 1e-5
        assert result["grad_norms"] == pytest.approx(plain["grad_norms"], rel=1e-6)


def test_initial_weights_do_not_depend_on_the_layout(tmp_path):
    execute(scenario(), steps=1, lr=0, out=tmp_path / "whole")
    execute(scenario(pp=2, tp=2, schedule="ZBV"), steps=1, lr=0, out=tmp_path / "cut")
    whole, cut = saved_weights(tmp_path / "whole"), saved_weights(tmp_path / "cut")
    torch.testing.assert_close(cut, whole, rtol=0, atol=0)


def test_the_seed_changes_the_run():
    assert execute(scenario(), steps=1, seed=1)["losses"] != execute(scenario(), steps=1)["losses"]


@pytest.mark.parametrize("model", ["tiny", "tiny-llama"])
def test_the_defaults_lower_a_presets_loss(model):
    losses = execute(scenario(model, pp=2, seq_len=32), steps=5)["losses"]
    assert losses[-1] < losses[0] - 0.3


@pytest.mark.hub
@pytest.mark.timeout(600)
def test_compiled_gpt2_learns_a_text_with_the_best_classic_schedule(tmp_path):
    text = tmp_path / "text.txt"
    text.write_text(inspect.getdoc(json)[:400])  # At most one batch, so one update shows.
    gpt2 = scenario("openai-community/gpt2", pp=2, global_batch_size=2, seq_len=64, compile=True)
    winner = compare(gpt2, ["FThenB", "1F1B", "Eager1F1B"]).results[0]
    result = execute(winner.plan, limit_s=480, steps=2, data=text, verify=True)
    assert result["max_grad_error"] < result["grad_tolerance"] == 1e-3
    assert result["losses"][-1] < result["losses"][0] < 7
