import json
import shutil
from collections import defaultdict

import pytest
import torch
from safetensors.torch import load_file, save_file

from pipeloom.executor import transformers_model
from pipeloom.executor.models import hf
from pipeloom.simulator import InputError, Scenario, make_plan
from pipeloom.simulator.spec.lora import adapter_parameters
from tests.executor.models.hf.families import (
    FAMILIES,
    batch,
    config_of,
    load,
    own_loss,
    plan_of,
    saved,
    scenario_of,
    stages_of,
    through,
)

# The embedding and the head each have a stage to themselves.
FOUR_STAGES = {"pp": 4, "layer_split": [0, 2, 1, 0]}


def copied(family, folder, **changes):
    shutil.copytree(saved(family), folder / family)
    path = folder / family / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder / family


def bare_config(folder, family, **keys):
    config_of(family, **keys).save_pretrained(folder)
    return folder / "config.json"


@pytest.mark.parametrize("family", FAMILIES)
def test_the_stages_give_the_models_own_loss_and_gradients(family):
    model, reference = transformers_model(plan_of(family, **FOUR_STAGES)), load(saved(family))
    stages, (inputs, targets) = stages_of(model), batch(1)
    total, count = model.loss_fn(through(stages, inputs), targets)
    expected = own_loss(reference, inputs, targets)
    torch.testing.assert_close(total / count, expected)
    (total / count + expected).backward()
    grads = defaultdict(int)
    for stage in stages:
        for name, parameter in stage.model.named_parameters():
            grads[name] += parameter.grad
    torch.testing.assert_close(dict(grads), {n: p.grad for n, p in reference.named_parameters()})


def test_a_stage_reads_and_holds_only_its_own_weights(monkeypatch):
    model = transformers_model(plan_of("gemma2", pp=3, layer_split=[1, 1, 1]))
    read, original = [], model._files.slice
    monkeypatch.setattr(model._files, "slice", lambda key: read.append(key) or original(key))
    middle = model.build_stage(1).to(torch.float64)
    assert read and all(key.startswith("model.layers.1.") for key in read)
    assert sorted(middle.state_dict()) == sorted(f"model.{key}" for key in read)
    assert middle.model.model.embed_tokens.weight.untyped_storage().nbytes() == 8
    name = "model.model.embed_tokens.weight"
    assert model.tied == [[(0, name), (2, name)]]


@pytest.mark.parametrize("family", ["gemma2", "gpt2"])
def test_packed_samples_give_the_logits_that_they_give_alone(family):
    stages, reference = stages_of(transformers_model(plan_of(family, pp=2))), load(saved(family))
    tokens, positions = batch(2)[0], torch.tensor([[0, 1, 2, 3, 0, 1, 2]] * 2)
    alone = torch.cat([reference(part).logits for part in tokens.split(4, 1)], 1)
    torch.testing.assert_close(through(stages, tokens, positions=positions), alone)


def test_packing_is_refused_for_a_family_that_ignores_positions():
    first = transformers_model(plan_of("bloom", pp=2)).build_stage(0)
    with pytest.raises(InputError, match="--pack does not go with model_type 'bloom'"):
        first(batch()[0], positions=torch.zeros(4, 7, dtype=torch.long))


def test_packing_is_refused_where_samples_touch_only_weakly(monkeypatch):
    from transformers.models.olmo2 import modeling_olmo2

    plain = modeling_olmo2.Olmo2MLP.forward
    monkeypatch.setattr(
        modeling_olmo2.Olmo2MLP, "forward", lambda self, x: plain(self, x + 1e-6 * x.cumsum(1))
    )
    with pytest.raises(InputError, match="--pack does not go"):
        transformers_model(plan_of("olmo2", pp=2)).check_packs()


def test_seeded_weights_depend_on_the_seed_and_not_on_the_layout(tmp_path):
    path = bare_config(tmp_path, "granite", initializer_range=0.5)

    def weights(seed, pp):
        stages = stages_of(transformers_model(plan_of(path, pp=pp), seed=seed))
        return {name: own for stage in stages for name, own in stage.model.named_parameters()}

    state, name = torch.get_rng_state(), "model.layers.2.mlp.up_proj.weight"
    whole = weights(0, 1)
    torch.testing.assert_close(weights(0, 3), whole, rtol=0, atol=0)
    assert not torch.equal(weights(1, 1)[name], whole[name])
    assert not torch.equal(whole[name.replace("2", "1")], whole[name])
    assert 0.4 < whole[name].std() < 0.6
    assert torch.equal(torch.get_rng_state(), state)


def test_a_large_model_is_proved_on_a_miniature(tmp_path):
    sizes = {"hidden_size": 4608, "intermediate_size": 36864, "num_attention_heads": 32}
    sizes |= {"num_key_value_heads": 16, "head_dim": 128, "vocab_size": 256000}
    model = transformers_model(plan_of(bare_config(tmp_path, "gemma2", **sizes), pp=2))
    assert model.cut.isolates_samples and model.tied


def test_a_family_that_the_simulator_cannot_price_is_planned_as_a_llama(tmp_path):
    import transformers

    reference = transformers.AutoModelForCausalLM.from_config(config_of("mamba", state_size=3))
    reference.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="cannot be priced"):
        plan_of(tmp_path)
    model, tokens = transformers_model(scenario_of(tmp_path, pp=2)), batch()[0]
    assert "for a Llama of its size" in model.plan.setup.pricing_notes[0]
    torch.testing.assert_close(through(stages_of(model), tokens), reference(tokens).logits)


def test_weights_that_a_class_makes_on_the_host_are_loaded_too(tmp_path):
    import transformers

    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 8}
    reference = transformers.AutoModelForCausalLM.from_config(config_of("diffllama", **heads))
    reference.save_pretrained(tmp_path)
    stages, tokens = stages_of(transformers_model(scenario_of(tmp_path, pp=2))), batch()[0]
    torch.testing.assert_close(through(stages, tokens), reference(tokens).logits)


def test_a_config_keeps_its_infinities(tmp_path):
    sizes = {"num_heads": 6, "head_dim": 8, "n_groups": 1, "state_size": 3, "chunk_size": 4}
    stage = transformers_model(scenario_of(bare_config(tmp_path, "mamba2", **sizes))).build_stage(0)
    assert stage.model.config.time_step_limit[1] == float("inf")


@pytest.mark.parametrize(
    "family, keys",
    [
        ("phi3", {}),  # It keeps q, k and v in one matrix, and the gate with up.
        ("gpt_neox", {}),
        ("gpt2", {}),
        ("qwen2_moe", {"num_experts": 4, "num_key_value_heads": 1, "moe_intermediate_size": 8}),
    ],
)
def test_the_simulator_counts_the_adapters_that_the_stages_have(tmp_path, family, keys):
    model = transformers_model(plan_of(bare_config(tmp_path, family, **keys), lora_rank=2))
    setup, parameters = model.plan.setup, model.build_stage(0).parameters()
    priced = sum(
        adapter_parameters(setup.model, own, setup.lora) for own in setup.model.layer_specs
    )
    assert sum(own.numel() for own in parameters if own.requires_grad) == priced


def test_a_lora_target_that_the_model_lacks_is_refused_with_those_that_it_has():
    with pytest.raises(InputError, match=r"no linear layer 'q_proj'\. They have o_proj, qkv_proj"):
        transformers_model(plan_of("phi3", lora_rank=2, lora_targets="q_proj"))


def test_a_model_whose_layers_pass_on_more_than_the_hidden_state_is_refused(monkeypatch):
    from transformers.models.olmo2 import modeling_olmo2

    plain = modeling_olmo2.Olmo2DecoderLayer.forward

    def forward(self, hidden_states, position_embeddings, **keywords):
        position_embeddings[0].data.mul_(0.5)  # Each layer leaves the next one other rotations.
        rotations = tuple(each.clone() for each in position_embeddings)
        return plain(self, hidden_states, position_embeddings=rotations, **keywords)

    monkeypatch.setattr(modeling_olmo2.Olmo2DecoderLayer, "forward", forward)
    transformers_model(plan_of("olmo2", pp=1))
    with pytest.raises(InputError, match=r"'olmo2' cannot be cut .* more than the hidden state"):
        transformers_model(plan_of("olmo2", pp=2))


@pytest.mark.parametrize(
    "keys, named",
    [
        ({"tp": 3}, "tp: 3"),
        ({"cp": 2, "seq_len": 8}, "cp: 2"),
        ({"recompute": "selective"}, "recompute: selective"),
        ({"fp32_residual": True}, "fp32_residual: true"),
    ],
)
def test_keys_that_need_the_built_in_model_are_refused_by_name(tmp_path, keys, named):
    plan = plan_of(bare_config(tmp_path, "gpt_neox", intermediate_size=24), **keys)
    with pytest.raises(InputError, match=f"through transformers, and so without {named}"):
        transformers_model(plan)


def test_code_that_a_config_names_is_never_run(tmp_path):
    names = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    folder = copied("phi3", tmp_path, auto_map=names, attn_implementation="someone/kernel")
    (folder / "own.py").write_text("raise SystemExit")
    stage = transformers_model(plan_of(folder)).build_stage(0)
    assert type(stage.model).__module__ == "transformers.models.phi3.modeling_phi3"
    assert stage.model.config._attn_implementation == "sdpa"
    (tmp_path / "config.json").write_text('{"model_type": "own_model"}')
    with pytest.raises(InputError, match="never runs code that comes with a model"):
        transformers_model(scenario_of(tmp_path / "config.json"))


@pytest.mark.parametrize(
    "changes, problem",
    [
        ({"num_hidden_layers": 4}, "has no tensor 'model.layers.3."),
        ({"intermediate_size": 21}, r"of shape \[24, 20\], but its config.json calls for \[24, 21"),
        ({"tie_word_embeddings": True}, "has different values in model.embed_tokens.weight and"),
        ({"quantization_config": {"quant_method": "gptq"}}, "has quantized weights"),
    ],
)
def test_weights_that_do_not_fit_the_config_are_refused(tmp_path, changes, problem):
    with pytest.raises(InputError, match=problem):
        transformers_model(plan_of(copied("phi3", tmp_path, **changes)))


@pytest.mark.parametrize(
    "old, new", [("model.embed_tokens.", "lm_head."), ("model.", "language_model.model.")]
)
def test_a_tied_weight_or_a_multimodal_prefix_may_be_stored_in_another_way(tmp_path, old, new):
    path = copied("granite", tmp_path) / "model.safetensors"
    save_file({key.replace(old, new): own.clone() for key, own in load_file(path).items()}, path)
    stages, tokens = stages_of(transformers_model(plan_of(path.parent, pp=2))), batch()[0]
    torch.testing.assert_close(through(stages, tokens), load(saved("granite"))(tokens).logits)


@pytest.mark.parametrize("missing, keys", [("transformers", {}), ("peft", {"lora_rank": 2})])
def test_without_the_extra_the_error_says_what_to_install(monkeypatch, missing, keys):
    monkeypatch.setattr(hf, "find_spec", lambda name: None if name == missing else name)
    with pytest.raises(InputError, match=rf"{missing}, which is not .* 'pipeloom\[hf\]'"):
        transformers_model(make_plan(Scenario(model="tiny", **keys)))
