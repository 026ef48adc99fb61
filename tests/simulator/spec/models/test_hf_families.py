"""Each family's table, against the config class and the model that `transformers` builds."""

import dataclasses
import json

import pytest

from pipeloom.simulator import InputError
from pipeloom.simulator.spec.models.hf_config import model_from_config
from pipeloom.simulator.spec.models.hf_families import family_names
from pipeloom.simulator.spec.models.parameters import parameter_count

# Kimi K2 brings its own code, and the defaults of Granite 4 have state-space layers.
FAMILIES = [name for name in family_names() if name not in ("kimi_k2", "granitemoehybrid")]
SMALL = {
    "num_hidden_layers n_layer n_layers num_layers": 6,
    "hidden_size n_embd d_model": 96,
    "num_attention_heads n_head n_heads num_heads attention_heads": 12,
    "num_key_value_heads num_kv_heads": 3,
    "intermediate_size n_inner ffn_dim ffn_hidden_size": 80,
    "intermediate_size_mlp": 112,
    "head_dim": 16,
    "rotary_dim": 4,
    "vocab_size": 101,
    "max_position_embeddings n_positions max_seq_len": 77,
    "num_local_experts num_experts n_routed_experts moe_num_experts": 10,
    "num_experts_per_tok moe_k moe_topk": 3,
    "moe_intermediate_size": 24,
    "n_shared_experts num_shared_experts moe_num_shared_experts": 3,
    "shared_intermediate_size shared_expert_intermediate_size": 40,
    "first_k_dense_replace max_window_layers": 2,
    "q_lora_rank": 20,
    "kv_lora_rank": 28,
    "qk_nope_head_dim": 10,
    "qk_rope_head_dim": 6,
    "v_head_dim": 14,
    "sliding_window window_size attention_chunk_size": 9,
    "attention_types": [[["global", "local"], 3]],
    "attn_config": {"kv_n_heads": 3, "rope_theta": 5e5},
    "ffn_config": {"ffn_hidden_size": 40, "moe_num_experts": 5, "moe_top_k": 2},
    "pad_token_id bos_token_id eos_token_id": 0,
}
INTERLEAVED = {
    "decoder_sparse_step interleave_moe_layer_step moe_layer_interval": 2,
    "mlp_only_layers": [3],
    "sliding_window_pattern no_rope_layer_interval": 3,
    "word_embed_proj_dim": 48,
    "indexer_types": ["full", "shared"] * 3,
}
SWITCHES = [
    "attention_bias",
    "mlp_bias",
    "use_bias",
    "bias",
    "enable_bias",
    "qkv_bias",
    "use_qkv_bias",
    "lm_head_bias",
    "attention_out_bias",
    "tie_word_embeddings",
    "use_qk_norm",
    "qk_layernorm",
    "use_parallel_residual",
    "use_sliding_window",
    "multi_query",
    "new_decoder_architecture",
    "use_post_norm",
    "alibi",
]
# Sizes without which `transformers` builds no model from a family's defaults.
NEEDED = {
    "dbrx": {"attn_config": {"rope_theta": 5e5}},
    "deepseek_v2": {"num_experts_per_tok": 6},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
}
# What a family's code cannot vary, and towers small enough to build quickly.
HELD = {
    "dbrx": {"tie_word_embeddings": False},
    "helium": {"head_dim": 8},
    "phi4_multimodal": {
        "vision_config": {"num_hidden_layers": 1},
        "audio_config": {"num_blocks": 1},
    },
}


def defaults_of(family):
    from transformers import CONFIG_MAPPING

    return {field.name: field.default for field in dataclasses.fields(CONFIG_MAPPING[family])}


def known_to(family, settings):
    defaults = defaults_of(family)
    return {
        key: value for keys, value in settings.items() for key in keys.split() if key in defaults
    }


def their_config(family, given):
    from transformers import AutoConfig

    return AutoConfig.for_model(family, **json.loads(json.dumps(given)))


def their_count(config):
    import torch
    import transformers

    with torch.device("meta"):
        if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            built = transformers.AutoModelForCausalLM.from_config(config)
            towers = "embed_tokens_extend"
            return sum(p.numel() for name, p in built.named_parameters() if towers not in name)
        # The language model of a multimodal one has no head of its own.
        name = type(config).__name__.replace("Config", "Model")
        tied = getattr(config, "tie_word_embeddings", False)
        head = 0 if tied else config.vocab_size * config.hidden_size
        return getattr(transformers, name)._from_config(config).num_parameters() + head


def read_both_ways(family, given):
    """A config with only the given keys must read like the whole one that `transformers` writes."""
    config = their_config(family, given)
    model = model_from_config({"model_type": family} | given)
    whole = model_from_config(json.loads(config.to_json_string(use_diff=False)))
    assert set(model.differences(whole)) <= {"priced_only", "rope_scaling"}
    return model, config


@pytest.mark.parametrize("family", FAMILIES)
def test_sizes_that_a_config_leaves_out_are_the_family_s_defaults(family):
    read_both_ways(family, NEEDED.get(family, {}))


@pytest.mark.parametrize("switched", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_config_gives_the_parameters_and_windows_of_transformers(family, switched):
    given = NEEDED.get(family, {}) | known_to(family, SMALL)
    if switched:
        defaults = defaults_of(family)
        given |= known_to(family, INTERLEAVED)
        given |= {key: not defaults[key] for key in SWITCHES if key in defaults}
    model, config = read_both_ways(family, given | HELD.get(family, {}))
    assert parameter_count(model) == their_count(config)
    if kinds := getattr(config, "layer_types", None):
        windowed = [kind in ("sliding_attention", "chunked_attention") for kind in kinds]
        assert [layer.window for layer in model.layer_specs] == [9 if w else None for w in windowed]


@pytest.mark.parametrize("family", FAMILIES)
def test_only_the_families_that_the_executor_computes_can_be_run(family):
    model = model_from_config({"model_type": family})
    dense = ("gpt2", "llama", "ministral", "mistral", "qwen2", "qwen3")
    if family in (*dense, "mixtral", "qwen2_moe", "qwen3_moe", "deepseek_v2"):
        model.check_runnable()
    else:
        with pytest.raises(InputError, match=f"{family}|leave mtp_layers out"):
            model.check_runnable()
