"""What torch's pipelining sets itself, and what torchtitan 0.4 cannot run beyond that."""

import re
from collections.abc import Iterator

from pipeloom.simulator.base.wording import setting
from pipeloom.simulator.spec.models.model import Model
from pipeloom.simulator.spec.models.mtp import without_mtp
from pipeloom.simulator.spec.models.torchtitan_flavors import (
    LONGEST_SEQUENCE,
    beyond_llama,
    flavor_of,
)
from pipeloom.simulator.spec.setup import Setup

_BLACKWELL = re.compile(r"b[123]00", re.IGNORECASE)


def pipelining_switches(setup: Setup) -> Iterator[tuple[str, object, str]]:
    if setup.pp > 1:
        yield "p2p_overlap", True, "never waits for a send"
    if setup.tp > 1 and setup.costs is None:
        if setup.tp_overlap != "pipelined":
            yield "tp_overlap", "none", "reduces an input gradient after the weight gradient"
        if setup.pp > 1 and not setup.sequence_parallel:
            yield "scatter_gather", False, "sends a whole activation from every peer"


def switches(setup: Setup) -> Iterator[tuple[str, object, str]]:
    yield from pipelining_switches(setup)
    yield "flash_attention", True, "has only fused attention"
    if setup.dp * setup.cp > 1:
        yield "dp_overlap", True, "always overlaps FSDP's collectives"
        if setup.zero == 1:
            yield "zero", 2, "shards the optimizer only through FSDP"


def obstacles(setup: Setup) -> Iterator[str]:
    if setup.model is None:
        yield "torchtitan needs a model. Set model, or export the job order alone to torch-csv."
        return
    yield from _model_obstacles(setup, setup.model)
    yield from _layout_obstacles(setup, setup.model)
    unwritten = {
        "lora_rank": setup.lora_rank,
        "recompute": isinstance(setup.recompute, tuple),
        "recompute_layers": setup.recompute_layers is not None,
        "ep_overlap": setup.ep_overlap,
        "fp32_residual": setup.fp32_residual,
        "dtype": setup.dtype == "fp16",
    }
    for key in filter(unwritten.get, unwritten):
        named = setting(key, getattr(setup, key))
        remedy = "Set recompute to none, selective or full." if "recompute" in key else "Remove it."
        yield f"the torchtitan export has no setting for {named}. {remedy}"
    if setup.fp8 and not _BLACKWELL.search(setup.device.name):
        yield (
            f"torchtitan runs fp8 only as MXFP8, which needs a B200 or later, not "
            f"{setup.device.name}."
        )
    if setup.tp > 1 and setup.tp_overlap == "pipelined":
        if not setup.sequence_parallel:
            yield "torchtitan runs tp_overlap: pipelined only with sequence_parallel. Turn it on."
        if setup.fp8:
            yield "torchtitan runs tp_overlap: pipelined only on 16-bit matmuls, so not with fp8."


def _model_obstacles(setup: Setup, model: Model) -> Iterator[str]:
    flavor = flavor_of(without_mtp(model))
    if flavor is None and (keys := beyond_llama(model)):
        yield (
            "torchtitan builds Llama-style models, and its own sizes of Qwen3 and DeepSeek. This "
            f"one differs from Llama in {', '.join(keys)}. Export its job order to torch-csv."
        )
    if model.mtp_layers:
        yield (
            "the torchtitan export leaves out mtp_layers, which torchtitan cannot pipeline. Give "
            "a config.json whose num_nextn_predict_layers is 0."
        )
    if model.dropout:
        yield "torchtitan's models have no dropout. Set the model's dropout to 0."
    if model.tied_embeddings and setup.pp > 1:
        yield "torchtitan cannot pipeline a model with tied_embeddings. Use pp: 1."
    if flavor and flavor[0] != "llama3" and setup.seq_len > (most := LONGEST_SEQUENCE[flavor[0]]):
        yield f"torchtitan's {flavor[0]} takes a seq_len of at most {most}."


def _layout_obstacles(setup: Setup, model: Model) -> Iterator[str]:
    if model.experts and ((setup.expert_tp or setup.tp) > 1 or setup.ep % setup.tp):
        yield (
            "torchtitan keeps each expert whole, and spreads the experts over the tp peers at "
            "least. Use expert_tp: 1, and an ep that is a multiple of tp."
        )
    if setup.zero == 0 and (setup.cp > 1 or setup.ep > setup.tp):
        key = "cp" if setup.cp > 1 else "ep"
        yield f"torchtitan shards the weights over the GPUs of {key}. Use zero: 2 or 3."
