"""What `pipeloom run` shows: a progress bar or a log, then predicted beside measured."""

import math
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Group
from rich.progress import BarColumn, MofNCompleteColumn, Progress
from rich.table import Table

from pipeloom.cli.chart import LEGEND, timeline_chart
from pipeloom.cli.data_report import print_data
from pipeloom.cli.output import console, say, table
from pipeloom.cli.results import heading, say_notes
from pipeloom.executor.data.sources import listed
from pipeloom.executor.launch.local_device import is_cpu
from pipeloom.executor.training.outcome import Metrics, Started
from pipeloom.executor.training.run_config import RunConfig
from pipeloom.executor.training.summary import Summary
from pipeloom.simulator.base.wording import amount, duration, memory, percent

_VERBS = {"training": "Training", "evaluation": "Evaluating", "rehearsal": "Rehearsing"}
_PACE_STEPS = 100


@contextmanager
def showing_progress(run: RunConfig) -> Iterator[Callable[[Started | Metrics], None]]:
    """Yield a handler for the run's events. It draws a bar on a terminal, and else logs lines."""
    log = console("stderr")
    columns = (BarColumn(20), MofNCompleteColumn(), "{task.description}")
    bar = Progress(*columns, console=log, redirect_stdout=False, redirect_stderr=False)
    task = bar.add_task("", total=run.last_step, completed=run.start.step)
    time_left = _TimeLeft(run)

    def show(event: Started | Metrics) -> None:
        if isinstance(event, Started):
            log.print(_opening(run, event.backend), soft_wrap=True)
            if event.reason:
                log.print(f"The backend is {event.backend} because {event.reason}.", soft_wrap=True)
            print_data(run, log)
            if sys.stderr.isatty():
                bar.start()  # Only now: ranks start faster from a process without threads.
            return
        figures = _figures(event) + time_left.after(event)
        bar.update(task, advance=1, description=figures)
        if not bar.live.is_started or "val_loss" in event:
            log.print(f"step {event['step']}/{run.last_step}  {figures}", soft_wrap=True)

    try:
        yield show
    finally:
        if bar.live.is_started:
            bar.stop()


class _TimeLeft:
    """Goes by the clock over the latest steps, so that validation and saving count too."""

    def __init__(self, run: RunConfig) -> None:
        self._last_step = run.last_step
        self._ends_s: deque[float] = deque(maxlen=max(_PACE_STEPS, run.settings.val_every or 0) + 1)

    def after(self, metrics: Metrics) -> str:
        ends_s = self._ends_s
        ends_s.append(time.monotonic())
        if len(ends_s) > 1:
            step_s = (ends_s[-1] - ends_s[0]) / (len(ends_s) - 1)
        else:
            step_s = (metrics["step_ms"] or 0.0) / 1000
        minutes, seconds = divmod(round(step_s * (self._last_step - (metrics["step"] or 0))), 60)
        return f"  {minutes // 60}:{minutes % 60:02}:{seconds:02} left"


def print_summary(summary: Summary) -> None:
    out, document, setup = console(), summary.to_dict(), summary.run.plan.setup
    if document["measured_step_ms"] is not None:
        say(heading(setup), "bold")
        out.print(Group("", _side_by_side(document, is_cpu(setup.device)), ""))
    if measured := summary.measured:
        axis_ms = max(measured.step_ms, summary.predicted.step_ms)
        for title, timeline in (("Predicted", summary.predicted), ("Measured", measured)):
            out.print(Group(title, timeline_chart(timeline, out.width, axis_ms)))
        say(LEGEND + "\n", "dim")
    for sentence in [*document["differences"], *_findings(summary, document)]:
        say(sentence)
    say_notes(document["notes"])


def _opening(run: RunConfig, backend: str) -> str:
    setup = run.plan.setup
    ranks = f"{run.ranks} rank{'s' if run.ranks > 1 else ''}"
    opening = f"{_VERBS[run.options.kind]} with {setup.schedule} on {ranks} over {backend}"
    if run.options.rehearse:
        return f"{opening}. Nothing is trained."
    data = listed(run.settings.data_files) or (
        "seeded tokens" if run.tokens else "the stages' dataset"
    )
    resumed = f", from step {run.checkpoint.progress.step}" if run.checkpoint else ""
    return f"{opening}, on {data}{resumed}."


def _figures(metrics: Metrics) -> str:
    figures = [
        f"{label} {'not finite' if metrics[key] is None else format(metrics[key], form)}"
        for key, label, form in (
            ("loss", "loss", ".4f"),
            ("val_loss", "val loss", ".4f"),
            ("balance_loss", "balance", ".3f"),
            ("grad_norm", "grad norm", ".3g"),
            ("lr", "lr", ".3g"),
        )
        if key in metrics
    ]
    figures.append(duration(metrics["step_ms"] or 0.0))
    if tokens_per_s := metrics.get("tokens_per_s"):
        figures.append(f"{amount(tokens_per_s)} tokens/s")
    if mfu := metrics.get("mfu"):
        figures.append(f"MFU {percent(mfu)}")
    return "  ".join(figures)


def _side_by_side(document: dict[str, Any], on_cpu: bool) -> Table:
    shown = table(document["schedule"], "Predicted", "Measured", "Difference")
    predicted_ms, measured_ms = document["predicted_step_ms"], document["measured_step_ms"]
    change = f"{measured_ms / predicted_ms - 1:+.1%}" if predicted_ms else ""
    shown.add_row("Step", duration(predicted_ms), duration(measured_ms), change)
    if document["measured_bubble"] is not None:
        bubbles = (document["predicted_bubble"], document["measured_bubble"])
        shown.add_row("Bubble", *map(percent, bubbles))
    if document["peak_memory_gib"] is not None:
        peaks = (document["predicted_peak_memory_gib"], document["peak_memory_gib"])
        predicted, measured = (memory(max(by_rank)) for by_rank in peaks)
        shown.add_row("Peak memory", predicted, measured + (" (whole process)" if on_cpu else ""))
    return shown


def _findings(summary: Summary, document: dict[str, Any]) -> Iterator[str]:
    verification, options = summary.outcome.verification, summary.run.options
    if verification and verification.passed:
        yield (
            f"Gradients match one process: max_grad_error is {verification.max_grad_error:.1e}, "
            f"within {verification.tolerance:g}."
        )
    losses = [loss for loss in document["losses"] if loss is not None]
    if options.eval:
        loss, perplexity = (document[key] or float("nan") for key in ("loss", "perplexity"))
        yield f"Loss {loss:.4f}, perplexity {perplexity:,.2f} ({document['count']:,.0f} targets)."
    elif len(losses) > 1:
        yield f"The loss went from {losses[0]:.4f} to {losses[-1]:.4f} in {len(losses)} steps."
    if validated := [pair for pair in document["val_losses"] if pair[1] is not None]:
        (step, last), (best_step, best) = validated[-1], min(validated, key=lambda pair: pair[1])
        lowest = "" if best == last else f" It was lowest after step {best_step}, at {best:.4f}."
        yield f"The validation loss is {last:.4f} after step {step}.{lowest}"
    if summary.run.plan.setup.ep > 1 and (imbalance := document.get("expert_imbalance")):
        yield (
            f"The busiest rank's experts got {imbalance:.2f} times the mean load. To price that, "
            f"add --expert-imbalance {math.floor(100 * imbalance) / 100:g}."
        )
    if document["out"] and document["step_ms"]:
        yield f"The run is in {document['out']}."
    if options.export and not summary.error:
        yield f"The model is in {options.export}."
