"""Megatron flags without a scenario key: unsupported, irrelevant to the step, or unknown."""

import re
from difflib import get_close_matches

from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.formats.megatron_script import Flags

VOCAB_MULTIPLE = 128  # Megatron pads each tensor-parallel peer's vocabulary to a multiple of this.

# These change a step's time or memory in ways that the cost model does not know.
_UNPRICED = {
    "experts": "num-experts|expert-model-parallel-size|moe-.*",
    "context parallelism": "(hierarchical-)?context-parallel-sizes?",
    "8- and 4-bit training": "fp[48]-(format|param.*|hybrid|e4m3)",
    "FSDP": "use-(torch-fsdp2|megatron-fsdp|custom-fsdp)",
    "ZeRO beyond the optimizer": "zero-stage|deepspeed",
    "partly sharded optimizers": "num-distributed-optimizer-instances",
    "collectives split under their own matmul": "tp-comm-overlap",
    "latent attention": "multi-latent-attention|(q|kv)-lora-rank",
    "multi-token prediction": "mtp-num-layers",
    "hybrid or mixed layers": "hybrid-.*|is-hybrid-model|mamba-.*|heterogeneous-layers-.*"
    "|window-attn-skip-freq|decoder-(num-layers|seq-length)",
    "gated MLPs other than SwiGLU": "(quick-)?geglu",
    "offloading": "(optimizer-)?cpu-offload.*|fine-grained-activation-offloading",
    "16-bit gradients or Adam state": "grad-reduce-in-bf16|(main-(grads|params)|exp-avg.*)-dtype",
    "optimizers other than Adam": "optimizer",
    "partial recomputation": "recompute-modules|distribute-saved-activations",
    "deferred weight gradients": "defer-embedding-wgrad-compute|delay-wgrad-compute",
    "another order of axes": "use-tp-pp-dp-mapping",
}
# With these values, the features above are off.
_DISABLED = {
    "--context-parallel-size": ("1",),
    "--expert-model-parallel-size": ("1",),
    "--num-distributed-optimizer-instances": ("1",),
    "--num-experts": ("1",),
    "--mtp-num-layers": ("0",),
    "--cpu-offloading-num-layers": ("0",),
    "--optimizer": ("adam",),
    "--recompute-modules": ("core_attn",),
    **{
        f"--{state}-dtype": ("fp32",)
        for state in ("main-grads", "main-params", "exp-avg", "exp-avg-sq")
    },
}
# Data, learning rates, logs, checkpoints and the launcher's own options.
_IRRELEVANT = re.compile(
    r"--(no-)?((min-|decoupled-.*)?lr(-.*)?|adam-.*|.*weight-decay.*|clip-grad|init-method-.*|seed"
    r"|(train|valid|test|eval|exit|log|save|load|ckpt|profile|timing|wandb|tensorboard)(-.*)?"
    r"|.*(data|token|checkpoint|loss-scale|attention-mask|position-ids|rdzv|master).*"
    r"|split|(vocab|merge)-file|num-workers|mmap-bin-files|eod-mask-loss|finetune|hysteresis"
    r"|distributed-(backend|timeout-minutes)|manual-gc.*|override-opt.*|rampup-batch-size"
    r"|node-rank|max-restarts|standalone|tee|kill-on-bad-exit|container-.*|mpi|output|error"
    r"|apply-layernorm-1p|rotary-percent|calculate-per-token-loss|auto-detect-ckpt-format)"
)


def refuse_unpriced(flags: Flags) -> None:
    for name in flags.unread():
        if flags.peek(name) in _DISABLED.get(name, ()):
            continue
        for what, pattern in _UNPRICED.items():
            if re.fullmatch(pattern, name[2:]):
                raise InputError(
                    f"{name} changes the step, and Pipeloom cannot price {what}. "
                    "Remove the flag to price the run without it."
                )


def refuse_misspelt(flags: Flags) -> None:
    """Refuse a likely typo of a flag that the importer reads."""
    for name in filter(_is_unknown, flags.unread()):
        if nearest := get_close_matches(name, sorted(flags.asked), n=1, cutoff=0.93):
            raise InputError(f"unknown flag {name}. Did you mean {nearest[0]}?")


def notes_on_unread(flags: Flags) -> list[str]:
    unknown = [name for name in flags.unread() if _is_unknown(name)]
    harmless = [name for name in flags.unread() if not _is_unknown(name)]
    return [
        f"{opening}: {', '.join(names)}."
        for opening, names in (
            ("These flags have no bearing on a step's time or memory", harmless),
            ("Pipeloom does not know these flags, and priced the run without them", unknown),
        )
        if names
    ]


def _is_unknown(name: str) -> bool:
    return name not in _DISABLED and _IRRELEVANT.fullmatch(name) is None
