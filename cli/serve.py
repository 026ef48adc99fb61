"""`pipeloom serve`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pipeloom.api.settings import TOKEN_VARIABLE, Settings
from pipeloom.cli.flags import JsonFlag
from pipeloom.cli.launcher_flags import LauncherFlag, SbatchOptionFlag
from pipeloom.cli.output import print_json, say
from pipeloom.simulator.slurm.options import parse_launcher

if TYPE_CHECKING:
    from pipeloom.api.server import Serving


def command(
    host: Annotated[
        str, typer.Option(help="The address to listen on. Any but loopback needs a token.")
    ] = Settings.host,
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="0 picks a free one.")
    ] = Settings.port,
    data_dir: Annotated[
        Path, typer.Option(help="Holds plans and runs, and the only files that requests can name.")
    ] = Settings.data_dir,
    token: Annotated[
        str | None, typer.Option(envvar=TOKEN_VARIABLE, help="The bearer token to ask clients for.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, typer.Option(help="Another name of this service, such as a proxy's.")
    ] = None,
    workers: Annotated[
        int, typer.Option(min=1, help="Processes for quick requests, and as many for slow ones.")
    ] = Settings.workers,
    queue_limit: Annotated[
        int, typer.Option(min=1, help="How many requests, or runs, may wait in a queue.")
    ] = Settings.queue_limit,
    time_limit: Annotated[
        float, typer.Option(min=0.1, help="Seconds of work after which a request is stopped.")
    ] = Settings.time_limit_s,
    upload_limit: Annotated[
        float, typer.Option(min=0, metavar="MIB", help="The largest file that a client may upload.")
    ] = Settings.upload_limit_mib,
    launcher: LauncherFlag = "local",
    sbatch_option: SbatchOptionFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Serve the dashboard and the REST API."""
    names = tuple(name.lower() for name in allow_host or ())
    limits = (workers, queue_limit, time_limit)
    launching = parse_launcher(launcher, sbatch_option)
    settings = Settings(data_dir, host, port, token, names, *limits, *launching, upload_limit)
    from pipeloom.api.server import serve

    def announce(serving: "Serving") -> None:
        if as_json:
            print_json(serving._asdict())
        else:
            say(f"Serving {serving.url}, with its data in {serving.data_dir}. Ctrl-C stops it.")
        sys.stdout.flush()

    serve(settings, announce)
