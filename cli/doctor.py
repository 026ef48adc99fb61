"""`pipeloom doctor`."""

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from pipeloom.cli.flags import JsonFlag
from pipeloom.cli.output import log, print_json, say
from pipeloom.simulator import InputError

if TYPE_CHECKING:
    from pipeloom.executor.doctor.report import Check, Report

_LONGEST_S = 3600


class Part(StrEnum):
    links = "links"
    gradients = "gradients"
    overlap = "overlap"
    step = "step"


def command(
    ranks: Annotated[
        int | None, typer.Option(help="How many to start. Default: one per GPU, and at least 2.")
    ] = None,
    only: Annotated[
        list[Part] | None, typer.Option(help="Run just this check. May be repeated.")
    ] = None,
    cpu: Annotated[bool, typer.Option("--cpu", help="Leave the GPUs alone.")] = False,
    seconds: Annotated[float, typer.Option(help="Start no check after this long.")] = 60.0,
    timeout: Annotated[
        float, typer.Option(help="Seconds without progress that fail a check.")
    ] = 30.0,
    as_json: JsonFlag = False,
) -> None:
    """Check that this machine, or torchrun's ranks, can run plans: links, gradients and speed."""
    if ranks is not None and ranks < 1:
        raise InputError(f"--ranks should be at least 1; it is {ranks}.", "ranks")
    for flag, value in (("seconds", seconds), ("timeout", timeout)):
        if not 1 <= value <= _LONGEST_S:
            raise InputError(f"--{flag} should be from 1 to {_LONGEST_S}; it is {value:g}.", flag)
    from pipeloom.executor.doctor.command import diagnose
    from pipeloom.executor.doctor.report import Options

    parts = tuple(part.value for part in Part if part in (only or Part))
    show = log if as_json else say
    report = diagnose(
        Options(parts, seconds, timeout, cpu), ranks, lambda check: show(_line(check))
    )
    if as_json:
        print_json(report.to_dict())
    else:
        say(_summary(report))
    if not report.ok:
        raise typer.Exit(1)


def _line(check: "Check") -> str:
    verdict = "FAILED" if not check.ok else "ok" if check.judged else "not judged"
    return f"{verdict:<11}{check.name}: {check.detail}"


def _summary(report: "Report") -> str:
    failed = [check.name for check in report.checks if not check.ok]
    unjudged = [check.name for check in report.checks if not check.judged]
    lists = {"Failed": failed, "Not judged": unjudged, "Not run": report.not_run}
    sentences = [f"{label}: {', '.join(names)}." for label, names in lists.items() if names]
    return " ".join(sentences if failed else ["No check failed.", *sentences])
