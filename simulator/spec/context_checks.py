"""Checks that a sequence and a model's heads can be split between context-parallel peers."""

from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.spec.models.model import Model
from pipeloom.simulator.spec.setup import Setup


def check_context_parallel(setup: Setup, model: Model) -> None:
    if setup.cp == 1:
        return
    _check_sequence(setup)
    if setup.cp_exchange == "all_to_all":
        _check_heads(setup, model)
    elif not setup.flash_attention:
        raise InputError(
            f"a ring of cp {setup.cp} merges the partial results of flash attention. Turn "
            "flash_attention on, or use cp_exchange: all_to_all.",
            "flash_attention",
        )


def _check_sequence(setup: Setup) -> None:
    cp, tp, seq_len = setup.cp, setup.tp, setup.seq_len
    if seq_len % (2 * cp):
        raise InputError(
            f"each GPU holds two pieces of a sequence, but 2 × cp {cp} = {2 * cp} does not "
            f"divide seq_len {seq_len}.",
            "cp",
        )
    if setup.sequence_parallel and seq_len % (tp * cp):
        raise InputError(
            f"sequence_parallel needs tp {tp} × cp {cp} = {tp * cp} to divide seq_len {seq_len}.",
            "seq_len",
        )


def _check_heads(setup: Setup, model: Model) -> None:
    cp, tp = setup.cp, setup.tp
    for layer in model.layer_specs.distinct:
        for name in ("heads", "kv_heads"):
            if (count := getattr(layer.attention, name)) % (tp * cp):
                raise InputError(
                    f"cp_exchange: all_to_all gives each GPU whole heads, but tp {tp} × cp {cp} = "
                    f"{tp * cp} does not divide the model's {name}, {count}. Lower tp or cp, or "
                    "use cp_exchange: ring.",
                    "cp",
                )
