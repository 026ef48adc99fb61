"""What `pipeloom generate` does. All that can be refused is refused before any rank starts."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import Field

from pipeloom.executor.inference.pipeline import Generation, InferencePipeline
from pipeloom.executor.inference.prompts import check_prompts, encode_prompts
from pipeloom.executor.inference.sampling import Sampling
from pipeloom.executor.inference.stages import find_run_checkpoint
from pipeloom.executor.launch import World, launch, torchrun_rank
from pipeloom.executor.launch.local_device import (
    check_memory,
    is_cpu,
    local_device,
    plan_for_this_machine,
)
from pipeloom.executor.launch.task import STALL_TIMEOUT_S
from pipeloom.executor.models import Tokenizer, check_weights, find_tokenizer
from pipeloom.executor.models.pretrained import runnable_model
from pipeloom.executor.models.tokenizer import BYTES
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.schema import AS_NUMBER, Count, Schema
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
from pipeloom.simulator.spec.scenario import Scenario
from pipeloom.simulator.spec.setup import DEFAULT_SEQ_LEN, Setup

_NEW_TOKENS = 64
_LARGEST_DEFAULT_SIZE = 16


class Request(Schema):
    """The command's own flags."""

    prompts: tuple[str, ...]
    max_new_tokens: Count | None = None
    sampling: Sampling = Sampling()
    ignore_end: bool = False
    checkpoint: Path | None = None
    stream: bool = False
    timeout: Annotated[float, Field(ge=1, le=1e6), AS_NUMBER] = STALL_TIMEOUT_S


class Work(NamedTuple):
    """What every rank is given."""

    plan: Plan
    request: Request
    prompts: list[list[int]]
    max_new_tokens: int
    end_tokens: frozenset[int]


class Prepared(NamedTuple):
    work: Work
    tokenizer: Tokenizer
    notes: list[str]


def prepare(source: Scenario | Plan, request: Request) -> Prepared:
    notes: list[str] = []
    if isinstance(source, Scenario) and not request.checkpoint and _names_a_run(source):
        request = request.model_copy(update={"checkpoint": Path(str(source.model))})
        source = source.replace(model=None)
    trained = _trained(request.checkpoint) if request.checkpoint else None
    if isinstance(source, Plan):
        source = plan_for_this_machine(source)
        setup, new_tokens = source.setup, request.max_new_tokens or _NEW_TOKENS
    else:
        setup = _resolve(source, trained, notes)
        new_tokens = request.max_new_tokens or source.new_tokens or _NEW_TOKENS
    model = runnable_model(setup)
    if trained is not None:
        _check_same_model(model, runnable_model(trained.setup))
    tokenizer = find_tokenizer(setup)
    prompts = encode_prompts(request.prompts, tokenizer)
    check_prompts(prompts, new_tokens, model)

    lengths, per_replica = [*map(len, prompts)], -(-len(prompts) // setup.dp)
    if isinstance(source, Plan):
        plan = source
    else:
        if "micro_batch_size" not in source.model_fields_set:
            size = min(-(-per_replica // setup.pp), _LARGEST_DEFAULT_SIZE)
            setup = replace(setup, micro_batch_size=size)
        typical = sum(lengths) // len(lengths)
        plan = plan_inference(replace(setup, prompt_len=typical, new_tokens=new_tokens))
    if torchrun_rank() is None:
        _check_memory(plan, per_replica, max(lengths), new_tokens)
    if trained is None and not check_weights(setup):
        notes.append("This model has no weights of its own, so it gets seeded random ones.")
    elif trained is None and tokenizer.name == BYTES:
        notes.append("This model has no tokenizer.json, so each byte is a token.")
    ends = frozenset() if request.ignore_end else tokenizer.end_tokens
    return Prepared(Work(plan, request, prompts, new_tokens, ends), tokenizer, notes)


def execute(work: Work, on_token: Callable[[int, int], None]) -> tuple[Generation, str] | None:
    """Return the result and the backend, or None on the ranks of torchrun that do not answer."""
    setup = work.plan.setup
    return launch(
        _generate_on_rank,
        (work,),
        mesh=setup.mesh,
        timeout_s=work.request.timeout,
        cpu_only=is_cpu(setup.device),
        on_event=lambda event: on_token(*event),
    )


def _generate_on_rank(world: World, work: Work) -> tuple[Generation, str]:
    request = work.request
    world.doing("loading the model", open_ended=True)
    pipeline = InferencePipeline(
        work.plan,
        checkpoint=request.checkpoint,
        device=world.device,
        seed=request.sampling.seed,
        timeout_s=world.group_timeout_s,
    )
    world.activity = lambda: pipeline.activity
    world.doing("generating")
    generation = pipeline.generate(
        work.prompts,
        work.max_new_tokens,
        **dict(request.sampling),
        end_tokens=work.end_tokens,
        on_token=(lambda *event: world.report(event)) if request.stream else None,
    )
    return generation, str(world.backend)


def _names_a_run(scenario: Scenario) -> bool:
    name = scenario.model
    return isinstance(name, str) and model_origin(name) == "folder" and is_run_folder(name)


def _trained(run_folder: Path) -> Plan:
    find_run_checkpoint(run_folder)
    return RunFolder(run_folder.expanduser()).plan()


def _resolve(scenario: Scenario, trained: Plan | None, notes: list[str]) -> Setup:
    """A training scenario gives its model and its layout."""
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
    for key, value in trained.model_dump(exclude={"dropout"}).items():
        if (given := model.model_dump()[key]) != value:
            raise InputError(
                f"the checkpoint's model has {key} {value}, but this one has {given}. Leave the "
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
        pipeline_gib * setup.tp * setup.dp,
        "Lower --micro-batch-size, --micro-batches, --max-new-tokens or the model's size",
    )
