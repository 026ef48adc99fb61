"""Counts a model's parameters: all of them, or those that one tensor-parallel peer holds."""

from pipeloom.simulator.spec.models.model import Model


def parameter_count(model: Model) -> int:
    """Return the published count: a tied embedding once, and the vocabulary unpadded."""
    shared = vocab_parameters(model) if model.tied_embeddings else 0
    ends = embedding_parameters(model) + head_parameters(model) - shared
    return model.layers * layer_parameters(model) + ends


def layer_parameters(model: Model, tp: int = 1) -> int:
    sharded = layer_matrix_parameters(model)
    sharded += model.qkv_bias * qkv_width(model) + model.mlp_bias * up_width(model)
    biases = (model.out_bias + model.mlp_bias) * model.hidden
    return sharded // tp + biases + 2 * _norm_parameters(model) + 2 * model.qk_norm * model.head_dim


def layer_matrix_parameters(model: Model) -> int:
    widths = qkv_width(model) + model.heads * model.head_dim + up_width(model) + model.ffn_hidden
    return widths * model.hidden


def embedding_parameters(model: Model, tp: int = 1) -> int:
    positions = 0 if model.gated_mlp else model.context * model.hidden
    return vocab_parameters(model, tp) + positions


def head_parameters(model: Model, tp: int = 1) -> int:
    return vocab_parameters(model, tp) + _norm_parameters(model)


def vocab_parameters(model: Model, tp: int = 1) -> int:
    """Return the size of the embedding's matrix, which is the head's too."""
    return vocab_shard(model, tp) * model.hidden


def vocab_shard(model: Model, tp: int) -> int:
    """Return one peer's tokens, with the vocabulary padded to a multiple of `tp`."""
    return -(-model.vocab // tp)


def qkv_width(model: Model) -> int:
    return (model.heads + 2 * model.kv_heads) * model.head_dim


def up_width(model: Model) -> int:
    return model.ffn_hidden * (2 if model.gated_mlp else 1)


def _norm_parameters(model: Model) -> int:
    """RMSNorm has a gain; LayerNorm a bias too."""
    return model.hidden * (1 if model.gated_mlp else 2)
