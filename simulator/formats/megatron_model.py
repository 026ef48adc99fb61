"""The architecture that Megatron's flags describe."""

import re
from typing import Any

from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.formats.megatron_flags import VOCAB_MULTIPLE, refuse_misspelt
from pipeloom.simulator.formats.megatron_script import Flags
from pipeloom.simulator.spec.framework_limits import MEGATRON_ROPE_SCALING

_DEFAULT_DROPOUT = 0.1
_TOKENIZER_VOCABS = {
    "GPT2BPETokenizer": 50_257,
    "Llama2Tokenizer": 32_000,
    "Llama3Tokenizer": 128_256,
}


def read_model(flags: Flags, tp: int) -> dict[str, Any]:
    """Return the keys of an inline model."""
    hidden, gated = required_count(flags, "--hidden-size"), flags.has("--swiglu")
    biased = not flags.has("--disable-bias-linear")
    grouped = flags.has("--group-query-attention")
    return {
        "layers": required_count(flags, "--num-layers", "--encoder-num-layers"),
        "hidden": hidden,
        "heads": required_count(flags, "--num-attention-heads"),
        # Without the switch, Megatron does not read the number of groups.
        "kv_heads": (flags.count("--num-query-groups") or 1) if grouped else None,
        "head_dim": flags.count("--kv-channels"),
        "ffn_hidden": flags.count("--ffn-hidden-size") or (hidden // 24 * 64 if gated else None),
        "vocab": _vocab(flags, tp),
        "gated_mlp": gated,
        "tied_embeddings": not flags.has("--untie-embeddings-and-output-weights"),
        "context": flags.count("--max-position-embeddings"),
        "qkv_bias": flags.has("--add-qkv-bias") or biased,
        "out_bias": biased,
        "mlp_bias": biased,
        "qk_norm": flags.has("--qk-layernorm"),
        "norm_eps": flags.amount("--norm-epsilon", 1e-5),
        "sliding_window": _window(flags),
        "dropout": _dropout(flags),
        **_positions(flags, gated),
    }


def required_count(flags: Flags, *names: str) -> int:
    for name in names:
        if count := flags.count(name):
            return count
    refuse_misspelt(flags)
    raise InputError(f"{names[0]} is missing from the Megatron flags.")


def _vocab(flags: Flags, tp: int) -> int:
    if padded := flags.count("--padded-vocab-size"):
        return padded
    vocab = flags.count("--vocab-size") or _tokenizer_vocab(flags)
    multiple = flags.count("--make-vocab-size-divisible-by")
    step = tp * (multiple or VOCAB_MULTIPLE)
    padded = -(-vocab // step) * step
    if padded < vocab + tp:  # No more than Pipeloom pads by itself.
        return vocab
    if multiple is None:
        flags.notes.append(f"The vocabulary is priced at {vocab:,}; Megatron pads to {padded:,}.")
    return padded if multiple else vocab


def _tokenizer_vocab(flags: Flags) -> int:
    implied = "GPT2BPETokenizer" if flags.peek("--merge-file") else ""
    tokenizer = flags.peek("--tokenizer-type") or implied
    if tokenizer not in _TOKENIZER_VOCABS:
        refuse_misspelt(flags)
        raise InputError("the flags leave the vocabulary to the tokenizer. Add --vocab-size.")
    vocab = _TOKENIZER_VOCABS[tokenizer]
    flags.notes.append(f"There is no --vocab-size, so it is taken as {tokenizer}'s {vocab:,}.")
    return vocab


def _window(flags: Flags) -> int | None:
    window = flags.text("--window-size")
    if window is None:
        return None
    if not (causal := re.fullmatch(r"\(?([0-9]{1,9}),_?0\)?", window)):
        raise InputError(f"--window-size {window[:40]} cannot be priced. Give one like 4095,0.")
    return int(causal[1]) + 1


def _dropout(flags: Flags) -> float:
    rates = {flags.amount(f"--{at}-dropout", _DEFAULT_DROPOUT) for at in ("attention", "hidden")}
    if len(rates) > 1:
        flags.notes.append(f"Attention and hidden dropout are both priced at {max(rates):g}.")
    return max(rates)


def _positions(flags: Flags, gated: bool) -> dict[str, Any]:
    """Pipeloom has two styles of layer, and `--swiglu` picks one. Say so if the flags mix them."""
    rms = flags.choice("--normalization", "LayerNorm", "RMSNorm") == "RMSNorm"
    rotary = flags.text("--position-embedding-type") in ("rope", "yarn")
    rotary |= flags.has("--use-rotary-position-embeddings")
    if (rms, rotary) != (gated, gated):
        style = "RMSNorm and rotary" if gated else "LayerNorm and learned"
        cause = "With" if gated else "Without"
        flags.notes.append(f"{cause} --swiglu, layers are priced with {style} positions.")
    keys: dict[str, Any] = {"rope_theta": flags.amount("--rotary-base", 10_000.0)}
    if flags.has("--use-rope-scaling"):
        factor = flags.amount("--rope-scaling-factor", 8.0)
        keys["rope_scaling"] = {"factor": factor, **MEGATRON_ROPE_SCALING}
    return keys
