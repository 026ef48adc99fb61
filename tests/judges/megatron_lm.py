"""Says what Megatron-LM's own parser, validation and schedule make of command lines.

Reads a JSON list of {"arguments", "environment"}, and prints one answer for each.
"""

import argparse
import contextlib
import enum
import io
import json
import os
import sys
from types import SimpleNamespace
from unittest import mock

from tests.peers import load_peers

_USERS_OWN = "--mock-data --tokenizer-type NullTokenizer --train-iters 1 --lr 1e-4 --eval-iters 0"


def pretend_to_have_gpus():
    """An H100 and a recent Transformer Engine, of which the validation asks only the versions."""
    import torch
    from megatron.core import utils
    from megatron.core.models.common.embeddings import rope_utils
    from megatron.core.transformer.moe import moe_utils
    from packaging.version import Version

    torch.cuda.get_device_capability = lambda *_: (9, 0)
    torch.cuda.get_device_properties = lambda *_: SimpleNamespace(major=9, minor=0)
    utils.get_te_version = lambda: Version("2.19.0")
    for module in (rope_utils, moe_utils):
        for name, value in vars(module).items():
            if name.startswith("fused_") and value is None:
                setattr(module, name, mock.Mock())


def reuse_parser():
    """Building it takes half a second."""
    from megatron.training import arguments

    parser = arguments.add_megatron_arguments(argparse.ArgumentParser(allow_abbrev=False))
    arguments.add_megatron_arguments = lambda _: parser


def stage_layers(config):
    from megatron.core.transformer.enums import LayerType

    if (layout := config.pipeline_model_parallel_layout) is None:
        return [config.num_layers]
    return [stage.count(LayerType.decoder) for chunk in zip(*layout.layout) for stage in chunk]


def job_lists(args, config):
    """Return each rank's forwards and backwards, in the order of Megatron's table and warm-up."""
    from megatron.core.pipeline_parallel import schedules

    pp, chunks = config.pipeline_model_parallel_size, config.virtual_pipeline_model_parallel_size
    count = args.global_batch_size // (args.micro_batch_size * args.data_parallel_size)
    group = config.microbatch_group_size_per_vp_stage
    table = schedules.get_schedule_table(count, chunks or 1, group)
    for rank in range(pp):
        link = mock.Mock(virtual_pipeline_model_parallel_size=chunks)
        link.pp_group.size.return_value, link.pp_group.rank.return_value = pp, rank
        *_, warm_up, _ = schedules.get_pp_rank_microbatches(
            count, chunks or 1, group, p2p_communicator=link
        )
        stages = range(rank, pp * (chunks or 1), pp)
        jobs = [f"{stages[chunk]}F{batch}" for batch, chunk in table]
        for done, (batch, chunk) in enumerate(table):
            jobs.insert(warm_up + 2 * done + 1, f"{stages[-1 - chunk]}B{batch}")
        yield jobs


def understood(arguments):
    from megatron.core.tokenizers.utils.build_tokenizer import vocab_size_with_padding
    from megatron.training import arguments as parser

    sys.argv = ["pretrain_gpt.py", *arguments, *_USERS_OWN.split()]
    args = parser.parse_args()
    parser.validate_args(args, {})
    config = parser.core_transformer_config_from_args(args)
    return (
        vars(args)
        | vars(config)
        | {
            "padded_vocab": vocab_size_with_padding(
                args.vocab_size,
                args.make_vocab_size_divisible_by,
                args.tensor_model_parallel_size,
                False,
            ),
            "layer_split": stage_layers(config),
            "jobs": list(job_lists(args, config)),
        }
    )


def answer(question):
    said = io.StringIO()
    try:
        with (
            mock.patch.dict(os.environ, question["environment"]),
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(said),
        ):
            return understood(question["arguments"])
    except (Exception, SystemExit) as error:
        return {"error": f"{error!r} {said.getvalue()[-200:]}"}


def plain(value):
    return value.name if isinstance(value, enum.Enum) else str(value)


if __name__ == "__main__":
    load_peers()
    pretend_to_have_gpus()
    reuse_parser()
    print(json.dumps([answer(question) for question in json.load(sys.stdin)], default=plain))
