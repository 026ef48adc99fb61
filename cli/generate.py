"""`pipeloom generate`."""

import json
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pipeloom.cli.flags import JsonFlag, takes_scenario
from pipeloom.cli.output import log, print_json
from pipeloom.cli.prompts import Transcript, read_prompts
from pipeloom.cli.scenario_input import ScenarioInput
from pipeloom.cli.streams import copy_of_stdout
from pipeloom.simulator import InputError
from pipeloom.simulator.base.wording import duration

if TYPE_CHECKING:
    from pipeloom.executor.inference.resolver import Resolved

_KEYS = (
    "model",
    "device",
    "pp",
    "tp",
    "dp",
    "layer_split",
    "micro_batch_size",
    "micro_batches",
    "dtype",
    "fp32_residual",
    "flash_attention",
    "compile",
    "scatter_gather",
)
_TEXT, _SAMPLING = "Text", "Sampling (greedy without any of the first three)"


def _option(panel: str, help_text: str, *names: str) -> Any:
    return typer.Option(*names, help=help_text, rich_help_panel=panel, show_default=False)


@takes_scenario("A scenario file or a saved plan, for its model and layout.", _KEYS)
def command(
    source: ScenarioInput,
    prompt: Annotated[list[str] | None, _option(_TEXT, "A prompt. Repeat it for more.")] = None,
    prompts_file: Annotated[
        Path | None, _option(_TEXT, "One prompt a line, or a .json or .jsonl file.")
    ] = None,
    chat: Annotated[
        bool, _option(_TEXT, "Give each prompt to the chat template, as a user's turn.", "--chat")
    ] = False,
    system: Annotated[str | None, _option(_TEXT, "With --chat: the system message.")] = None,
    max_new_tokens: Annotated[int | None, _option(_TEXT, "Per prompt. Default: 64.")] = None,
    ignore_end: Annotated[
        bool, _option(_TEXT, "Continue past the model's end token.", "--ignore-end")
    ] = False,
    stream: Annotated[bool, _option(_TEXT, "Print tokens as they are chosen.", "--stream")] = False,
    temperature: Annotated[float | None, _option(_SAMPLING, "Divides the logits.")] = None,
    top_k: Annotated[int | None, _option(_SAMPLING, "Keep this many likeliest tokens.")] = None,
    top_p: Annotated[
        float | None, _option(_SAMPLING, "Keep the likeliest tokens that add up to this.")
    ] = None,
    seed: Annotated[
        int, _option(_SAMPLING, "For sampling, and for a model without weights. Default: 0.")
    ] = 0,
    checkpoint: Annotated[
        Path | None, typer.Option(help="The --out of a run: use its model and latest weights.")
    ] = None,
    timeout: Annotated[
        float | None, typer.Option(help="Seconds without progress that end it. Default: 300.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Continue prompts on a pipeline, on this machine or under torchrun.

    By default the prompts are cut into one micro-batch per rank, of at most 16.
    """
    prompts = [*(prompt or ()), *(read_prompts(prompts_file) if prompts_file else ())]
    if not prompts:
        raise InputError("there are no prompts. Give --prompt TEXT or --prompts-file FILE.")
    # These import torch.
    from pipeloom.executor.inference.resolver import GenerateOptions, resolve_generation
    from pipeloom.executor.inference.sampling import Sampling

    sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    options = GenerateOptions.parse(
        {"prompts": prompts, "max_new_tokens": max_new_tokens, "sampling": Sampling.parse(sampling)}
        | {"ignore_end": ignore_end, "stream": stream, "checkpoint": checkpoint, "timeout": timeout}
        | {"chat": chat, "system": system}
    )
    _generate(resolve_generation(source.plan_or_scenario(), options), as_json)


def _generate(resolved: "Resolved", as_json: bool) -> None:
    from pipeloom.executor.inference.launcher import launch_generation
    from pipeloom.executor.launch import torchrun_rank

    config, tokenizer, notes = resolved
    rank, options, setup = torchrun_rank(), config.options, config.plan.setup
    for note in notes if not rank else ():
        log(f"Note: {note}")
    with ExitStack() as stack:
        out = sys.stdout
        if rank == 0:  # This process is about to be a rank, whose stdout goes to stderr.
            out = stack.enter_context(copy_of_stdout())
        ending = config.end_tokens, config.max_new_tokens
        shown = [f"{prompt}\n" if options.chat else prompt for prompt in options.prompts]
        transcript = Transcript(out, shown, tokenizer.decode, *ending)
        outcome = launch_generation(config, _log_token if as_json else transcript.add)
        if outcome is None:
            return
        (texts, token_ids, elapsed_ms), backend = outcome
        for number, tokens in enumerate(token_ids if not (as_json or options.stream) else ()):
            transcript.add(number, *tokens)
    count = sum(map(len, token_ids))
    tokens_per_s = 1e3 * count / elapsed_ms
    if not as_json:
        ranks = "1 rank" if setup.gpus == 1 else f"{setup.gpus} ranks over {backend}"
        log(
            f"{count:,} tokens in {duration(elapsed_ms)}, {tokens_per_s:,.1f} a second, on {ranks}."
        )
        return
    print_json(
        {
            "texts": texts,
            "token_ids": token_ids,
            "finish_reasons": [
                "end" if ids[-1] in config.end_tokens else "length" for ids in token_ids
            ],
            "prompt_tokens": [*map(len, config.prompts)],
            "elapsed_ms": elapsed_ms,
            "tokens_per_s": tokens_per_s,
            "backend": backend,
            "micro_batch_size": setup.micro_batch_size,
            "layer_split": list(config.plan.layer_split),
            "notes": notes,
        }
    )


def _log_token(number: int, token: int) -> None:
    """stdout is kept for the one JSON document."""
    print(json.dumps({"prompt": number, "token_id": token}), file=sys.stderr, flush=True)
