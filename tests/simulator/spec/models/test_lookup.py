import json
import re

import pytest

from pipeloom.simulator import InputError, Scenario, simulate
from pipeloom.simulator.plan.plan_file import plan_from_dict, plan_to_dict
from pipeloom.simulator.spec.models.hf_config import model_from_config
from pipeloom.simulator.spec.models.lookup import find_model, is_hub_id, model_origin
from pipeloom.simulator.spec.models.parameters import active_parameter_count, parameter_count
from pipeloom.simulator.spec.models.presets import preset_name, preset_names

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
        ("llama3.1-8b", 8_030_261_248),
        ("llama3.1-70b", 70_553_706_496),
        ("llama3.1-405b", 405_853_388_800),
        ("mixtral-8x7b", 46_702_792_704),
        ("qwen3-30b-a3b", 30_532_122_624),
        ("qwen3-235b-a22b", 235_093_634_560),
        ("deepseek-v2", 235_741_434_880),
        ("mistral-7b", 7_241_732_096),
        ("qwen2.5-7b", 7_615_616_512),
        ("qwen3-8b", 8_190_735_360),
    ],
)
def test_parameter_counts_are_the_published_ones(name, published):
    assert parameter_count(find_model(name)) == published


@pytest.mark.parametrize("name", [name for name in preset_names() if re.search(r"-[\d.]+b$", name)])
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
    file.write_text(json.dumps(LLAMA))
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
        (LLAMA | {"num_local_experts": 8}, "'llama' has no num_local_experts"),
        ({"text_config": LLAMA | {"num_experts": 64}}, "has no num_experts"),
        (LLAMA | {"n_routed_experts": 256, "kv_lora_rank": 512}, "n_routed_experts or kv_lora"),
        (LLAMA | {"model_type": "bert"}, "'bert' is not supported"),
        ({"model_type": "jamba"}, "'jamba' has state-space"),
        ({"model_type": "qwen3_next"}, "'qwen3_next' has .*linear-attention"),
        ({"model_type": "granitemoehybrid"}, "state-space"),
        (LLAMA | {"layer_types": ["mamba"] * 3}, "state-space"),
        (LLAMA | {"layer_types": ["other"] * 3}, "type 'other'"),
        (LLAMA | {"layer_types": ["full_attention"]}, "lists 1 layers, but there are 3"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "bidirectional"),
        ({"model_type": "llava", "vision_config": {}}, "'text_config' is missing"),
        ({"name": "a package"}, "'num_hidden_layers' is missing"),
        (LLAMA | {"num_hidden_layers": 10**7}, "above the limit"),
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


@pytest.mark.parametrize(
    ("name", "total", "active"),
    [  # In billions, from the model cards.
        ("mixtral-8x7b", 46.7, 12.9),
        ("mixtral-8x22b", 141, 39),
        ("qwen3-30b-a3b", 30.5, 3.3),
        ("qwen3-235b-a22b", 235, 22),
        ("deepseek-v2", 236, 21),
        ("deepseek-v3", 671, 37),
    ],
)
def test_expert_presets_have_their_published_total_and_active_sizes(name, total, active):
    model = find_model(name)
    assert parameter_count(model) / 1e9 == pytest.approx(total, rel=0.003)
    assert active_parameter_count(model) / 1e9 == pytest.approx(active, rel=0.02)


@pytest.mark.parametrize("size", ["8b", "70b"])
def test_llama_3_1_has_its_own_context_and_rope(size):
    newer, older = find_model(f"Llama-3.1-{size}"), find_model(f"llama3-{size}")
    assert newer.differences(older) == ["context", "rope_scaling"]
    assert newer.context == 131_072


@pytest.mark.parametrize("name", ["llama-33b", "gpt3-1_3b", "llama3.3-70b", "qwen-34b"])
def test_a_name_never_resolves_to_a_near_preset(name):
    with pytest.raises(InputError, match="unknown name"):
        find_model(name)


def test_every_preset_has_a_name_of_its_own():
    for name in preset_names():
        assert preset_name(name.upper().replace("-", "_")) == name
    assert model_origin("meta-llama/Llama-3.1-70B") == "hub"


@pytest.mark.parametrize(
    ("config", "text", "tower"),
    [
        ({"model_type": "llava", "text_config": LLAMA, "vision_config": {}}, LLAMA, "vision"),
        ({"model_type": "llava", "text_config": {}}, {"model_type": "llama"}, "vision"),
        ({"model_type": "other", "llm_config": LLAMA, "audio_config": {}}, LLAMA, "audio"),
        ({"thinker_config": {"text_config": LLAMA, "audio_config": {}}}, LLAMA, "the audio"),
        (
            LLAMA | {"model_type": "qwen2_vl", "vision_config": {}},
            LLAMA | {"model_type": "qwen2"},
            "vision",
        ),
    ],
)
def test_a_tower_is_named_in_the_result_and_in_its_stored_plan(config, text, tower, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    result = simulate(Scenario(model=tmp_path, pp=2))
    assert result.parameters == parameter_count(model_from_config(text))
    (note,) = [note for note in result.notes if tower in note]
    assert note in simulate(plan_from_dict(plan_to_dict(result.plan))).notes


@pytest.mark.parametrize(
    ("settings", "windows"),
    [
        ({"use_sliding_window": True, "max_window_layers": 1}, [None, 16, 16]),
        ({"use_sliding_window": True, "max_window_layers": 0}, [16, 16, 16]),
        ({"use_sliding_window": True, "max_window_layers": 3}, [None] * 3),
        ({"use_sliding_window": False, "max_window_layers": 1}, [None] * 3),
    ],
)
def test_a_qwen_config_s_window_is_kept(settings, windows):
    model = model_from_config(LLAMA | {"model_type": "qwen2", "sliding_window": 16} | settings)
    assert [layer.window for layer in model.layer_specs] == windows
