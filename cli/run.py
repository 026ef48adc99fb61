"""`pipeloom run`."""

from dataclasses import replace

import typer

from pipeloom.cli.flags import JsonFlag, takes_run_options, takes_scenario
from pipeloom.cli.output import log, print_json
from pipeloom.cli.progress import progress_bar
from pipeloom.cli.scenario_input import ScenarioInput
from pipeloom.simulator.spec.run_options import RunOptions


@takes_scenario("A scenario file or a saved plan. Flags override a scenario.")
@takes_run_options
def command(source: ScenarioInput, options: RunOptions, as_json: JsonFlag = False) -> None:
    """Train with a plan on this machine or under torchrun, and compare it with its prediction."""
    reuses_plan = options.resume and source.file is None and "model" not in source.flags
    # Read first, so that a bad file is refused before torch takes seconds to import.
    given = None if reuses_plan else source.plan_or_scenario()
    from pipeloom.cli.run_report import print_summary, showing_progress
    from pipeloom.executor.profiling.quick import needs_profile, with_quick_profile
    from pipeloom.executor.training.folders import lock_folders
    from pipeloom.executor.training.launcher import launch_run
    from pipeloom.executor.training.resolver import resolve_run, source_to_resume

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
