"""`pipeloom run` under `zero` 2 and 3, and with 16-bit gradients, against one process."""

import functools

import pytest
import torch
from safetensors.torch import load_file

from pipeloom.simulator import InputError
from pipeloom.simulator.formats.chrome_trace import chrome_trace
from pipeloom.simulator.results.run_folder import RunFolder
from pipeloom.simulator.spec.run_options import RunOptions
from tests.executor.training.runs import (
    EXAMPLE,
    GPT,
    LLAMA,
    STAGES,
    execute,
    resume,
    saved_weights,
    scenario,
)
from tests.executor.training.stages import sound

_MODELS = {"gpt": GPT | {"dropout": 0.1}, "llama": LLAMA}
_LAYOUTS = {
    "tied in one stage": ("gpt", {"pp": 1, "dp": 3, "zero": 3, "recompute": "full"}),
    "tied in a V": ("gpt", {"pp": 2, "dp": 2, "zero": 3, "schedule": "ZBV"}),
    "tied across ranks": ("gpt", {"pp": 2, "dp": 2, "zero": 2, "dtype": "fp16"}),
    "sequence": ("llama", {"pp": 1, "dp": 2, "tp": 2, "zero": 3, "sequence_parallel": True}),
    "bf16": ("llama", {"pp": 1, "dp": 2, "zero": 2, "dtype": "bf16", "grad_dtype": "bf16"}),
    "bf16, unsharded": ("gpt", {"pp": 2, "dp": 2, "dtype": "bf16", "grad_dtype": "bf16"}),
    "no replicas": ("gpt", {"pp": 2, "zero": 3, "dtype": "fp16"}),
}
_TOLERANCES = {"fp32": 1e-5, "fp16": 2e-3, "bf16": 2e-2}
_FLAGS = {"steps": 3, "clip_norm": 0.5, "no_profile": True}


def _scenario(model, **keys):
    return scenario(_MODELS[model], global_batch_size=12, micro_batch_size=2, **keys)


@functools.cache
def _one_rank(model):
    return execute(_scenario(model), **_FLAGS)


@pytest.mark.parametrize(("model", "keys"), _LAYOUTS.values(), ids=_LAYOUTS)
def test_the_built_in_model_trains_as_one_process_does(model, keys):
    result, expected = execute(_scenario(model, **keys), verify=True, **_FLAGS), _one_rank(model)
    tolerance = _TOLERANCES[keys.get("dtype", "fp32")]
    assert result["max_grad_error"] < 5 * tolerance
    assert result["losses"] == pytest.approx(expected["losses"], rel=tolerance)
    assert result["grad_norms"] == pytest.approx(expected["grad_norms"], rel=5 * tolerance)


def test_a_checkpoint_resumes_with_and_without_sharding(tmp_path):
    flags = _FLAGS | {"out": tmp_path}
    losses = execute(_scenario("gpt", pp=1, dp=3, zero=3), **flags | {"steps": 1})["losses"]
    losses += resume(tmp_path, {"pp": 2, "dp": 1, "zero": 0}, **flags | {"steps": 2})["losses"]
    losses += resume(tmp_path, {"pp": 1, "dp": 2, "tp": 2, "zero": 3}, **flags)["losses"]
    assert losses == pytest.approx(_one_rank("gpt")["losses"], rel=1e-5)


def test_master_weights_start_unrounded_and_export_in_16_bits(tmp_path):
    execute(scenario(LLAMA), steps=1, lr=0, out=tmp_path / "whole")
    sharded = scenario(LLAMA, dp=2, pp=2, zero=3, dtype="bf16")
    flags = {"out": tmp_path / "run", "export": tmp_path / "model", "export_dtype": "bf16"}
    execute(sharded, steps=1, lr=0, **flags)
    whole = saved_weights(tmp_path / "whole")
    torch.testing.assert_close(saved_weights(tmp_path / "run"), whole, rtol=0, atol=0)
    exported = load_file(tmp_path / "model" / "model.safetensors")
    assert torch.equal(exported["model.embed_tokens.weight"], whole["embedding.weight"].bfloat16())
    with pytest.raises(InputError, match="--export-dtype needs --export"):
        RunOptions.from_flags({"export_dtype": "bf16"})


def test_evaluation_takes_a_last_batch_that_leaves_a_replica_idle(tmp_path):
    (tmp_path / "text.txt").write_text("Warp and weft, over and under, again and again.")
    flags = {"eval": True, "data": tmp_path / "text.txt"}
    model = LLAMA | {"vocab": 256}
    expected = execute(scenario(model), **flags)["losses"]
    assert len(expected) == 2
    for zero in (2, 3):
        result = execute(scenario(model, dp=2, pp=2, zero=zero), **flags)
        assert result["losses"] == pytest.approx(expected, rel=1e-5)


def test_a_users_stages_train_and_resume_under_tensor_parallelism(tmp_path):
    flags = {"stages": EXAMPLE, "steps": 2}
    expected = execute(scenario(None, pp=1), **flags)["losses"]
    sharded = scenario(None, pp=1, dp=2, tp=2, zero=3)
    first = execute(sharded, verify=True, out=tmp_path, **flags | {"steps": 1})
    assert first["max_grad_error"] < 1e-5
    second = resume(tmp_path, {"tp": 1, "zero": 2}, **flags)
    assert first["losses"] + second["losses"] == pytest.approx(expected, rel=1e-5)


def test_the_timeline_shows_each_blocks_gather_and_reduction(tmp_path):
    execute(scenario(LLAMA, pp=2, dp=2, zero=3), steps=2, no_profile=True, out=tmp_path)
    timeline = RunFolder(tmp_path).median_timeline()
    for jobs, spans in zip(timeline.jobs, timeline.collectives, strict=True):
        names = [span.name for span in spans]
        # Three blocks in each of four jobs. A job starts with what the last one ended with.
        assert 9 <= names.count("unshard") <= 12 and names.count("reduce_grad") == 6
        assert all(0 <= span.start_ms <= span.end_ms <= timeline.step_ms for span in spans)
        assert spans[-1].start_ms <= jobs[-1].end_ms
    shown = {event["name"] for event in chrome_trace(timeline)["traceEvents"]}
    assert {"unshard", "reduce_grad"} <= shown


def under_fully_shard(plan, mesh):
    from torch.distributed.fsdp import fully_shard

    described = sound(plan, mesh)
    build = described["build_stage"]
    if mesh is not None:
        described["build_stage"] = lambda index: fully_shard(build(index), mesh=mesh["dp"])
    return described


def test_a_users_own_fully_shard_trains_and_resumes_without_it(tmp_path):
    plain, wrapped = f"{STAGES}:sound", f"{__name__}:under_fully_shard"
    expected = execute(scenario(None, pp=1, global_batch_size=6), stages=plain, steps=2)["losses"]
    layout = scenario(None, pp=1, dp=3, global_batch_size=6)
    first = execute(layout, stages=wrapped, steps=1, verify=True, out=tmp_path)
    second = resume(tmp_path, {"dp": 1}, stages=plain, steps=2)
    assert first["max_grad_error"] < 1e-5
    assert first["losses"] + second["losses"] == pytest.approx(expected, rel=1e-5)
