"""Sizes for a model that the simulator cannot price, so that it can still be planned and run."""

from pipeloom.executor.models.hf.config import build_model, config_at
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.spec.models.model import InlineModel, Model

_DEFAULT_CONTEXT = 2048


def stand_in_model(name: str) -> Model:
    """Return a Llama with the model's depth, width, vocabulary and number of parameters."""
    keys = config_at(name)
    model_type = keys["model_type"]
    try:
        whole = build_model(keys, flash_attention=False)
        vocab, layers = whole.get_input_embeddings().num_embeddings, whole.config.num_hidden_layers
        hidden = whole.config.hidden_size
    except Exception as error:  # Each class fails in its own way.
        raise InputError(
            f"model: transformers cannot build model_type '{model_type}' as a list of layers: "
            f"{error}",
            "model",
        ) from None
    tied = bool(getattr(whole.config, "tie_word_embeddings", False))
    per_layer = (whole.num_parameters() - (2 - tied) * vocab * hidden) // layers
    heads = getattr(whole.config, "num_attention_heads", None)
    note = (
        f"model_type '{model_type}' cannot be priced. The layer split and the prediction are for "
        "a Llama of its size."
    )
    sizes = {
        "layers": layers,
        "hidden": hidden,
        "heads": heads if isinstance(heads, int) and hidden % heads == 0 else 1,
        "vocab": vocab,
        "gated_mlp": True,
        "ffn_hidden": max(1, (per_layer - 4 * hidden**2) // (3 * hidden)),
        "tied_embeddings": tied,
        "priced_only": [f"model_type: {model_type}"],
        "notes": [note],
    }
    context = getattr(whole.config, "max_position_embeddings", None) or 0
    return InlineModel.parse(sizes).complete(context if context > 0 else _DEFAULT_CONTEXT)
