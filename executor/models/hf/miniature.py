"""A config cut down in width alone. It keeps every layer, and so whatever differs between them."""

from typing import Any

from pipeloom.executor.models.hf.config import Keys

_HIDDEN = ("hidden_size", "n_embd", "n_embed", "d_model")
_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads")
_KV_HEADS = ("num_key_value_heads", "num_kv_heads", "kv_n_heads")
_WIDTH_ENDINGS = (
    *("intermediate_size", "intermediate_size_mlp", "ffn_hidden_size", "ffn_dim", "n_inner", "dff"),
    *("_lora_rank", "word_embed_proj_dim", "chunk_size", "d_state", "state_size"),
)
_WIDTH = 16
_VOCAB = 64


def miniature_config(keys: Keys) -> Keys:
    """Two heads stay, each at its full size, since rotary settings depend on that."""
    heads = next((keys[key] for key in _HEADS if isinstance(keys.get(key), int)), 2)
    hidden = next((keys[key] for key in _HIDDEN if isinstance(keys.get(key), int)), 0)
    kept = min(heads, 2)
    # Where no head size is stated, it is this quotient.
    narrow = min(hidden, 4 * _WIDTH) if keys.get("head_dim") else hidden // heads * kept

    def shrunk(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {inner: shrunk(str(inner), each) for inner, each in value.items()}
        if isinstance(value, list):
            return [shrunk(key, each) for each in value]
        if type(value) is not int:
            return value
        if key in _HIDDEN or (key == "word_embed_proj_dim" and value == hidden):
            return narrow
        if key in _HEADS or key in _KV_HEADS:
            return kept if value == heads else 1
        if key.endswith(_WIDTH_ENDINGS):
            return min(value, _WIDTH)
        if key.startswith("vocab_size"):
            return min(value, _VOCAB)
        return min(value, _VOCAB - 1) if key.endswith("_token_id") else value

    return {key: shrunk(key, value) for key, value in keys.items()}
