"""Resolves the options into a `RunConfig`. Bad input is refused here, before any rank starts."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pipeloom.executor.checkpoints.checkpoint import Checkpoint, find_checkpoint
from pipeloom.executor.checkpoints.train_state import Progress, TrainingSettings, default_lr
from pipeloom.executor.data.batches import Dataset
from pipeloom.executor.data.corpus import ProgressBar, no_progress_bar
from pipeloom.executor.data.sources import listed
from pipeloom.executor.data.tokens import SeededTokens
from pipeloom.executor.launch import torchrun_rank
from pipeloom.executor.launch.local_device import (
    check_memory,
    local_device,
    plan_for_other_machines,
    plan_for_this_machine,
)
from pipeloom.executor.models import check_exportable, check_weights
from pipeloom.executor.models.hf import plan_any_model, transformers_model
from pipeloom.executor.models.pretrained import runnable_model
from pipeloom.executor.runtime.passes.own_settings import refuse_built_in_settings
from pipeloom.executor.training import resume
from pipeloom.executor.training.balancing import with_balance_weight
from pipeloom.executor.training.custom_stages import load_custom_stages
from pipeloom.executor.training.folders import check_folders
from pipeloom.executor.training.run_config import RunConfig
from pipeloom.executor.training.run_data import DATA_KEYS, resolve_data, with_data_options
from pipeloom.simulator.base.errors import InputError, UnpricedModelError
from pipeloom.simulator.engine.memory import peak_memory_gib
from pipeloom.simulator.plan.plan import Plan
from pipeloom.simulator.planning.planner import draft_of, make_plan
from pipeloom.simulator.planning.verify_memory import verify_gib
from pipeloom.simulator.results.run_folder import RunFolder
from pipeloom.simulator.spec.run_options import DEFAULT_REHEARSAL_STEPS, DEFAULT_STEPS, RunOptions
from pipeloom.simulator.spec.runnable import check_runnable
from pipeloom.simulator.spec.scenario import Scenario
from pipeloom.simulator.spec.setup import Setup
from pipeloom.simulator.spec.transformers_limits import (
    check_transformers_keys,
    runs_through_transformers,
)


def resolve_run(
    source: Scenario | Plan,
    options: RunOptions,
    bar: ProgressBar = no_progress_bar,
    elsewhere: bool = False,
) -> RunConfig:
    """`bar` shows how far the data has been tokenized.

    With `elsewhere`, the ranks will run on other machines, so this one's limits do not count.
    """
    options = resume.with_own_checkpoint(options)
    if options.rehearse:
        plan = source if isinstance(source, Plan) else make_plan(source)
        run = RunConfig(
            plan, options, TrainingSettings(), Progress(), options.steps or DEFAULT_REHEARSAL_STEPS
        )
    else:
        run = _resolve_with_model(source, options, bar, elsewhere)
    if not torchrun_rank():  # Rank 0 writes them, and may have begun by the time another looks.
        check_folders(run)
    return run


def source_to_resume(options: RunOptions, flags: Mapping[str, Any]) -> Scenario | Plan:
    """Return what `--resume` runs when no file or model is given: the earlier plan, with flags."""
    earlier = _resumed_folder(options).plan()
    return resume.changed_scenario(earlier, flags) if flags else earlier


def _resumed_folder(options: RunOptions) -> RunFolder:
    assert options.resume is not None
    return RunFolder(options.resume.expanduser())


def _resolve_with_model(
    source: Scenario | Plan, options: RunOptions, bar: ProgressBar, elsewhere: bool
) -> RunConfig:
    checkpoint = find_checkpoint(options.resume) if options.resume else None
    earlier = _resumed_folder(options).plan() if checkpoint else None
    if earlier and isinstance(source, Scenario):
        source = resume.completed_scenario(earlier, source)
    check_runnable(source.setup if isinstance(source, Plan) else source)
    plan = _plan(source, elsewhere)
    setup = plan.setup
    settings = _settings(options, checkpoint)
    if earlier and checkpoint:
        was_custom, is_custom = bool(checkpoint.settings.stages), bool(settings.stages)
        resume.check_same_model(earlier.setup, setup, was_custom, is_custom)
    custom_dataset, model = None, None
    if settings.stages:
        if setup.lora_rank:
            raise InputError(
                "lora_rank does not go with --stages. Add adapters in your build_stage, and "
                "freeze the rest there.",
                "lora_rank",
            )
        if not options.stages:
            resume.check_stages_lie_outside(settings.stages, _resumed_folder(options).path)
        refuse_built_in_settings(setup)
        custom_dataset = load_custom_stages(settings.stages, plan, None).dataset
    elif runs_through_transformers(setup):
        check_transformers_keys(setup)
        _check_memory(plan, options, elsewhere)  # Before anything is downloaded.
        model = transformers_model(plan, seed=settings.seed)
        settings = resume.with_model_digest(settings, model.digest(), setup)
    else:
        _check_built_in_model(plan, options)
        _check_memory(plan, options, elsewhere)
    if checkpoint is None:
        pretrained = model.is_pretrained if model else not settings.stages and check_weights(setup)
        lr = default_lr(setup.model, pretrained) if options.lr is None else options.lr
        settings = settings.model_copy(update={"lr": lr})
    built_in = None if model or settings.stages else setup.model
    settings = with_balance_weight(
        settings, options, built_in, is_seeded=not (checkpoint or pretrained)
    )
    data, settings = resolve_data(setup, settings, options, custom_dataset, bar)
    if model and settings.pack:
        model.check_packs()
    start = checkpoint.progress if checkpoint and not options.eval else Progress()
    last_step = _last_step(setup, options, start, custom_dataset or data.train)
    settings = _with_decay(settings, options, last_step)
    run = RunConfig(plan, options, settings, start, last_step, data, checkpoint, transformers=model)
    return replace(run, notes=(*_check_resumed(run, earlier), *(model.notes if model else ())))


def _plan(source: Scenario | Plan, elsewhere: bool) -> Plan:
    try:
        return plan_for_other_machines(source) if elsewhere else plan_for_this_machine(source)
    except UnpricedModelError:
        assert isinstance(source, Scenario)
    if elsewhere:
        return plan_any_model(source)
    on_this_machine = Scenario.parse({"device": local_device()} | source.to_dict())
    return plan_for_this_machine(plan_any_model(on_this_machine))


def _settings(options: RunOptions, checkpoint: Checkpoint | None) -> TrainingSettings:
    keys = TrainingSettings.model_fields.keys() - DATA_KEYS
    given = options.model_dump(include=keys, exclude_none=True)
    earlier = checkpoint.settings if checkpoint else TrainingSettings()
    return with_data_options(earlier, options).model_copy(update=given)


def _with_decay(
    settings: TrainingSettings, options: RunOptions, last_step: int
) -> TrainingSettings:
    if settings.lr_schedule == "constant":
        if options.decay_steps:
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


def _check_built_in_model(plan: Plan, options: RunOptions) -> None:
    setup = plan.setup
    if setup.model is None:
        raise InputError(
            "there is no model to run. Give one, such as --model tiny, or your own with --stages "
            "module:function; or check the plan's timing alone with --rehearse.",
            "model",
        )
    runnable_model(setup)
    if options.export:
        check_exportable(setup)


def _check_memory(plan: Plan, options: RunOptions, elsewhere: bool) -> None:
    setup = plan.setup
    if torchrun_rank() is None and not elsewhere:
        draft = draft_of(replace(plan, setup=replace(setup, costs=None)))
        weights_gib = (rank.resident_gib["weights"] for rank in draft.costs.ranks)
        per_pipeline_gib = sum(weights_gib if options.eval else peak_memory_gib(draft))
        copied = setup.model if options.verify else None
        copy_gib = verify_gib(plan.scenario, copied, setup.device) if copied else 0.0
        check_memory(setup, per_pipeline_gib * (setup.gpus // setup.pp) + copy_gib)


def _last_step(setup: Setup, options: RunOptions, start: Progress, dataset: Dataset | None) -> int:
    if options.eval and dataset is not None and not isinstance(dataset, SeededTokens):
        one_pass = -(-len(dataset) // setup.global_batch_size)
        return min(options.steps or one_pass, one_pass)
    if not start.step:
        return options.steps or DEFAULT_STEPS
    last_step = options.steps or _resumed_folder(options).record().steps
    may_be_done = options.export or options.auto_resume
    if last_step < start.step or (last_step == start.step and not may_be_done):
        raise InputError(
            f"{options.resume} is already at step {start.step}. --steps is the total to reach, so "
            f"give more than {start.step}.",
            "steps",
        )
    return last_step


def _check_resumed(run: RunConfig, earlier: Plan | None) -> list[str]:
    """Return notes on what the user has changed. Refuse a data file that has changed."""
    if earlier is None or run.checkpoint is None:
        return []
    before, settings = run.checkpoint.settings, run.settings
    same_file = run.options.data is None
    if same_file and settings.data_digest != before.data_digest:
        raise InputError(
            f"{listed(settings.data_files)} no longer gives the tokens that the earlier run "
            "trained on. To use it anyway, name it with --data.",
            "data",
        )
    notes = []
    if settings.raw_data and not run.options.raw_data:
        name = listed(settings.data_files)
        notes.append(f"{name} is read as plain text or raw tokens, as in the earlier run.")
    if run.options.eval:
        return notes
    return notes + resume.notes_on_changes(earlier.setup, run.plan.setup, before, settings)
