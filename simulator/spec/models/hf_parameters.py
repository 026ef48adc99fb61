"""Counts the small weights of a Hugging Face family that no inline key describes."""

from pipeloom.simulator.spec.models.experts import ExpertMlp
from pipeloom.simulator.spec.models.hf_layers import Traits
from pipeloom.simulator.spec.models.layers import Sublayer
from pipeloom.simulator.spec.models.model import Model


def extra_parameters(model: Model, traits: Traits) -> int:
    """Return what `transformers` builds beyond the weights that the model's keys describe."""
    hidden, head_dim = model.hidden, model.head_dim
    extra = hidden * (2 * traits.embedding_norm + traits.position_offset)
    extra += model.vocab * traits.head_bias
    if (width := traits.embedding_width or hidden) != hidden:  # It is projected in, and out.
        matrices = 1 if model.tied_embeddings else 2
        extra += matrices * model.vocab * (width - hidden) + 2 * width * hidden
    norms = 1  # The final one.
    for layer, count in model.layer_specs.counts():
        around = (*layer.norms_around("attention"), *layer.norms_around("mlp"))
        norms += count * sum(map(len, around))
        extra += count * _extra_in_mlp(layer.mlp, hidden, traits)
    if traits.norm_weights:
        described = 2 if model.norm.kind == "layer_norm" else 1
        extra += norms * hidden * ((traits.norm_weights == "gain") - described)
    if model.qk_norm and traits.qk_norm_weights:
        vectors = {"none": 0, "gain_and_bias": 4, "gain_per_head": model.heads + model.kv_heads}
        extra += model.layers * head_dim * (vectors[traits.qk_norm_weights] - 2)
    if traits.index_heads and (dim := traits.index_head_dim):
        queries = (model.q_latent or hidden) * traits.index_heads * dim
        indexers = model.layers - traits.indexer_types[: model.layers].count("shared")
        extra += indexers * (queries + hidden * (dim + traits.index_heads) + 2 * dim)
    return extra


def _extra_in_mlp(mlp: Sublayer, hidden: int, traits: Traits) -> int:
    extra = traits.activation_weights
    if isinstance(mlp, ExpertMlp):
        extra += mlp.experts * traits.router_bias
    dense = mlp.shared if isinstance(mlp, ExpertMlp) else mlp
    if dense and traits.dense_mlp_bias:
        extra += sum(module.rows for module in dense.modules(hidden))
    return extra
