"""The entry point: finds the command, runs it, and turns errors into messages and exit codes."""

import atexit
import gc
import json
import sys
from contextlib import suppress
from importlib import import_module
from typing import Annotated

import typer

from pipeloom.cli.flags import fold_boolean_values
from pipeloom.cli.output import input_notes
from pipeloom.cli.streams import discard_output, print_last, reporting_full_disk
from pipeloom.simulator.base.errors import InputError, LimitError, RunError, exit_status

# Each is a module of this package with a function named `command`.
COMMANDS = (
    "simulate",
    "compare",
    "search",
    "size",
    "diff",
    "plan",
    "check",
    "export",
    "overlap",
    "run",
    "generate",
    "doctor",
    "profile",
    "calibrate",
    "analyze",
    "serve",
    "schema",
)


def main(arguments: list[str] | None = None) -> None:
    if arguments is None:  # With torch loaded, the last garbage collection would take a second.
        atexit.register(gc.freeze)
    arguments = fold_boolean_values(sys.argv[1:] if arguments is None else arguments)
    input_notes.clear()
    try:
        _run(arguments)
    except (InputError, RunError) as error:
        if "--json" in arguments:
            print_last(json.dumps({"ok": False, "error": str(error)}), sys.stdout)
        print_last(f"Error: {error}", sys.stderr)
        sys.exit(exit_status(error))
    except BrokenPipeError:  # The reader, such as `head`, has closed the pipe.
        discard_output(sys.stdout)


def _run(arguments: list[str]) -> None:
    # A MemoryError is reported below, once its traceback has let go of the memory.
    with suppress(MemoryError), reporting_full_disk():
        _build_app(arguments)(arguments, prog_name="pipeloom")
        return
    gc.collect()
    raise LimitError(
        "out of memory. Use a smaller file, or fewer stages or micro-batches, or give the "
        "command more memory."
    )


def _build_app(arguments: list[str]) -> typer.Typer:
    app = typer.Typer(
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        context_settings={
            "help_option_names": ["-h", "--help"],
            "token_normalize_func": lambda token: token.replace("_", "-"),
        },
    )
    app.callback()(_pipeloom)
    # Loading only the command that is asked for keeps the start quick.
    for name in [word for word in arguments[:1] if word in COMMANDS] or COMMANDS:
        app.command(name)(import_module(f"pipeloom.cli.{name}").command)
    return app


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"pipeloom {version('pipeloom')}")
        raise typer.Exit


def _pipeloom(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Simulate pipeline-parallel schedules, pick the best one, and run exactly that plan."""
