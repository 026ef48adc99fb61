"""`pipeloom run` on models of `transformers`, against that library and `peft` in one process."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from pipeloom.executor import InferencePipeline, Pipeline, transformers_model
from pipeloom.executor.checkpoints.checkpoint import find_checkpoint
from pipeloom.executor.data.batches import read_batch
from pipeloom.executor.inference.resolver import GenerateOptions, resolve_generation
from pipeloom.executor.training.resolver import resolve_run, source_to_resume
from pipeloom.simulator import InputError
from pipeloom.simulator.schedules import SCHEDULES
from pipeloom.simulator.spec.lora import LORA_KEYS
from pipeloom.simulator.spec.run_options import RunOptions
from tests.executor.data.chat_model import save_chat_model, write_chats
from tests.executor.models.hf.families import (
    VOCAB,
    batch,
    load,
    own_loss,
    plan_of,
    saved,
    scenario_of,
)
from tests.executor.training.runs import execute, resume
from tests.ranks import run_on_ranks

ADAM = {"lr": 0.01, "weight_decay": 0.0, "clip_norm": 0.0}
LORA = {"lora_rank": 3, "lora_alpha": 5}
V_SHAPE = {"pp": 2, "schedule": "ZBV"}


def train(reference, source, steps):
    """Return the losses and the gradient norms of the same steps in one process."""
    tokens = resolve_run(source, RunOptions()).tokens
    trained = [parameter for parameter in reference.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, ADAM["lr"], weight_decay=0)
    losses, norms = [], []
    for first in range(0, 4 * steps, 4):
        loss = own_loss(reference, *read_batch(tokens, 0, range(first, first + 4)))
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.get_total_norm([each.grad for each in trained]).item())
        optimizer.step()
        optimizer.zero_grad()
    return losses, norms


def with_adapters(source, **config):
    """Return the model under `peft`, with the first values that the run gives its adapters."""
    import peft

    config = {"r": 3, "lora_alpha": 5, "target_modules": "all-linear"} | config
    reference = peft.get_peft_model(load(source.model), peft.LoraConfig(**config))
    whole = transformers_model(plan_of(source.model, **source.model_dump(include={*LORA_KEYS})))
    ours = whole.build_stage(0).model.state_dict()
    reference.base_model.model.load_state_dict(
        {n: v for n, v in ours.items() if "lora" in n}, False
    )
    return reference


def assert_same_logits(model, reference):
    tokens = batch()[0]
    torch.testing.assert_close(model(tokens).logits, reference(tokens).logits, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    "family, keys",
    [
        ("gemma2", V_SHAPE | {"recompute": "full"}),
        ("phi3", {"dp": 2, "zero": 1}),
        ("olmo2", {"pp": 2, "schedule": "Interleaved1F1B"}),
        ("gpt_neox", {"dp": 2, "zero": 2, "recompute": "full", "recompute_layers": 1}),
        ("granite", V_SHAPE | {"dp": 2, "zero": 3}),
        ("olmoe", {"pp": 2, "schedule": "ZBH1", "recompute": "full"}),
    ],
)
def test_a_run_has_the_losses_of_one_process_and_exports_its_model(tmp_path, family, keys):
    source, reference = scenario_of(family, **keys), load(saved(family))
    result = execute(source, steps=3, verify=True, export=tmp_path, **ADAM)
    losses, norms = train(reference, source, 3)
    assert result["ok"] and result["max_grad_error"] < 1e-5
    assert result["losses"] == pytest.approx(losses, rel=1e-4)
    assert result["grad_norms"] == pytest.approx(norms, rel=1e-3)
    assert result["trainable_parameters"] == reference.num_parameters()
    assert_same_logits(load(tmp_path), reference)
    stored = {key for path in saved(family).glob("*.safetensors") for key in load_file(path)}
    assert load_file(tmp_path / "model.safetensors").keys() == stored


@pytest.mark.parametrize(
    "family, keys, config",
    [
        ("llama", V_SHAPE | {"recompute": "full"}, {}),
        ("gpt2", {"pp": 2, "layer_split": [0, 3], "dp": 2, "zero": 1}, {"fan_in_fan_out": True}),
        (
            "gemma2",
            {"dp": 2, "zero": 3, "lora_targets": "q_proj, v_proj"},
            {"target_modules": ["q_proj", "v_proj"]},
        ),
    ],
)
def test_lora_has_the_losses_of_peft_and_exports_both_forms(tmp_path, family, keys, config):
    import peft

    source = scenario_of(family, **LORA, **keys)
    reference = with_adapters(source, **config)
    result = execute(source, steps=3, verify=True, export=tmp_path, **ADAM)
    losses, norms = train(reference, source, 3)
    assert result["ok"] and result["max_grad_error"] < 1e-5
    assert result["losses"] == pytest.approx(losses, rel=1e-4)
    assert result["grad_norms"] == pytest.approx(norms, rel=1e-3)
    assert result["trainable_parameters"] == reference.get_nb_trainable_parameters()[0]
    assert_same_logits(load(tmp_path), reference)
    adapted = peft.PeftModel.from_pretrained(load(saved(family)), tmp_path / "adapter")
    assert_same_logits(adapted, reference)


@pytest.mark.parametrize("keys", [{}, LORA | {"lora_dropout": 0.3}])
def test_a_run_resumes_and_evaluates_on_another_layout(tmp_path, keys):
    source = scenario_of("gemma2", **V_SHAPE, **keys)
    whole = execute(source, steps=4, export=tmp_path / "model", **ADAM)
    execute(source, steps=2, out=tmp_path / "run", **ADAM)
    other = {"pp": 1, "schedule": "1F1B", "dp": 2, "zero": 3}
    rest = resume(tmp_path / "run", other, steps=4, out=tmp_path / "run", verify=True)
    assert rest["losses"] == pytest.approx(whole["losses"][2:], rel=1e-5)
    tokens = np.arange(29) * 5 % VOCAB
    np.save(tmp_path / "tokens.npy", tokens)
    evaluated = resume(tmp_path / "run", {"pp": 2}, eval=True, data=tmp_path / "tokens.npy")
    inputs, targets = (torch.tensor(own).view(4, 7) for own in (tokens[:-1], tokens[1:]))
    expected = own_loss(load(tmp_path / "model"), inputs, targets)
    assert evaluated["loss"] == pytest.approx(expected.item(), rel=1e-4)


def test_a_lora_checkpoint_holds_only_adapters_and_needs_its_base(tmp_path):
    from torch.distributed.checkpoint import FileSystemReader

    base, run = tmp_path / "base", tmp_path / "run"
    model = load(saved("llama"))
    model.save_pretrained(base)
    keys = LORA | {"pp": 2, "dtype": "bf16"}
    assert execute(scenario_of(base, **keys), steps=1, out=run, verify=True)["ok"]
    names = FileSystemReader(find_checkpoint(run).path).read_metadata().state_dict_metadata
    assert len(names) == 4 * 3 * 7 * 2 and all(".lora_" in name for name in names)
    options = RunOptions(resume=run, steps=2)
    with pytest.raises(InputError, match="lora_rank 4, not 3"):
        resolve_run(source_to_resume(options, {"lora_rank": 4}), options)
    model.model.norm.weight.data += 1
    model.save_pretrained(base)
    with pytest.raises(InputError, match="has another config or weights"):
        resolve_run(source_to_resume(options, {}), options)


def test_packed_samples_have_the_unpacked_loss_or_are_refused(tmp_path):
    data = tmp_path / "samples.jsonl"
    texts = ["\1\2\3\4", "\5\6\7", "\10\11\12\13\14", "\20\21", "\22\23\24\25"]
    data.write_text("\n".join(json.dumps({"text": text}) for text in texts))
    source = scenario_of("gemma2", pp=2)
    packed, alone = (execute(source, eval=True, data=data, pack=pack) for pack in (True, False))
    assert packed["count"] == alone["count"]
    assert packed["loss"] == pytest.approx(alone["loss"], rel=1e-5)
    with pytest.raises(InputError, match="--pack does not go with model_type 'bloom'"):
        resolve_run(scenario_of("bloom"), RunOptions(data=data, pack=True))


def test_lora_packs_validates_and_goes_on_with_auto_resume(tmp_path):
    model = save_chat_model(tmp_path / "base")
    files = {
        "data": write_chats(tmp_path / "a", range(9)),
        "val_data": write_chats(tmp_path / "b", range(20, 25)),
    }
    flags = ADAM | files | {"val_every": 1}
    keys = LORA | {"seq_len": 100}
    # Either way, one batch has all the samples.
    alone = execute(scenario_of(model, global_batch_size=9, pp=1, **keys), steps=3, **flags)
    rows = len(resolve_run(scenario_of(model, **keys), RunOptions(pack=True, **flags)).tokens)
    source = scenario_of(model, global_batch_size=rows, pp=2, schedule="ZBH1", **keys)
    flags |= {"pack": True, "out": tmp_path / "run", "auto_resume": True}
    execute(source, steps=1, **flags)
    packed = execute(source, steps=3, **flags)
    assert rows < 5 and find_checkpoint(tmp_path / "run").progress.step == 3
    assert packed["losses"] == pytest.approx(alone["losses"], rel=1e-4)
    assert dict(packed["val_losses"]) == pytest.approx(dict(alone["val_losses"]), rel=1e-4)


def _generated(config):
    pipeline = InferencePipeline(config.plan)
    return pipeline.generate(config.prompts, config.max_new_tokens).token_ids


def test_the_merged_export_of_lora_generates_as_its_adapter_does_under_peft(tmp_path):
    import peft

    base, merged = save_chat_model(tmp_path / "base"), tmp_path / "merged"
    execute(scenario_of(base, pp=2, **LORA), steps=2, lr=0.1, export=merged)
    options = GenerateOptions(prompts=["Hello"], chat=True, max_new_tokens=6)
    config = resolve_generation(scenario_of(merged, pp=2), options).config

    def continued(model):
        tokens = torch.tensor(config.prompts)
        made = model.generate(tokens, max_new_tokens=6, eos_token_id=None, do_sample=False)
        return made[:, -6:].tolist()

    expected = continued(peft.PeftModel.from_pretrained(load(base), merged / "adapter"))
    assert expected != continued(load(base))
    assert run_on_ranks(2, _generated, config) == [expected] * 2


def _gradients_on_rank(models):
    found = []
    for model in models:
        pipeline = Pipeline(
            model.plan, model.build_stage, model.loss_fn, count=model.count, tied=model.tied
        )
        pipeline.step(*batch())
        stages = pipeline.stages.values()
        found.append({n: p.grad for stage in stages for n, p in stage.model.named_parameters()})
    return found


@pytest.mark.parametrize("keys, names", [({}, ["1F1B", "DualPipeV"]), (LORA, SCHEDULES)])
def test_a_pipeline_gets_the_models_gradients_under_each_schedule(keys, names):
    source = scenario_of("gemma2", pp=2, **keys)
    reference = with_adapters(source).base_model.model if keys else load(source.model)
    own_loss(reference, *batch()).backward()
    expected = {name: own.grad for name, own in reference.named_parameters()}
    models = [transformers_model(source.replace(schedule=name)) for name in names]
    for first, second in zip(*run_on_ranks(2, _gradients_on_rank, models)):
        torch.testing.assert_close(first | second, expected)
        torch.testing.assert_close(second | first, expected)
