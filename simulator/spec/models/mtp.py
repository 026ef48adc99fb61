"""DeepSeek-V3's multi-token prediction: modules that each predict one token further ahead.

They belong to the head's block. Only training runs them, and published counts leave them out.
"""

from pipeloom.simulator.spec.models.model import Model
from pipeloom.simulator.spec.models.modules import Module, column_parallel


def mtp_modules(model: Model) -> list[Module]:
    """Return the weights of all the modules. They share the model's embedding and head."""
    if not model.mtp_layers:
        return []
    hidden, norm = model.hidden, model.norm
    return model.mtp_layers * [
        norm.module("mtp_embedding_norm", hidden),
        norm.module("mtp_hidden_norm", hidden),
        column_parallel("mtp_proj", 2 * hidden, (hidden,), False),
        *model.layer_specs[-1].modules(hidden),
        norm.module("mtp_final_norm", hidden),
    ]


def without_mtp(model: Model) -> Model:
    return model.model_copy(update={"mtp_layers": None}) if model.mtp_layers else model
