"""`pipeloom run`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from pipeloom.cli.flags import JsonFlag, takes_scenario
from pipeloom.cli.output import log, print_json
from pipeloom.cli.scenario_input import ScenarioInput
from pipeloom.simulator import Plan
from pipeloom.simulator.spec.resolver import resolve


def _option(panel: str, help_text: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(
        *names, help=help_text, metavar=metavar, rich_help_panel=panel, show_default=False
    )


_RUN, _OPTIMIZER, _FILES = "Run", "Optimizer", "Saving"


@takes_scenario("A scenario file or a saved plan. Flags override a scenario.")
def command(
    source: ScenarioInput,
    steps: Annotated[int | None, _option(_RUN, "The step to reach. Default: 10.")] = None,
    data: Annotated[
        Path | None,
        _option(_RUN, "A text file, or tokens in a .npy or .bin file. Default: seeded tokens."),
    ] = None,
    stages: Annotated[
        str | None, _option(_RUN, "Train your own model.", metavar="MODULE:FUNCTION")
    ] = None,
    seed: Annotated[int | None, _option(_RUN, "For weights, data and dropout. Default: 0.")] = None,
    verify: Annotated[
        bool, _option(_RUN, "Check the first gradients against one process.", "--verify")
    ] = False,
    rehearse: Annotated[
        bool, _option(_RUN, "Train nothing: each job sleeps for its predicted time.", "--rehearse")
    ] = False,
    eval: Annotated[
        bool, _option(_RUN, "Report loss and perplexity, forward only.", "--eval")
    ] = False,
    no_profile: Annotated[
        bool, _option(_RUN, "Predict from the device preset, without timing.", "--no-profile")
    ] = False,
    timeout: Annotated[
        float | None, _option(_RUN, "Seconds without progress that end the run. Default: 300.")
    ] = None,
    lr: Annotated[
        float | None, _option(_OPTIMIZER, "The peak learning rate. Default: by the model's width.")
    ] = None,
    lr_schedule: Annotated[
        str | None, _option(_OPTIMIZER, "constant (the default), linear or cosine.")
    ] = None,
    warmup_steps: Annotated[
        int | None, _option(_OPTIMIZER, "Steps over which the rate rises. Default: 0.")
    ] = None,
    decay_steps: Annotated[
        int | None,
        _option(_OPTIMIZER, "The step by which the rate has fallen to a tenth. Default: the last."),
    ] = None,
    clip_norm: Annotated[
        float | None, _option(_OPTIMIZER, "The largest gradient norm; 0 for no limit. Default: 1.")
    ] = None,
    weight_decay: Annotated[
        float | None, _option(_OPTIMIZER, "For matrices. Default: 0.01.")
    ] = None,
    out: Annotated[
        Path | None, _option(_FILES, "A folder for the plan, metrics, timelines and checkpoints.")
    ] = None,
    checkpoint_every: Annotated[
        int | None, _option(_FILES, "Save this often, besides after the last step.")
    ] = None,
    keep_checkpoints: Annotated[
        int | None, _option(_FILES, "How many of the latest to keep. Default: 2.")
    ] = None,
    no_save: Annotated[bool, _option(_FILES, "Write no checkpoint.", "--no-save")] = False,
    resume: Annotated[
        Path | None, _option(_FILES, "Go on from the checkpoint in an earlier --out.")
    ] = None,
    export: Annotated[
        Path | None, _option(_FILES, "Write the trained model as a Hugging Face folder.")
    ] = None,
    overwrite: Annotated[
        bool, _option(_FILES, "Replace what --out or --export holds.", "--overwrite")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Train with a plan on this machine or under torchrun, and compare it with its prediction."""
    flags = {key: value for key, value in locals().items() if key not in ("source", "as_json")}
    if resume is None and not isinstance(source.content, Plan):
        resolve(source.scenario())  # Refuses bad input before torch takes seconds to import.
    from pipeloom.cli.run_report import print_summary, showing_progress
    from pipeloom.executor.profiling.quick import needs_profile, with_quick_profile
    from pipeloom.executor.training.folders import lock_folders
    from pipeloom.executor.training.launcher import launch_run
    from pipeloom.executor.training.resolver import resolve_run, source_to_resume
    from pipeloom.simulator.spec.run_options import RunOptions

    options = RunOptions.from_flags(flags)
    with lock_folders(options) as notes:
        if options.resume and source.file is None and "model" not in source.flags:
            run = resolve_run(source_to_resume(options, source.flags), options)
        else:
            is_plan = isinstance(source.content, Plan)
            run = resolve_run(source.plan() if is_plan else source.scenario(), options)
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
