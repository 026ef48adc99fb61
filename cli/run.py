"""`pipeloom run`."""

from dataclasses import replace

import typer

from pipeloom.cli.flags import JsonFlag, takes_run_options, takes_scenario
from pipeloom.cli.launcher_flags import DetachFlag, LauncherFlag, SbatchOptionFlag
from pipeloom.cli.output import log, print_json
from pipeloom.cli.progress import progress_bar
from pipeloom.cli.scenario_input import ScenarioInput
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.slurm.options import parse_launcher
from pipeloom.simulator.spec.run_options import RunOptions


@takes_scenario("A scenario file or a saved plan. Flags override a scenario.")
@takes_run_options
def command(
    source: ScenarioInput,
    options: RunOptions,
    launcher: LauncherFlag = "local",
    sbatch_option: SbatchOptionFlag = None,
    detach: DetachFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Train with a plan here, under torchrun or under Slurm, and compare it with its prediction."""
    launcher, sbatch_options = parse_launcher(launcher, sbatch_option)
    if launcher == "slurm" and options.folder is None:
        raise InputError("--launcher slurm needs --out DIR, on a disk that the nodes share.", "out")
    if detach and launcher != "slurm":
        raise InputError("--detach needs --launcher slurm.", "detach")
    reuses_plan = options.resume and source.file is None and "model" not in source.flags
    # Read first, so that a bad file is refused before torch takes seconds to import.
    given = None if reuses_plan else replace(source, keeps_framework=False).plan_or_scenario()
    from pipeloom.cli.run_report import print_summary, showing_progress
    from pipeloom.executor.profiling.quick import needs_profile, with_quick_profile
    from pipeloom.executor.training.folders import lock_folders
    from pipeloom.executor.training.launcher import launch_run
    from pipeloom.executor.training.resolver import resolve_run, source_to_resume

    if launcher == "slurm":
        from pipeloom.cli.slurm_run import run_under_slurm

        given = given or source_to_resume(options, source.flags)
        run_under_slurm(given, options, sbatch_options, detach, as_json)
        return
    with lock_folders(options) as notes:
        run = resolve_run(given or source_to_resume(options, source.flags), options, progress_bar)
        run = replace(run, notes=(*run.notes, *notes))
        if needs_profile(run):
            log("Profiling this machine for the prediction (--no-profile skips this) ...")
            run = with_quick_profile(run)
        with showing_progress(run) as on_event:
            summary = launch_run(run, on_event)
    if summary is None:
        return
    if as_json:
        print_json(summary.to_dict())
    else:
        print_summary(summary)
    if summary.error:
        typer.echo(f"Error: {summary.error}", err=True)
        raise typer.Exit(1)
