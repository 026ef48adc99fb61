"""From a request to a run. All that can be refused is refused here, before any rank starts."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pipeloom.executor.launch import torchrun_rank
from pipeloom.executor.launch.local_device import check_memory, plan_for_this_machine
from pipeloom.executor.models import check_exportable, check_weights, find_tokenizer
from pipeloom.executor.models.pretrained import runnable_model
from pipeloom.executor.training import resume as resuming
from pipeloom.executor.training.batches import Dataset
from pipeloom.executor.training.checkpoint import Checkpoint, find_checkpoint
from pipeloom.executor.training.folders import check_folders
from pipeloom.executor.training.own_stages import load_own_stages
from pipeloom.executor.training.request import Request
from pipeloom.executor.training.run import Run
from pipeloom.executor.training.settings import Progress, Settings, default_lr
from pipeloom.executor.training.tokens import SeededTokens, TokenWindows, open_tokens
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.engine.memory import peak_memory_gib
from pipeloom.simulator.plan.plan import Plan
from pipeloom.simulator.planning.planner import draft_of, make_plan
from pipeloom.simulator.results.run_folder import RunFolder
from pipeloom.simulator.spec.scenario import Scenario
from pipeloom.simulator.spec.setup import Setup

_STEPS = 10
_REHEARSED_STEPS = 5
_BYTE_VOCAB = 256


def prepare(source: Scenario | Plan, request: Request) -> Run:
    if (source.setup if isinstance(source, Plan) else source).mode != "training":
        raise InputError("`run` takes a training plan. For inference, use `generate`.", "mode")
    if request.rehearse:
        plan = source if isinstance(source, Plan) else make_plan(source)
        run = Run(plan, request, Settings(), Progress(), request.steps or _REHEARSED_STEPS)
    else:
        run = _with_model(source, request)
    if not torchrun_rank():  # Rank 0 writes them, and may have begun by the time another looks.
        check_folders(run)
    return run


def source_to_resume(request: Request, flags: Mapping[str, Any]) -> Scenario | Plan:
    """Return what to run when flags alone, without a model, come with `--resume`."""
    earlier = _earlier(request).plan()
    return resuming.changed_scenario(earlier, flags) if flags else earlier


def _earlier(request: Request) -> RunFolder:
    assert request.resume is not None
    return RunFolder(request.resume.expanduser())


def _with_model(source: Scenario | Plan, request: Request) -> Run:
    checkpoint = find_checkpoint(request.resume) if request.resume else None
    earlier = _earlier(request).plan() if checkpoint else None
    if earlier and isinstance(source, Scenario):
        source = resuming.completed_scenario(earlier, source)
    plan = plan_for_this_machine(source)
    setup = plan.setup
    settings = _settings(request, checkpoint)
    if earlier and checkpoint:
        had_own_stages, has_own = bool(checkpoint.settings.stages), bool(settings.stages)
        resuming.check_same_model(earlier.setup, setup, had_own_stages, has_own)
    own_data = None
    if settings.stages:
        if not request.stages:
            resuming.check_stages_lie_outside(settings.stages, _earlier(request).path)
        own_data = load_own_stages(settings.stages, plan, None).dataset
    else:
        _check_built_in_model(plan, request)
    if checkpoint is None:
        pretrained = not settings.stages and check_weights(setup)
        lr = default_lr(setup.model, pretrained) if request.lr is None else request.lr
        settings = settings.model_copy(update={"lr": lr})
    if own_data is not None and request.data:
        raise InputError("--data does not go with stages that bring their own dataset.", "data")
    tokens = _tokens(setup, settings, request) if own_data is None else None
    digest = tokens.digest if isinstance(tokens, TokenWindows) else None
    start = checkpoint.progress if checkpoint and not request.eval else Progress()
    last_step = _last_step(setup, request, start, own_data or tokens)
    settings = _with_decay(settings.model_copy(update={"data_digest": digest}), request, last_step)
    run = Run(plan, request, settings, start, last_step, tokens, checkpoint)
    return replace(run, notes=tuple(_check_resumed(run, earlier)))


def _settings(request: Request, checkpoint: Checkpoint | None) -> Settings:
    given = request.model_dump(include=set(Settings.model_fields), exclude_none=True)
    if request.data:
        given["data"] = str(request.data.expanduser().absolute())
    return (checkpoint.settings if checkpoint else Settings()).model_copy(update=given)


def _with_decay(settings: Settings, request: Request, last_step: int) -> Settings:
    if settings.lr_schedule == "constant":
        if request.decay_steps:
            raise InputError("--decay-steps needs --lr-schedule linear or cosine.", "decay_steps")
        return settings.model_copy(update={"decay_steps": None})
    decay_steps = settings.decay_steps or last_step
    if settings.warmup_steps >= decay_steps:
        raise InputError(
            f"--warmup-steps {settings.warmup_steps} leaves no step for the decay, which ends at "
            f"step {decay_steps}. Raise --decay-steps.",
            "warmup_steps",
        )
    return settings.model_copy(update={"decay_steps": decay_steps})


def _check_built_in_model(plan: Plan, request: Request) -> None:
    setup = plan.setup
    if setup.model is None:
        raise InputError(
            "there is no model to run. Give one, such as --model tiny, or your own with --stages "
            "module:function; or check the plan's timing alone with --rehearse.",
            "model",
        )
    runnable_model(setup)
    if request.export:
        check_exportable(setup)
    if torchrun_rank() is None:
        draft = draft_of(replace(plan, setup=replace(setup, costs=None)))
        weights_gib = (rank.resident_gib["weights"] for rank in draft.costs.ranks)
        per_pipeline_gib = sum(weights_gib if request.eval else peak_memory_gib(draft))
        check_memory(setup, per_pipeline_gib * setup.tp * setup.dp)


def _tokens(setup: Setup, settings: Settings, request: Request) -> Dataset:
    vocab = setup.model.vocab if setup.model else _BYTE_VOCAB
    if settings.data is None:
        return SeededTokens(settings.seed, vocab, setup.seq_len)
    windows = open_tokens(
        Path(settings.data),
        vocab,
        setup.seq_len,
        lambda: find_tokenizer(setup).encode if setup.model else lambda text: list(text.encode()),
    )
    if len(windows.tokens) <= setup.seq_len and not request.eval:
        raise InputError(
            f"{settings.data} has {len(windows.tokens)} tokens, and one sequence needs "
            f"{setup.seq_len + 1}. Give more text, or lower seq_len.",
            "data",
        )
    return windows


def _last_step(setup: Setup, request: Request, start: Progress, dataset: Dataset | None) -> int:
    if request.eval and dataset is not None and not isinstance(dataset, SeededTokens):
        one_pass = -(-len(dataset) // setup.global_batch_size)
        return min(request.steps or one_pass, one_pass)
    if not start.step:
        return request.steps or _STEPS
    last_step = request.steps or _earlier(request).record().steps
    if last_step < start.step or (last_step == start.step and not request.export):
        raise InputError(
            f"{request.resume} is already at step {start.step}. --steps is the total to reach, so "
            f"give more than {start.step}.",
            "steps",
        )
    return last_step


def _check_resumed(run: Run, earlier: Plan | None) -> list[str]:
    """Return notes on what the user has changed. What changed behind their back is refused."""
    if earlier is None or run.checkpoint is None:
        return []
    before, settings = run.checkpoint.settings, run.settings
    same_file = run.request.data is None
    if same_file and settings.data_digest != before.data_digest:
        raise InputError(
            f"{settings.data} no longer gives the tokens that the earlier run trained on. To go on "
            "with it anyway, name it with --data.",
            "data",
        )
    if run.request.eval:
        return []
    return resuming.notes_on_changes(earlier.setup, run.plan.setup, before, settings)
