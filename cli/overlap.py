"""`pipeloom overlap`."""

from math import isfinite
from typing import Annotated

import typer

from pipeloom.cli.flags import JsonFlag, takes_scenario
from pipeloom.cli.output import console, print_json, say, table
from pipeloom.cli.scenario_input import ScenarioInput
from pipeloom.simulator import InputError
from pipeloom.simulator.base.wording import duration, percent
from pipeloom.simulator.planning.overlap.ops_file import OpsFile, read_ops_file
from pipeloom.simulator.planning.overlap.paddle import WINDOW_US
from pipeloom.simulator.results.overlap_report import (
    OverlapReport,
    cut_lists,
    overlap_report,
    policy_named,
)


@takes_scenario("A scenario with a model, or an ops file.")
def command(
    source: ScenarioInput,
    policy: Annotated[str, typer.Option(help="paddle, best or none.")] = "best",
    window_us: Annotated[
        float | None,
        typer.Option(help="The forward work that Paddle's rule puts under a collective: 400."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Cut a backward and the next forward so that each one's collectives hide under the other."""
    if window_us is not None and not (isfinite(window_us) and window_us >= 0):
        raise InputError(f"--window-us should be 0 or more; it is {window_us}.")
    ops = source.file and read_ops_file(source.file)
    if ops:
        for key in source.flags:
            raise InputError(f"{source.file} is an ops file, which has no {key}.", key)
        ops = ops if window_us is None else ops.model_copy(update={"window_us": window_us})
        report = cut_lists(ops.lists(), policy_named(policy), ops.window_us)
    else:
        if window_us is not None and policy_named(policy) != "paddle":
            raise InputError("--window-us belongs to --policy paddle; best uses the real times.")
        report = overlap_report(
            source.scenario(), policy, WINDOW_US if window_us is None else window_us
        )
    if as_json:
        print_json(report.to_dict())
    else:
        _print_report(report, ops or None)


def _print_report(report: OverlapReport, ops: OpsFile | None) -> None:
    if report.ep_overlap:
        say(
            f"A backward of stage {report.stage} and a forward of stage {report.forward_stage}, "
            "cut around their all-to-alls."
        )
    pair = table("Policy", "Cuts", "In sequence", "Overlapped", "Hidden")
    pair.add_row(
        report.policy,
        str(len(report.cuts.backward)),
        duration(report.lists.sequential_us / 1e3),
        duration(report.timing.end_us / 1e3),
        percent(report.hidden_fraction),
    )
    console().print(pair)
    say(f"\nBackward cuts: {list(report.cuts.backward)}")
    say(f"Forward cuts:  {list(report.cuts.forward)}\n")
    if ops and ops.backward_cuts is not None and ops.forward_cuts is not None:
        same = (tuple(ops.backward_cuts), tuple(ops.forward_cuts)) == report.cuts
        say(f"They {'equal' if same else 'differ from'} the cuts recorded in the file.")
    for key, by_mode in (("tp_overlap", report.step_ms), ("ep_overlap", report.ep_step_ms)):
        steps = table(key, "Whole step")
        for mode, step_ms in by_mode.items():
            steps.add_row(mode, duration(step_ms))
        if by_mode:
            console().print(steps)
    say(report.verdict, "bold")
