"""A finished run's measurements, beside what was predicted."""

import math
import os
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import median
from typing import Any

from pipeloom.executor.training.balancing import load_summary
from pipeloom.executor.training.metrics import throughput
from pipeloom.executor.training.outcome import Metrics, Outcome, diverged
from pipeloom.executor.training.run_config import RunConfig
from pipeloom.simulator.analysis.differences import differences
from pipeloom.simulator.engine.timeline import Timeline
from pipeloom.simulator.plan.plan import Plan
from pipeloom.simulator.planning.drafts import draft_jobs
from pipeloom.simulator.results.result import simulate, simulate_draft
from pipeloom.simulator.results.run_folder import median_timeline

_FINAL_SKIPS_THAT_FAIL = 3  # A run that ends with this many skipped updates has diverged.
_MAX_EXPONENT = 700  # `math.exp` overflows a little above it.


@dataclass(frozen=True)
class Summary:
    run: RunConfig
    outcome: Outcome

    @cached_property
    def predicted(self) -> Timeline:
        plan = self.run.plan
        return _forwards_only(plan) if self.run.options.eval else simulate(plan).timeline

    @cached_property
    def measured(self) -> Timeline | None:
        return median_timeline(self.outcome.timelines)

    @property
    def measured_step_ms(self) -> float | None:
        if self.measured:
            return self.measured.step_ms
        rows = [row for row in self.outcome.metrics if row["step"] in self.run.timed_steps]
        times_ms = [row["step_ms"] or 0.0 for row in rows or self.outcome.metrics]
        return median(times_ms) if times_ms else None

    @cached_property
    def skipped_steps(self) -> list[int]:
        rows = self.outcome.metrics
        return [int(row["step"] or 0) for row in rows if row.get("grad_norm", 0) is None]

    @property
    def error(self) -> str | None:
        """Why the run counts as failed, although every rank finished."""
        if self.outcome.failure:
            return self.outcome.failure
        verification = self.outcome.verification
        if verification and not verification.passed:
            return (
                f"verification failed: max_grad_error is {verification.max_grad_error:.3g}, above "
                f"the tolerance of {verification.tolerance:g}. The largest difference is in "
                f"{verification.parameter}. Nothing was trained."
            )
        final = self.run.steps[-_FINAL_SKIPS_THAT_FAIL:]
        expects_skips = self.run.plan.setup.dtype == "fp16"
        if final and set(final) <= set(self.skipped_steps) and not expects_skips:
            return diverged(final[0])
        return None

    @property
    def notes(self) -> list[str]:
        run, options = self.run, self.run.options
        notes = list(run.notes)
        if options.rehearse:
            notes.append("Nothing was trained: each job slept for its predicted time.")
        elif run.settings.stages and run.plan.setup.model is None:
            notes.append("The prediction comes from the scenario's costs, 1 ms a job unless given.")
        if (run.plan.setup.slow_ranks or run.plan.setup.slow_links) and not options.rehearse:
            notes.append("slow_ranks and slow_links slow only the prediction, and a rehearsal.")
        if not options.rehearse:
            notes += run.plan.setup.pricing_notes
        if skipped := self.skipped_steps:
            notes.append(
                f"{len(skipped)} of {len(self.outcome.metrics)} updates were skipped for a "
                f"non-finite gradient, the first at step {skipped[0]}."
            )
        if options.eval and (options.steps or 0) > run.last_step:
            notes.append(f"The data ended after {run.last_step} of {options.steps} steps.")
        if options.resume and options.kind == "training" and not (run.folder or options.export):
            notes.append(f"These steps were not saved. Add --out {options.resume} to keep them.")
        return notes

    def to_dict(self) -> dict[str, Any]:
        """Return what `pipeloom run --json` prints."""
        run, measured, predicted = self.run, self.measured, self.predicted
        trains = run.options.kind == "training"

        def column(key: str) -> list[float | None]:
            return [row[key] for row in self.outcome.metrics if key in row]

        document = {
            "ok": self.error is None,
            "kind": run.options.kind,
            "trained": len(column("grad_norm")) > len(self.skipped_steps),
            "schedule": run.plan.setup.schedule,
            "backend": self.outcome.backend,
            "ranks": run.ranks,
            "first_step": next(iter(column("step")), run.steps.start),
            "steps": run.last_step,
            "losses": column("loss"),
            "grad_norms": column("grad_norm"),
            "val_losses": [
                [row["step"], row["val_loss"]] for row in self.outcome.metrics if "val_loss" in row
            ],
            "trainable_parameters": self.outcome.trainable_parameters,
            "skipped_steps": self.skipped_steps,
            "step_ms": column("step_ms"),
            "measured_step_ms": self.measured_step_ms,
            "predicted_step_ms": predicted.step_ms,
            "measured_bubble": measured and measured.bubble,
            "predicted_bubble": predicted.bubble,
            "peak_memory_gib": list(measured.peak_memory_gib) if measured and trains else None,
            "predicted_peak_memory_gib": list(predicted.peak_memory_gib) if trains else None,
            "differences": differences(predicted, measured) if measured else [],
            "notes": self.notes,
            "scenario": run.plan.scenario.to_dict(),
            "out": run.folder and str(run.folder.path),
        }
        if trains and self.measured_step_ms:
            document |= throughput(run, self.measured_step_ms)
        for key, report in (("data", run.data.report), ("val_data", run.data.val_report)):
            document |= {key: report.to_dict()} if report else {}
        if job_id := os.environ.get("SLURM_JOB_ID"):
            document["job_id"] = job_id
        document |= load_summary(self.outcome)
        if verification := self.outcome.verification:
            error = verification.max_grad_error
            document["max_grad_error"] = error if math.isfinite(error) else None
            document["grad_tolerance"] = verification.tolerance
        if run.options.eval:
            document |= _mean_loss(self.outcome.metrics)
        return document | ({"error": self.error} if self.error else {})


def summarize(run: RunConfig, outcome: Outcome) -> Summary:
    """Return the summary, and write it to the run's folder."""
    folder, is_news = run.folder, bool(outcome.metrics)
    if folder and run.options.auto_resume and run.continues_in_place:
        # The attempts are one run, and the last may have been stopped after its final save.
        is_news = is_news or not (run.steps or folder.result())
        timelines = outcome.timelines or folder.timelines()
        outcome = outcome._replace(metrics=folder.metrics()[0], timelines=timelines)
    summary = Summary(run, outcome)
    if folder and is_news:
        folder.finish(summary.to_dict(), outcome.timelines)
    return summary


def _mean_loss(metrics: list[Metrics]) -> dict[str, float | None]:
    count = sum(row["count"] or 0 for row in metrics)
    losses = ((math.nan if row["loss"] is None else row["loss"], row["count"]) for row in metrics)
    loss = sum(mean * (weight or 0) for mean, weight in losses) / (count or math.nan)
    return {
        "loss": loss if math.isfinite(loss) else None,
        "perplexity": math.exp(loss) if loss < _MAX_EXPONENT else None,
        "count": count,
    }


def _forwards_only(plan: Plan) -> Timeline:
    """Simulate the plan with every backward moved to the end, and keep what comes before them."""
    forwards = [[job for job in jobs if job.kind == "F"] for jobs in plan.jobs]
    jobs = [[*own, *(job._replace(kind="B") for job in sorted(own)[::-1])] for own in forwards]
    setup = replace(plan.setup, layer_split=plan.layer_split) if plan.setup.model else plan.setup
    spans = simulate_draft(draft_jobs(setup, plan.placement, jobs)).timeline.jobs
    nothing: list[list[Any]] = [[] for _ in forwards]
    return Timeline([own[: len(own) // 2] for own in spans], [], nothing, nothing)
