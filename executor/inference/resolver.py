"""Resolves the input of `pipeloom generate`. Bad input is refused here, before any rank starts."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from pipeloom.executor.inference.prompts import check_prompts, encode_prompts
from pipeloom.executor.inference.sampling import Sampling
from pipeloom.executor.inference.stages import find_run_checkpoint
from pipeloom.executor.launch import torchrun_rank
from pipeloom.executor.launch.local_device import (
    check_memory,
    local_device,
    plan_for_this_machine,
)
from pipeloom.executor.launch.task import STALL_TIMEOUT_S
from pipeloom.executor.models import Tokenizer, check_weights, find_tokenizer
from pipeloom.executor.models.chat_template import ChatTemplate
from pipeloom.executor.models.pretrained import runnable_model, source_of
from pipeloom.executor.models.tokenizer import BYTES
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.schema import Count, Schema
from pipeloom.simulator.inference.costs import rank_memory
from pipeloom.simulator.inference.stages import (
    TRAINING_KEYS,
    changed_training_keys,
    plan_inference,
    resolve_inference,
)
from pipeloom.simulator.plan.plan import Plan
from pipeloom.simulator.results.run_folder import RunFolder, is_run_folder
from pipeloom.simulator.spec.models.lookup import model_origin
from pipeloom.simulator.spec.models.model import Model
from pipeloom.simulator.spec.run_options import Timeout
from pipeloom.simulator.spec.scenario import Scenario
from pipeloom.simulator.spec.setup import DEFAULT_SEQ_LEN, Setup
from pipeloom.simulator.spec.transformers_limits import MTP_NOTE

_DEFAULT_NEW_TOKENS = 64
_MAX_DEFAULT_MICRO_BATCH = 16


class GenerateOptions(Schema):
    """The command's own flags."""

    prompts: tuple[str, ...]
    chat: bool = False
    system: str | None = None
    max_new_tokens: Count | None = None
    sampling: Sampling = Sampling()
    ignore_end: bool = False
    checkpoint: Path | None = None
    stream: bool = False
    timeout: Timeout = STALL_TIMEOUT_S


class GenerateConfig(NamedTuple):
    """What every rank is given."""

    plan: Plan
    options: GenerateOptions
    prompts: list[list[int]]
    max_new_tokens: int
    end_tokens: frozenset[int]


class Resolved(NamedTuple):
    config: GenerateConfig
    tokenizer: Tokenizer
    notes: list[str]


def resolve_generation(source: Scenario | Plan, options: GenerateOptions) -> Resolved:
    notes: list[str] = []
    if isinstance(source, Scenario) and not options.checkpoint and _names_a_run(source):
        options = options.model_copy(update={"checkpoint": Path(str(source.model))})
        source = source.replace(model=None)
    trained = _trained_plan(options.checkpoint) if options.checkpoint else None
    if isinstance(source, Plan):
        source = plan_for_this_machine(source)
        setup, new_tokens = source.setup, options.max_new_tokens or _DEFAULT_NEW_TOKENS
    else:
        setup = _resolve(source, trained, notes)
        new_tokens = options.max_new_tokens or source.new_tokens or _DEFAULT_NEW_TOKENS
    model = runnable_model(setup)
    if MTP_NOTE in (model.notes or ()):
        notes.append(MTP_NOTE)
    if trained is not None:
        _check_same_model(model, runnable_model(trained.setup))
    tokenizer = find_tokenizer(setup)
    prompts, end_tokens = _encoded(setup, tokenizer, options)
    check_prompts(prompts, new_tokens, model)

    lengths, per_replica = [*map(len, prompts)], -(-len(prompts) // setup.dp)
    if isinstance(source, Plan):
        plan = source
    else:
        if "micro_batch_size" not in source.model_fields_set:
            size = min(-(-per_replica // setup.pp), _MAX_DEFAULT_MICRO_BATCH)
            setup = replace(setup, micro_batch_size=size)
        typical = sum(lengths) // len(lengths)
        plan = plan_inference(replace(setup, prompt_len=typical, new_tokens=new_tokens))
    if torchrun_rank() is None:
        _check_memory(plan, per_replica, max(lengths), new_tokens)
    if trained is None and not check_weights(setup):
        notes.append("This model has no weights of its own, so it gets seeded random ones.")
    elif trained is None and tokenizer.name == BYTES:
        notes.append("This model has no tokenizer.json, so each byte is a token.")
    ends = frozenset() if options.ignore_end else end_tokens
    return Resolved(GenerateConfig(plan, options, prompts, new_tokens, ends), tokenizer, notes)


def _encoded(
    setup: Setup, tokenizer: Tokenizer, options: GenerateOptions
) -> tuple[list[list[int]], frozenset[int]]:
    """Return the prompts' tokens, and those that end an answer."""
    if not options.chat:
        if options.system is not None:
            raise InputError("--system needs --chat.", "system")
        return encode_prompts(options.prompts, tokenizer.encode), tokenizer.end_tokens
    template = ChatTemplate(source_of(setup))
    prompts = encode_prompts(
        options.prompts, partial(template.prompt_tokens, system=options.system)
    )
    return prompts, tokenizer.end_tokens | template.end_tokens


def _names_a_run(scenario: Scenario) -> bool:
    name = scenario.model
    return isinstance(name, str) and model_origin(name) == "folder" and is_run_folder(name)


def _trained_plan(run_folder: Path) -> Plan:
    find_run_checkpoint(run_folder)
    return RunFolder(run_folder.expanduser()).plan()


def _resolve(scenario: Scenario, trained: Plan | None, notes: list[str]) -> Setup:
    """Of a training scenario, only the model and the layout are used."""
    model = None
    if scenario.model is None:
        if trained is None:
            raise InputError("there is no model. Give --model or --checkpoint.", "model")
        scenario, model = scenario.replace(model=trained.scenario.model), trained.setup.model
    elif not isinstance(scenario.model, str):
        model = scenario.model.complete(scenario.seq_len or DEFAULT_SEQ_LEN)
    if scenario.mode == "training":
        unused = changed_training_keys(scenario)
        unused += ["global_batch_size"] if scenario.global_batch_size else []
        if isinstance(scenario.layer_split, tuple) and unused:
            unused += ["layer_split"] if len(scenario.layer_split) != scenario.pp else []
        if unused:
            notes.append(f"Only training uses {', '.join(unused)}.")
        scenario = scenario.replace(**dict.fromkeys((*TRAINING_KEYS, *unused)))
    if "device" not in scenario.model_fields_set:
        scenario = scenario.replace(device=local_device())
    lengthless = scenario.replace(mode="inference", prompt_len=None, new_tokens=None)
    return resolve_inference(lengthless, model)


def _check_same_model(model: Model, trained: Model) -> None:
    if keys := trained.differences(model):
        value, given = trained.model_dump().get(keys[0]), model.model_dump().get(keys[0])
        raise InputError(
            f"the checkpoint's model has {keys[0]} {value}, but this one has {given}. Leave the "
            "model out to use the checkpoint's.",
            "model",
        )


def _check_memory(plan: Plan, prompts: int, longest: int, new_tokens: int) -> None:
    setup = plan.setup
    size = min(setup.micro_batch_size, prompts)
    in_flight = min(setup.micro_batches, -(-prompts // size)) if setup.pp > 1 else 1
    at_most = replace(
        setup,
        micro_batch_size=size,
        micro_batches=in_flight,
        prompt_len=longest,
        new_tokens=new_tokens,
    )
    pipeline_gib = sum(sum(rank_memory(at_most, stage)) for stage in plan.stages)
    check_memory(
        setup,
        pipeline_gib * (setup.gpus // setup.pp),
        "Lower --micro-batch-size, --micro-batches, --max-new-tokens or the model's size",
    )
