"""What `pipeloom run` shows: a progress bar or a log, then predicted beside measured."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Group
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from rich.table import Table

from pipeloom.cli.chart import LEGEND, timeline_chart
from pipeloom.cli.output import console, say, table
from pipeloom.cli.results import heading, say_notes
from pipeloom.executor.launch.local_device import is_cpu
from pipeloom.executor.training.outcome import Metrics, Started
from pipeloom.executor.training.run_config import RunConfig
from pipeloom.executor.training.summary import Summary
from pipeloom.simulator.base.wording import duration, memory, percent

_VERBS = {"training": "Training", "evaluation": "Evaluating", "rehearsal": "Rehearsing"}


@contextmanager
def showing_progress(run: RunConfig) -> Iterator[Callable[[Started | Metrics], None]]:
    """Yield a handler for the run's events. It draws a bar on a terminal, and else logs lines."""
    log = console("stderr")
    columns = (BarColumn(), MofNCompleteColumn(), "{task.description}", TimeRemainingColumn())
    bar = Progress(*columns, console=log, redirect_stdout=False, redirect_stderr=False)
    task = bar.add_task("", total=run.last_step, completed=run.start.step)

    def show(event: Started | Metrics) -> None:
        if isinstance(event, Started):
            log.print(_opening(run, event.backend), soft_wrap=True)
            if event.reason:
                log.print(f"The backend is {event.backend} because {event.reason}.", soft_wrap=True)
            if sys.stderr.isatty():
                bar.start()  # Only now: ranks start faster from a process without threads.
        elif bar.live.is_started:
            bar.update(task, advance=1, description=_figures(event))
        else:
            log.print(f"step {event['step']}/{run.last_step}  {_figures(event)}", soft_wrap=True)

    try:
        yield show
    finally:
        if bar.live.is_started:
            bar.stop()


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
    data = run.settings.data or ("seeded tokens" if run.tokens else "the stages' dataset")
    resumed = f", from step {run.checkpoint.progress.step}" if run.checkpoint else ""
    return f"{opening}, on {data}{resumed}."


def _figures(metrics: Metrics) -> str:
    figures = [
        f"{label} {'not finite' if metrics[key] is None else format(metrics[key], form)}"
        for key, label, form in (
            ("loss", "loss", ".4f"),
            ("grad_norm", "grad norm", ".3g"),
            ("lr", "lr", ".3g"),
        )
        if key in metrics
    ]
    return "  ".join([*figures, duration(metrics["step_ms"] or 0.0)])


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
    if document["out"] and document["step_ms"]:
        yield f"The run is in {document['out']}."
    if options.export and not summary.error:
        yield f"The model is in {options.export}."
