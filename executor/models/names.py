"""Every parameter of a model: its name and shape here, and where Hugging Face stores it."""

from itertools import cycle
from typing import NamedTuple

from pipeloom.executor.models.experts.names import (
    STORED_CHOICE_BIAS,
    expert_layer_names,
    has_choice_bias,
)
from pipeloom.simulator.spec.models.experts import ExpertMlp
from pipeloom.simulator.spec.models.model import Model
from pipeloom.simulator.spec.models.parameters import block_modules

_GPT2 = {
    "embedding": ("wte",),
    "positions": ("wpe",),
    "attention_norm": ("ln_1",),
    "qkv_proj": ("attn.c_attn",),
    "out_proj": ("attn.c_proj",),
    "mlp_norm": ("ln_2",),
    "up_proj": ("mlp.c_fc",),
    "down_proj": ("mlp.c_proj",),
    "final_norm": ("ln_f",),
}
_LLAMA = {
    "embedding": ("embed_tokens",),
    "attention_norm": ("input_layernorm",),
    "qkv_proj": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "q_proj": ("self_attn.q_proj",),
    "q_down_proj": ("self_attn.q_a_proj",),
    "q_latent_norm": ("self_attn.q_a_layernorm",),
    "q_up_proj": ("self_attn.q_b_proj",),
    "kv_down_proj": ("self_attn.kv_a_proj_with_mqa",),
    "kv_latent_norm": ("self_attn.kv_a_layernorm",),
    "kv_up_proj": ("self_attn.kv_b_proj",),
    "q_norm": ("self_attn.q_norm",),
    "k_norm": ("self_attn.k_norm",),
    "out_proj": ("self_attn.o_proj",),
    "mlp_norm": ("post_attention_layernorm",),
    "up_proj": ("mlp.gate_proj", "mlp.up_proj"),
    "down_proj": ("mlp.down_proj",),
    "final_norm": ("norm",),
}
STORED_HEAD = "lm_head.weight"


class Stored(NamedTuple):
    """The stored tensors that, joined along their rows, make one parameter."""

    shapes: dict[str, tuple[int, ...]]  # By stored name, before any transposing.
    transposed: bool  # GPT-2 stores a projection as [in, out].


def is_gpt2(model: Model) -> bool:
    """Say which family stores it: of those that we read, only GPT-2 has a table of positions."""
    return model.learned_positions


def stored_parameters(model: Model) -> dict[str, Stored]:
    """Return the whole model's parameters by name, in order."""
    theirs, root, layers = (
        (_GPT2, "transformer.", "h") if is_gpt2(model) else (_LLAMA, "model.", "layers")
    )
    with_experts = theirs | expert_layer_names(model)
    modules = [("", root, theirs, module) for module in block_modules(model, "embedding")]
    for index, layer in enumerate(model.layer_specs):
        prefixes = f"layers.{index}.", f"{root}{layers}.{index}."
        table = with_experts if isinstance(layer.mlp, ExpertMlp) else theirs
        modules += [(*prefixes, table, module) for module in block_modules(model, layer)]
    final_norm, head = block_modules(model, "head")
    modules.append(("", root, theirs, final_norm))
    if not model.tied_embeddings:
        modules.append(("", "", theirs, head))

    found = {}
    for our_prefix, prefix, table, module in modules:
        # Only inline GPT-style models have qk norms, and those are never stored.
        names = table.get(module.name, (module.name,))
        sections = module.sections if len(names) > module.copies else (module.rows,)
        rows = {prefix + name: count for name, count in zip(names, cycle(sections))}
        columns = () if module.kind == "norm" else (module.columns,)
        weights = {f"{name}.weight": (count, *columns) for name, count in rows.items()}
        ours = our_prefix + module.name
        found[f"{ours}.weight"] = Stored(weights, theirs is _GPT2 and ours.endswith("_proj"))
        if module.name == "expert_down_proj":  # Ours are [in, out], each below the last.
            turned = {key: shape[::-1] for key, shape in weights.items()}
            found[f"{ours}.weight"] = Stored(turned, True)
        if has_choice_bias(module, model):
            key = prefix + STORED_CHOICE_BIAS
            found[f"{ours}.choice_bias"] = Stored({key: (module.rows,)}, False)
        if module.bias:
            biases = {f"{name}.bias": (count,) for name, count in rows.items()}
            found[f"{ours}.bias"] = Stored({**biases}, False)
    return found
