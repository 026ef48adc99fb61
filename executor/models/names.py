"""Every parameter of a model: its name and shape here, and where Hugging Face stores it."""

from collections.abc import Iterator
from typing import NamedTuple

from pipeloom.simulator.spec.models.model import Model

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


def qkv_sections(model: Model) -> tuple[int, ...]:
    return tuple(heads * model.head_dim for heads in (model.heads, model.kv_heads, model.kv_heads))


def up_sections(model: Model) -> tuple[int, ...]:
    return (model.ffn_hidden,) * (2 if model.gated_mlp else 1)


def stored_parameters(model: Model) -> dict[str, Stored]:
    """Return the whole model's parameters by name, in order."""
    theirs, root, layers = (
        (_LLAMA, "model.", "layers") if model.gated_mlp else (_GPT2, "transformer.", "h")
    )
    found = {}
    for layer, (module, sections, columns, has_bias) in _modules(model):
        ours = module if layer is None else f"layers.{layer}.{module}"
        prefix = root if layer is None else f"{root}{layers}.{layer}."
        # Only inline GPT-style models have qk norms, and those are never stored.
        names = theirs.get(module, (module,))
        rows = {
            prefix + name: count
            for name, count in zip(names, sections if len(names) > 1 else [sum(sections)])
        }
        weights = {f"{name}.weight": (count, *columns) for name, count in rows.items()}
        found[f"{ours}.weight"] = Stored(weights, theirs is _GPT2 and module.endswith("_proj"))
        if has_bias:
            biases = {f"{name}.bias": (count,) for name, count in rows.items()}
            found[f"{ours}.bias"] = Stored({**biases}, False)
    if not model.tied_embeddings:
        found["lm_head.weight"] = Stored({STORED_HEAD: (model.vocab, model.hidden)}, False)
    return found


class _Module(NamedTuple):
    name: str
    sections: tuple[int, ...]  # Of the weight's rows.
    columns: tuple[int, ...]  # Empty for a norm.
    has_bias: bool


def _modules(model: Model) -> Iterator[tuple[int | None, _Module]]:
    hidden = (model.hidden,)

    def norm(name: str) -> _Module:
        return _Module(name, hidden, (), not model.gated_mlp)

    yield None, _Module("embedding", (model.vocab,), hidden, False)
    if not model.gated_mlp:
        yield None, _Module("positions", (model.context,), hidden, False)
    head_norms = ("q_norm", "k_norm") if model.qk_norm else ()
    in_layer = [
        norm("attention_norm"),
        _Module("qkv_proj", qkv_sections(model), hidden, model.qkv_bias),
        *(_Module(name, (model.head_dim,), (), False) for name in head_norms),
        _Module("out_proj", hidden, qkv_sections(model)[:1], model.out_bias),
        norm("mlp_norm"),
        _Module("up_proj", up_sections(model), hidden, model.mlp_bias),
        _Module("down_proj", hidden, (model.ffn_hidden,), model.mlp_bias),
    ]
    for layer in range(model.layers):
        yield from ((layer, module) for module in in_layer)
    yield None, norm("final_norm")
