"""Checks that a layout can hold a model's experts."""

from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.spec.models.experts import ExpertMlp
from pipeloom.simulator.spec.models.model import Model
from pipeloom.simulator.spec.setup import Setup

_EXPERT_KEYS = ("ep", "expert_tp", "ep_overlap", "expert_imbalance")


def check_experts(setup: Setup, model: Model) -> None:
    """This comes before any use of the mesh, which an impossible `ep` leaves undefined."""
    specs = [layer.mlp for layer in model.layer_specs.distinct if isinstance(layer.mlp, ExpertMlp)]
    if not specs:
        for key in setup.changed(_EXPERT_KEYS):
            raise InputError(f"{key} applies to experts, and this model has none. Remove it.", key)
    for spec in specs:
        _check_sharding(setup, spec)
        _check_regrouping(setup)
        _check_imbalance(setup, spec)


def _check_regrouping(setup: Setup) -> None:
    expert_tp = setup.expert_tp or setup.tp
    gpus, group = setup.tp * setup.cp * setup.dp, setup.ep * expert_tp
    if gpus % group:
        raise InputError(
            f"ep {setup.ep} × expert_tp {expert_tp} = {group} does not divide a pipeline rank's "
            f"GPUs: tp {setup.tp} × cp {setup.cp} × dp {setup.dp} = {gpus}.{_hint(setup)}",
            "ep" if setup.ep > 1 else "expert_tp",
        )


def _check_sharding(setup: Setup, spec: ExpertMlp) -> None:
    if spec.experts % setup.ep:
        raise InputError(f"ep {setup.ep} does not divide the model's {spec.experts} experts.", "ep")
    expert_tp = setup.expert_tp or setup.tp
    if spec.ffn_hidden % expert_tp:
        raise InputError(
            f"expert_tp {expert_tp} does not divide the model's expert_ffn_hidden, "
            f"{spec.ffn_hidden}.{_hint(setup)}",
            "expert_tp",
        )


def _hint(setup: Setup) -> str:
    follows = setup.expert_tp is None and setup.tp > 1
    return " expert_tp follows tp unless it is set." if follows else ""


def _check_imbalance(setup: Setup, spec: ExpertMlp) -> None:
    """At worst, every token of the group chooses as many of one GPU's experts as it can."""
    chosen = min(spec.experts_per_token, spec.experts // setup.ep)
    most = setup.ep * chosen / spec.experts_per_token
    if setup.expert_imbalance > most:
        raise InputError(
            f"expert_imbalance {setup.expert_imbalance:g} is above what is possible, {most:g}: "
            f"ep {setup.ep} × {chosen} of a token's experts on one GPU ÷ "
            f"{spec.experts_per_token} experts_per_token.",
            "expert_imbalance",
        )
