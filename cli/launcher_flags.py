"""The flags with which `run` and `serve` choose a launcher."""

from typing import Annotated

import typer

_PANEL = "Launcher"

LauncherFlag = Annotated[
    str, typer.Option(metavar="local|slurm", help="Where the ranks run.", rich_help_panel=_PANEL)
]
SbatchOptionFlag = Annotated[
    list[str] | None,
    typer.Option(
        metavar="OPTION",
        help="For sbatch, such as --partition=gpu. May be repeated.",
        rich_help_panel=_PANEL,
    ),
]
DetachFlag = Annotated[
    bool, typer.Option("--detach", help="Return once the job is submitted.", rich_help_panel=_PANEL)
]
