import json

import pytest

from pipeloom.simulator import InputError, Scenario, simulate
from pipeloom.simulator.spec.models.hf_config import model_from_config
from pipeloom.simulator.spec.models.lookup import find_model, is_hub_id, model_origin
from pipeloom.simulator.spec.models.parameters import parameter_count
from pipeloom.simulator.spec.models.presets import preset_names

LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 3,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "vocab_size": 101,
}
GPT2 = {"model_type": "gpt2", "n_layer": 3, "n_embd": 48, "n_head": 6, "vocab_size": 101}


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("gpt2", 124_439_808),
        ("gpt2-xl", 1_557_611_200),
        ("llama2-7b", 6_738_415_616),
        ("llama2-70b", 68_976_648_192),
        ("llama3-1b", 1_235_814_400),
        ("llama3-8b", 8_030_261_248),
        ("llama3-70b", 70_553_706_496),
        ("llama3-405b", 405_853_388_800),
        ("mistral-7b", 7_241_732_096),
        ("qwen2.5-7b", 7_615_616_512),
        ("qwen3-8b", 8_190_735_360),
    ],
)
def test_parameter_counts_are_the_published_ones(name, published):
    assert parameter_count(find_model(name)) == published


@pytest.mark.parametrize("name", [name for name in preset_names() if name.endswith("b")])
def test_a_preset_has_the_size_in_its_name(name):
    billions = float(name.rsplit("-", 1)[1].removesuffix("b"))
    assert parameter_count(find_model(name)) / 1e9 == pytest.approx(billions, rel=0.03, abs=0.8)


@pytest.mark.parametrize(
    "config",
    [
        GPT2,
        GPT2 | {"n_inner": 70, "n_positions": 33, "tie_word_embeddings": False},
        LLAMA,
        LLAMA | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
        LLAMA | {"model_type": "mistral", "head_dim": 16},
        LLAMA | {"model_type": "qwen2"},
        LLAMA | {"model_type": "qwen3"},
    ],
)
def test_a_config_gives_the_parameters_that_transformers_builds(config):
    from transformers import AutoConfig, AutoModelForCausalLM

    theirs = AutoConfig.for_model(**config)
    built = AutoModelForCausalLM.from_config(theirs).num_parameters()
    assert parameter_count(model_from_config(config)) == built
    assert parameter_count(model_from_config(theirs.to_dict())) == built


def test_a_model_is_found_by_its_file_or_its_folder(tmp_path):
    file = tmp_path / "config.json"
    file.write_text(json.dumps({"model_type": "llava", "text_config": LLAMA}))
    assert find_model(str(file)) == find_model(str(tmp_path)) == model_from_config(LLAMA)
    names = ("Llama-3-8B", str(file), str(tmp_path), "owner/name")
    assert [model_origin(name) for name in names] == ["preset", "file", "folder", "hub"]
    assert simulate(Scenario(model=tmp_path, pp=2)).parameters == parameter_count(
        model_from_config(LLAMA)
    )


def test_paths_are_not_hub_ids():
    assert is_hub_id("Qwen/Qwen2.5-7B")
    assert not any(map(is_hub_id, ["../model", "/models", "a/b/c", "model/config.json", "gpt2"]))


@pytest.mark.parametrize(
    ("name", "message"),
    [("lama3-8b", "Did you mean 'llama3-8b'"), ("./no/config.json", "no file or folder")],
)
def test_an_unknown_name_is_refused(name, message):
    with pytest.raises(InputError, match=message):
        find_model(name)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (LLAMA | {"num_local_experts": 8}, "experts .num_local_experts"),
        ({"text_config": LLAMA | {"num_experts": 64}}, "experts .num_experts"),
        (LLAMA | {"n_routed_experts": 256, "kv_lora_rank": 512}, "experts.*latent attention"),
        (LLAMA | {"model_type": "gemma2"}, "'gemma2' is not supported"),
        (LLAMA | {"hidden_size": None}, "'hidden_size' is missing"),
        (LLAMA | {"num_key_value_heads": 4}, "do not divide"),
        (LLAMA | {"rope_scaling": "yarn"}, "rope_scaling"),
        ([], "keys with values"),
    ],
)
def test_a_config_that_cannot_be_priced_is_refused_by_name(config, message):
    with pytest.raises(InputError, match=message):
        model_from_config(config)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (LLAMA | {"rope_scaling": {"type": "yarn", "factor": 4}}, "yarn"),
        (LLAMA | {"hidden_act": "gelu"}, "hidden_act"),
        (GPT2 | {"activation_function": "relu"}, "relu"),
    ],
)
def test_a_setting_that_the_executor_lacks_is_priced_but_not_run(config, message):
    model = model_from_config(config)
    with pytest.raises(InputError, match=message):
        model.check_runnable()


def test_both_spellings_of_llama_3_rope_are_read():
    scaling = {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    }
    old = model_from_config(LLAMA | {"rope_theta": 5e5, "rope_scaling": scaling})
    new = model_from_config(LLAMA | {"rope_parameters": scaling | {"rope_theta": 5e5}})
    assert old == new
    assert (old.rope_theta, old.rope_scaling) == (5e5, find_model("llama3-405b").rope_scaling)
    old.check_runnable()


def test_a_hub_that_cannot_be_reached_is_bad_input(monkeypatch):
    import huggingface_hub

    def offline(*_):
        raise huggingface_hub.errors.LocalEntryNotFoundError("offline")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    with pytest.raises(InputError, match=r"'owner/name'.*network"):
        find_model("owner/name")


@pytest.mark.hub
def test_a_hub_id_gives_its_preset():
    assert find_model("openai-community/gpt2") == find_model("gpt2")
