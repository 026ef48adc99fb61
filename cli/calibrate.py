"""`pipeloom calibrate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pipeloom.cli.flags import JsonFlag
from pipeloom.cli.output import console, print_json, say, table
from pipeloom.cli.progress import progress_bar
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.storage import check_writable_format
from pipeloom.simulator.base.wording import duration, memory

if TYPE_CHECKING:
    from pipeloom.simulator.calibration import Calibration


def command(
    runs: Annotated[list[Path], typer.Argument(help="Run folders, Megatron logs, or JSON Lines.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The device file to write: JSON or YAML.")
    ] = None,
    device: Annotated[
        str | None, typer.Option(help="The preset or file to start from. Default: the runs' own.")
    ] = None,
    framework: Annotated[
        str | None, typer.Option(help="The framework to price them under. Default: their own.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Learn a cluster and its software from measured runs, and write a device file."""
    from pipeloom.simulator.calibration import calibrate

    if output is not None:
        check_writable_format(output)
        if output.expanduser().resolve() in [run.expanduser().resolve() for run in runs]:
            raise InputError(f"-o {output} would replace the runs in it. Name another file.")
    with progress_bar("Calibrating") as show:
        calibration = calibrate(
            runs, device=device, framework=framework, progress=lambda share: show(share, "the fit")
        )
    if output is not None:
        calibration.save(output)
    if as_json:
        print_json(calibration.to_dict())
        return
    _print_runs(calibration)
    _print_constants(calibration)
    for sentence in (*calibration.summary, *calibration.notes):
        say(sentence)
    say(
        f"Wrote {output}. Use it with --device {output}." if output else "Add -o FILE to keep this."
    )


def _print_runs(calibration: "Calibration") -> None:
    shown = table(
        "Run", "Measured", "Predicted", "Error", "Before", "Left out", "Peak", "Predicted"
    )
    shown.columns[0].overflow = "fold"
    shown.add_column("Fit")
    for name, measured, before, after, left_out in calibration.runs:
        step_ms, peak_gib = measured.measured_step_ms, measured.measured_peak_gib
        predictions = after, before, left_out
        shown.add_row(
            name,
            duration(step_ms) if step_ms else "",
            duration(after.step_ms),
            *(f"{each.step_ms / step_ms - 1:+.0%}" if step_ms else "" for each in predictions),
            "crashed" if measured.out_of_memory else memory(peak_gib) if peak_gib else "",
            memory(after.peak_gib),
            after.fit if after.fit == before.fit else f"{after.fit} (was {before.fit})",
        )
    console().print(shown, "")


def _print_constants(calibration: "Calibration") -> None:
    shown = table("Constant", "Key", "Before", "Now", "Determined")
    for row in calibration.to_dict()["constants"]:
        values = (f"{row[when]:,.10g}" for when in ("before", "after"))
        shown.add_row(row["name"], row["key"], *values, "yes" if row["determined"] else "no")
    console().print(shown, "")
