"""A config cut down in width alone. It keeps every layer, and so whatever differs between them."""

from collections.abc import Callable, Iterator
from typing import Any

from pipeloom.executor.models.hf.config import Keys

_HIDDEN = ("hidden_size", "n_embd", "n_embed", "d_model")
_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads")
_KV_HEADS = ("num_key_value_heads", "num_kv_heads", "kv_n_heads")
_WIDTH_ENDINGS = (
    *("intermediate_size", "intermediate_size_mlp", "ffn_hidden_size", "ffn_dim", "n_inner", "dff"),
    *("_lora_rank", "word_embed_proj_dim", "chunk_size", "d_state", "state_size"),
)
_STATE_HEADS = (
    "mamba_n_heads",
    "mamba_num_heads",
    "linear_num_key_heads",
    "linear_num_value_heads",
)
_WIDTH = 16
_VOCAB = 64


def miniature_configs(keys: Keys) -> Iterator[Keys]:
    """Yield the narrowest first. The second, for families that it does not suit, keeps the heads.

    A head keeps its size in both, since rotary settings depend on that.
    """
    heads = next((keys[key] for key in _HEADS if isinstance(keys.get(key), int)), 2)
    hidden = next((keys[key] for key in _HIDDEN if isinstance(keys.get(key), int)), 0)
    kept = min(heads, 2)
    is_free = keys.get("head_dim") not in (None, hidden // heads)
    narrow = min(hidden, 4 * _WIDTH) if is_free else hidden // heads * kept

    def with_few_heads(key: str, value: int) -> int:
        if key in _HIDDEN or (key == "word_embed_proj_dim" and value == hidden):
            return narrow
        if key in _HEADS or key in _KV_HEADS:
            return kept if value == heads else 1
        if key in _STATE_HEADS:
            return max(1, value * narrow // hidden)
        return 1 if key.endswith("n_groups") else _with_narrow_mlps(key, value)

    yield _mapped(with_few_heads, "", keys)
    yield _mapped(_with_narrow_mlps, "", keys)


def _with_narrow_mlps(key: str, value: int) -> int:
    if key.endswith(_WIDTH_ENDINGS):
        return min(value, _WIDTH)
    if key.startswith("vocab_size"):
        return min(value, _VOCAB)
    return min(value, _VOCAB - 1) if key.endswith("_token_id") else value


def _mapped(change: Callable[[str, int], int], key: str, value: Any) -> Any:
    if isinstance(value, dict):
        return {inner: _mapped(change, str(inner), each) for inner, each in value.items()}
    if isinstance(value, list):
        return [_mapped(change, key, each) for each in value]
    return change(key, value) if type(value) is int else value
