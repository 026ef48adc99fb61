"""Runs of expert models: the balancing loss, the reported load, and resuming on another layout."""

import json
from collections import Counter

import pytest
import torch

from pipeloom.executor.models import build_whole, export_model
from pipeloom.executor.training.resolver import resolve_run
from pipeloom.simulator import InputError, simulate
from pipeloom.simulator.formats.chrome_trace import chrome_trace
from pipeloom.simulator.results.run_folder import RunFolder
from pipeloom.simulator.spec.run_options import RunOptions
from tests.executor.models.experts.references import LOADED_SPARSE, SPARSE
from tests.executor.training.runs import GPT, execute, resume, saved_weights, scenario

FLAGS = {"lr": 0.01, "balance_weight": 0.5}


@pytest.fixture(scope="module")
def alone():
    return execute(scenario(LOADED_SPARSE), steps=4, **FLAGS)


def assert_same_steps(run, alone):
    steps = slice(run["first_step"] - 1, run["steps"])
    for key in ("losses", "balance_losses", "grad_norms"):
        assert run[key] == pytest.approx(alone[key][steps], rel=2e-4), key


def test_a_checkpoint_resumes_on_other_layouts(alone, tmp_path):
    first = scenario(LOADED_SPARSE, dp=4, ep=2, zero=1)
    run = execute(first, steps=1, out=tmp_path, verify=True, **FLAGS)
    assert run["ok"] and run["max_grad_error"] < 1e-5
    assert_same_steps(run, alone)
    layouts = [{"dp": 2, "tp": 2, "ep": 2}, {"pp": 2, "dp": 1, "ep": 1}, {"tp": 1, "zero": 0}]
    for step, keys in enumerate(layouts, 2):
        assert_same_steps(resume(tmp_path, keys, steps=step, out=tmp_path), alone)


def test_the_balancing_loss_evens_the_load(alone):
    without = execute(scenario(LOADED_SPARSE), steps=4, lr=0.01, balance_weight=0)
    assert without["balance_losses"][0] == alone["balance_losses"][0]
    assert without["losses"][0] == alone["losses"][0]  # It is logged apart.
    assert alone["balance_losses"][-1] < without["balance_losses"][-1]


def test_the_load_is_reported_and_can_be_priced(tmp_path):
    source = scenario(SPARSE, dp=4, ep=2, zero=1, global_batch_size=8)
    run = execute(source, steps=2, out=tmp_path, export=tmp_path / "model")
    assert [sum(shares) for shares in run["expert_load"]] == pytest.approx([1, 1])
    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert rows[-1]["busiest_expert"] == pytest.approx(3 * sum(map(max, run["expert_load"])))
    assert 1 < run["expert_imbalance"] < 2
    priced = simulate(source.replace(expert_imbalance=run["expert_imbalance"]))
    assert priced.peak_memory_gib > simulate(source).peak_memory_gib
    measured = RunFolder(tmp_path).median_timeline()
    assert {"expert_gradients", "expert_parameters"} <= {span.name for span in measured.closing[0]}
    exported = build_whole(resolve_run(scenario(str(tmp_path / "model")), RunOptions()).plan)
    torch.testing.assert_close(dict(exported.state_dict()), saved_weights(tmp_path))


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_half_precision_keeps_the_balancing_gradient_at_its_scale(alone, dtype):
    source = scenario(LOADED_SPARSE, dp=2, ep=2, dtype=dtype)
    run = execute(source, steps=1, verify=True, lr=0.01, balance_weight=50)
    exact = execute(scenario(LOADED_SPARSE), steps=1, lr=0.01, balance_weight=50)
    assert run["ok"] and exact["grad_norms"][0] > 2 * alone["grad_norms"][0]
    assert run["grad_norms"] == pytest.approx(exact["grad_norms"], rel=0.1)


def test_only_seeded_experts_are_balanced_by_default(tmp_path):
    def weight(model, **flags):
        return resolve_run(scenario(model), RunOptions(**flags)).settings.balance_weight

    plan = resolve_run(scenario(SPARSE), RunOptions()).plan
    export_model(plan.setup, build_whole(plan).state_dict().__getitem__, tmp_path)
    assert (weight(SPARSE), weight(SPARSE, balance_weight=0)) == (0.01, 0)
    assert (weight(str(tmp_path)), weight(GPT)) == (0, 0)
    with pytest.raises(InputError, match="--balance-weight needs the built-in model, with experts"):
        weight(GPT, balance_weight=0.1)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"cp": 2, "ep": 2, "pp": 2}, {"expert_all_to_all": 4, "cp_ring": 3}),
        (
            {"cp": 2, "cp_exchange": "all_to_all", "expert_tp": 2},
            {"expert_all_gather": 2, "expert_reduce_scatter": 2, "cp_all_to_all": 4},
        ),
    ],
)
def test_the_timeline_shows_the_exchanges_of_experts_and_of_cp(keys, expected, tmp_path):
    layout = scenario(SPARSE | {"layers": 2}, **{"pp": 1} | keys)
    execute(layout, steps=2, no_profile=True, out=tmp_path)
    timeline = RunFolder(tmp_path).median_timeline()
    passes = 4 * 2 // layout.pp  # Of one layer, forward and back.
    for jobs, spans in zip(timeline.jobs, timeline.collectives, strict=True):
        assert Counter(span.name for span in spans) == {n: passes * c for n, c in expected.items()}
        for span in spans:
            assert any(job.start_ms <= span.start_ms <= span.end_ms <= job.end_ms for job in jobs)
    assert expected.keys() <= {event["name"] for event in chrome_trace(timeline)["traceEvents"]}


def _samples(path, *lengths):
    texts = ("".join(chr(1 + (7 * n + at * at) % 50) for at in range(n)) for n in lengths)
    path.write_text("\n".join(json.dumps({"text": text}) for text in texts))
    return path


_BYTES = SPARSE | {"layers": 2, "vocab": 256}


def test_padding_changes_neither_the_balancing_loss_nor_the_load(tmp_path):
    flags = FLAGS | {"steps": 2, "data": _samples(tmp_path / "a.jsonl", *[7] * 4)}
    _, targets = resolve_run(scenario(_BYTES), RunOptions(**flags)).tokens[0]
    length = int((targets >= 0).sum())
    exact = execute(scenario(_BYTES, seq_len=length), **flags)
    layouts = [
        {"pp": 2, "dp": 2, "ep": 2, "ep_overlap": True, "recompute": "full"},
        {"tp": 2, "cp": 2, "ep": 2, "sequence_parallel": True},
        {"tp": 2, "ep": 2, "expert_tp": 1, "seq_len": 9},
        {"tp": 2, "micro_batch_size": 2},
    ]
    for keys in layouts:
        padded = execute(scenario(_BYTES, **{"seq_len": 16} | keys), verify=True, **flags)
        assert padded["ok"]
        assert_same_steps(padded, exact)
        assert padded["expert_load"] == exact["expert_load"]


def test_packed_steps_and_validation_are_those_of_one_rank(tmp_path):
    files = {
        "data": _samples(tmp_path / "a.jsonl", 9, 3, 5, 4, 11, 6, 2, 7, 8, 12),
        "val_data": _samples(tmp_path / "b.jsonl", 10, 13, 3, 11),  # A replica's batch is short.
    }
    flags = FLAGS | files | {"steps": 2, "pack": True, "val_every": 1}
    one = execute(scenario(_BYTES, seq_len=16, pp=1), **flags)
    for keys in ({"pp": 2, "dp": 2, "ep": 2}, {"pp": 1, "cp": 2, "dp": 2, "ep": 2, "zero": 3}):
        run = execute(scenario(_BYTES, seq_len=16, **keys), verify=True, **flags)
        assert run["ok"]
        assert_same_steps(run, one)
        assert dict(run["val_losses"]) == pytest.approx(dict(one["val_losses"]), rel=1e-4)
