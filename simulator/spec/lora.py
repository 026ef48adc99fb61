"""LoRA's keys, and the adapters that they put on a layer's matrices."""

import re
from typing import NamedTuple

from pipeloom.simulator.spec.models.layers import LayerSpec
from pipeloom.simulator.spec.models.model import Model
from pipeloom.simulator.spec.models.modules import Module

LORA_KEYS = ("lora_rank", "lora_alpha", "lora_dropout", "lora_targets")
_EVERY_LAYER = ("all", "all-linear")  # The second is `peft`'s word.
_NAME = re.compile(r"\w+(\.\w+)*")

# What `transformers` calls a matrix that it keeps whole, with the module around it where two
# matrices share a name.
_WHOLE = {
    "qkv_proj": "qkv_proj query_key_value c_attn Wqkv",
    "out_proj": "o_proj out_proj dense attn.c_proj",
    "up_proj": "gate_up_proj up_proj dense_h_to_4h c_fc fc1 fc_in",
    "down_proj": "down_proj dense_4h_to_h mlp.c_proj fc2 fc_out",
    "q_proj": "q_proj",
    "q_down_proj": "q_a_proj",
    "q_up_proj": "q_b_proj",
    "kv_down_proj": "kv_a_proj_with_mqa",
    "kv_up_proj": "kv_b_proj",
}
# Most families keep these matrices in sections, each with an adapter of its own.
_SECTIONS = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "up_proj": ("gate_proj", "up_proj")}
_KEEPS_WHOLE = {
    "qkv_proj": {
        *("bloom", "codegen", "dbrx", "falcon", "gpt2", "gpt_bigcode", "gpt_neox", "mpt"),
        *("gpt_neox_japanese", "persimmon", "phi3", "phi4_multimodal"),
    },
    "up_proj": {"glm", "glm4", "glm4v_text", "phi3", "phi4_multimodal"},
}


class Lora(NamedTuple):
    rank: int
    targets: tuple[str, ...] | None  # None for every linear layer.
    drops: bool


class Adapter(NamedTuple):
    """Two matrices, of rank × `inputs` and of `outputs` × rank."""

    inputs: int
    outputs: int


def read_lora_targets(value: object) -> tuple[str, ...] | None:
    """Read a list of names, or one text with commas."""
    if value is None:
        return None
    names = re.split(r"[\s,]+", value.strip("[] ,")) if isinstance(value, str) else value
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise ValueError("should be names of linear layers, such as q_proj,v_proj")
    if len(names) == 1 and names[0].lower() in _EVERY_LAYER:
        return None
    if not names or not all(map(_NAME.fullmatch, names)):
        raise ValueError("should be all, or names of linear layers, such as q_proj,v_proj")
    return tuple(sorted(set(names)))


def layer_adapters(model: Model, layer: LayerSpec, lora: Lora) -> dict[str, list[Adapter]]:
    """Return a layer's adapters by their matrix. Routers and routed experts get none."""
    found = {
        module.name: [
            Adapter(module.columns, outputs)
            for names, outputs in _linear_layers(model, module)
            if lora.targets is None or any(_names(t, name) for t in lora.targets for name in names)
        ]
        for module in layer.modules(model.hidden)
    }
    return {name: adapters for name, adapters in found.items() if adapters}


def adapter_parameters(model: Model, layer: LayerSpec, lora: Lora) -> int:
    adapters = layer_adapters(model, layer, lora).values()
    return lora.rank * sum(each.inputs + each.outputs for own in adapters for each in own)


def unknown_targets(model: Model, lora: Lora) -> list[str]:
    """Name the targets that stand for no matrix which the cost model knows."""
    return [
        target
        for target in lora.targets or ()
        if not any(
            layer_adapters(model, layer, lora._replace(targets=(target,)))
            for layer in model.layer_specs.distinct
        )
    ]


def _linear_layers(model: Model, module: Module) -> list[tuple[list[str], int]]:
    """Return the layers of `transformers` that make up a matrix: their names and their rows."""
    name = module.name
    if name not in _WHOLE:
        return []
    if len(module.sections) == 1 or _model_type(model) in _KEEPS_WHOLE[name]:
        is_gated = name == "up_proj" and len(module.sections) > 1
        return [(["gate_up_proj"] if is_gated else _WHOLE[name].split(), module.rows)]
    return [([own], rows) for own, rows in zip(_SECTIONS[name], module.sections)]


def _names(target: str, name: str) -> bool:
    """A target may have more of the module's path than the name, or less."""
    return f".{target}".endswith(f".{name}") or name.endswith(f".{target}")


def _model_type(model: Model) -> str:
    stated = (each.partition(": ")[2] for each in model.priced_only if "model_type: " in each)
    return next(stated, "gpt2" if model.learned_positions else "llama")
