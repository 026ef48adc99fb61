"""The training, evaluation and rehearsal loops of one rank. Rank 0 writes the run's folder."""

import shlex
import signal
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch.distributed as dist

from pipeloom.executor.checkpoints.checkpoint import verify_checkpoint
from pipeloom.executor.checkpoints.saver import Saver
from pipeloom.executor.comm.agreement import check_same_plan
from pipeloom.executor.launch import World
from pipeloom.executor.runtime.recording import Recording
from pipeloom.executor.runtime.rehearsal import Rehearsal
from pipeloom.executor.training.exporting import export_run
from pipeloom.executor.training.folders import share_locks
from pipeloom.executor.training.metrics import metrics_writer, throughput
from pipeloom.executor.training.optimizer_state import training_state
from pipeloom.executor.training.outcome import Metrics, Outcome, Started, diverged
from pipeloom.executor.training.run_config import RunConfig
from pipeloom.executor.training.summary import summarize
from pipeloom.executor.training.trainer import Evaluator, Trainer
from pipeloom.executor.training.validation import validate_if_due
from pipeloom.simulator.base.errors import RunError, StoppedError
from pipeloom.simulator.engine.timeline import Timeline
from pipeloom.simulator.results.run_folder import RunRecord
from pipeloom.simulator.spec.mesh import AXES
from pipeloom.simulator.spec.run_options import CommonOptions

_MAY_DIFFER_BY_NODE = {"timeout", "no_profile", "keep_checkpoints"}
_MAX_TIMELINES = 20
_MAX_RECORDED_JOBS = 200_000
_CHECKPOINTS_KEPT = 2
_MAX_CONSECUTIVE_SKIPS = 30  # More than dynamic loss scaling needs to settle.


def run_on_rank(world: World, run: RunConfig) -> Outcome:
    """Only rank 0's outcome is complete."""
    _check_ranks_agree(run)
    loops = {"training": _train, "evaluation": _evaluate, "rehearsal": _rehearse}
    # Only after a collective, which shows that the run's own lock is still held.
    with share_locks(run.options):
        if run.checkpoint:
            world.begin_phase("verifying the checkpoint", open_ended=True)
            verify_checkpoint(run.checkpoint)
        return loops[run.options.kind](world, run)


def _train(world: World, run: RunConfig) -> Outcome:
    trainer = Trainer(world, run)
    trainable = trainer.count_trainable()
    verification = trainer.verify() if run.options.verify else None
    if verification and not verification.passed:
        return Outcome(str(world.backend), [], {}, verification, trainable)
    metrics: list[Metrics] = []
    recordings: deque[tuple[int, Recording]] = deque(maxlen=_timelines_kept(run))

    def after_step(step: int, step_ms: float) -> Metrics:
        if step in run.timed_steps:  # Before validation records its own passes.
            recordings.append((step, trainer.pipeline.recording))
        return throughput(run, step_ms) | validate_if_due(trainer, step)

    world.stop.signal_after(run.start.step)  # From here on, a signal waits for a step's end.
    saver, failure = _saver(world, run), None
    with saver or nullcontext():
        for step, row in _steps(world, run, "training", trainer.step, after_step):
            metrics.append(row)
            if failure := _divergence(metrics):
                break
            if saver:
                _save_if_due(world, run, saver, trainer, step)
            if (number := world.stop.signal_after(step)) and step < run.last_step:
                if saver:
                    _save_last(world, saver, trainer, is_started=_is_periodic(run, step))
                raise _stopped(run, number, step)
    world.begin_phase("collecting the timelines", open_ended=True)
    timelines = {step: trainer.pipeline.timeline(recording) for step, recording in recordings}
    by_replica = _gather_replicas(world, run, timelines)
    load = trainer.expert_load.shares if trainer.expert_load else None
    backend = str(world.backend)
    outcome = Outcome(backend, metrics, by_replica, verification, trainable, load, failure)
    if failure:  # The folder keeps the result and the timelines.
        if world.rank == 0:
            summarize(run, outcome)
        dist.barrier()
        raise RunError(failure)
    if run.options.export:
        export_run(world, run, trainer.optimizer.weights())
    return outcome


def _evaluate(world: World, run: RunConfig) -> Outcome:
    steps = _steps(world, run, "evaluating", Evaluator(world, run).step)
    return Outcome(str(world.backend), [row for _, row in steps], {})


def _rehearse(world: World, run: RunConfig) -> Outcome:
    rehearsal = Rehearsal(run.plan, timeout_s=world.group_timeout_s)
    world.activity = lambda: rehearsal.activity
    timelines: deque[tuple[int, list[Timeline]]] = deque(maxlen=_timelines_kept(run))

    def rehearse_step(step: int) -> Metrics:
        timeline = rehearsal.step()
        if step in run.timed_steps:
            timelines.append((step, [timeline]))
        return {"step_ms": timeline.step_ms}

    metrics = [row for _, row in _steps(world, run, "rehearsing", rehearse_step)]
    return Outcome(str(world.backend), metrics, dict(timelines))


def _steps(
    world: World,
    run: RunConfig,
    verb: str,
    take_step: Callable[[int], Metrics],
    after_step: Callable[[int, float], Metrics] = lambda step, step_ms: {},
) -> Iterator[tuple[int, Metrics]]:
    """Run the steps, and report each one's metrics. `after_step` adds some, and is not timed."""
    dist.barrier()  # An earlier run's folder is touched only once no rank can refuse this run.
    folder = run.folder if world.rank == 0 and run.steps else None
    if folder:
        settings = run.settings.model_dump(mode="json") if not run.options.rehearse else {}
        record = RunRecord(kind=run.options.kind, steps=run.last_step, settings=settings)
        folder.begin(record, run.plan, run.start.step if run.continues_in_place else None)
    write_metrics = metrics_writer(run) if folder else None
    dist.barrier()  # So that the first step's time does not include that.
    if world.rank == 0:
        world.report(Started(str(world.backend), world.backend.reason))
    for step in run.steps:
        world.begin_phase(f"{verb} step {step}")
        start_s = time.perf_counter()
        measured = take_step(step)
        step_ms = 1000 * (time.perf_counter() - start_s)
        row = {"step": step, "step_ms": step_ms} | measured | after_step(step, step_ms)
        if write_metrics:
            write_metrics(row)
        if world.rank == 0:
            world.report(row)
        yield step, row


def _stopped(run: RunConfig, number: int, step: int) -> StoppedError:
    folder = shlex.quote(str(run.options.folder))
    return StoppedError(
        f"stopped by {signal.Signals(number).name} after step {step} of {run.last_step}, which is "
        f"saved. To go on: --resume {folder} --out {folder}",
        number,
    )


def _saver(world: World, run: RunConfig) -> Saver | None:
    if not (run.folder and run.saves):
        return None
    keep = run.options.keep_checkpoints or _CHECKPOINTS_KEPT
    return Saver(run.folder, run.settings, keep, world.group_timeout_s)


def _is_periodic(run: RunConfig, step: int) -> bool:
    every = run.options.checkpoint_every
    return every is not None and step % every == 0


def _save_if_due(world: World, run: RunConfig, saver: Saver, trainer: Trainer, step: int) -> None:
    saver.check()
    if step == run.last_step:
        _save_last(world, saver, trainer, is_started=False)
    elif _is_periodic(run, step):
        world.begin_phase(f"saving the checkpoint of step {step}", open_ended=True)
        saver.start(training_state(trainer.optimizer), trainer.progress)
        dist.barrier()  # So that the next step's time does not include another rank's copying.


def _save_last(world: World, saver: Saver, trainer: Trainer, is_started: bool) -> None:
    """No step follows, so the state needs no copy."""
    world.begin_phase(f"saving the checkpoint of step {trainer.progress.step}", open_ended=True)
    if is_started:
        saver.wait()
    else:
        saver.save(training_state(trainer.optimizer), trainer.progress)


def _divergence(metrics: list[Metrics]) -> str | None:
    latest = metrics[-_MAX_CONSECUTIVE_SKIPS:]
    if sum(row["grad_norm"] is None for row in latest) == _MAX_CONSECUTIVE_SKIPS:
        return diverged(latest[0]["step"])
    return None


def _timelines_kept(run: RunConfig) -> int:
    jobs = run.plan.setup.dp * sum(map(len, run.plan.jobs))
    return max(1, min(_MAX_TIMELINES, _MAX_RECORDED_JOBS // jobs))


def _gather_replicas(
    world: World, run: RunConfig, timelines: dict[int, Timeline]
) -> dict[int, list[Timeline]]:
    first_ranks = run.mesh.group("dp", 0)  # The first rank of each replica.
    gathered: list[Any] = [None] * world.size
    own = timelines if world.rank in first_ranks else None
    dist.gather_object(own, gathered if world.rank == 0 else None)
    if world.rank != 0:
        return {}
    return {step: [gathered[rank][step] for rank in first_ranks] for step in timelines}


def _check_ranks_agree(run: RunConfig) -> None:
    """Under torchrun, each rank has read its own node's files and flags."""
    plan, options = run.plan, run.options
    if options.rehearse:
        one_pipeline: dict[str, Any] = {axis: 1 for axis in AXES if axis != "pp"}
        plan = replace(plan, setup=replace(plan.setup, **one_pipeline))
    resolved = run.settings.model_dump(exclude={"data", "val_data", "stages"}) | {
        "the validation data": run.data.val_digest,
        "steps": run.last_step,
        "checkpoint": run.start,
        "the checkpoint's checksum": run.checkpoint and run.checkpoint.manifest.sha256,
        "out": bool(options.folder),
        "export": bool(options.export),
    }
    given = options.model_dump(include=CommonOptions.model_fields.keys() - _MAY_DIFFER_BY_NODE)
    check_same_plan(plan, given | resolved)
