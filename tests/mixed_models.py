"""Models whose layers differ."""

from dataclasses import replace

from pipeloom.simulator import Scenario
from pipeloom.simulator.spec.resolver import resolve


def variants(model):
    """Return the model's layer, and one each with another MLP, window, and attention and norm."""
    layer = model.layer_specs[0]
    mlp = replace(layer.mlp, ffn_hidden=3 * model.ffn_hidden, gated=not layer.mlp.gated)
    rotary = layer.attention.rotary and replace(layer.attention.rotary, theta=50.0)
    attention = replace(layer.attention, kv_heads=model.heads, rotary=rotary, qk_norm=None)
    return [
        layer,
        replace(layer, mlp=mlp),
        replace(layer, window=3),
        replace(layer, attention=attention, norm=replace(layer.norm, kind="layer_norm")),
    ]


def mixed_setup(model, pattern, **keys):
    """`pattern` has each layer's index into `variants`."""
    setup = resolve(Scenario(model=model | {"layers": len(pattern)}, **keys))
    specs = variants(setup.model)
    return replace(setup, model=setup.model.with_layers(specs[index] for index in pattern))
