"""`pipeloom check`."""

from pathlib import Path
from typing import Annotated

import typer

from pipeloom.cli.flags import ApproximateFlag, JsonFlag, VocabFlag
from pipeloom.cli.output import print_json, say
from pipeloom.cli.scenario_input import ScenarioInput
from pipeloom.simulator import Plan, Scenario, make_plan
from pipeloom.simulator.base.schema import input_errors
from pipeloom.simulator.plan.actions import parse_action
from pipeloom.simulator.plan.checker import check_communication, check_plan
from pipeloom.simulator.planning.planner import draft_of
from pipeloom.simulator.schedules.job_checks import check_jobs
from pipeloom.simulator.schedules.torch_csv import is_csv_name, jobs_in, read_csv_actions


def command(
    file: Annotated[Path, typer.Argument(help="A saved plan, or a torch schedule CSV.")],
    approximate: ApproximateFlag = False,
    vocab_size: VocabFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Check that a plan has every job and cannot deadlock, even if every send blocks."""
    with input_errors(str(file)):
        source = ScenarioInput(file, {}, approximate, vocab_size)
        plan = _plan_of_csv(file) if is_csv_name(file.name) else source.plan()
        check_plan(plan)
        draft_of(plan)  # Pricing checks the overlap cuts against their op lists.
    setup, jobs = plan.setup, sum(map(len, plan.jobs))
    if as_json:
        shape = {"pp": setup.pp, "stages": setup.stage_count, "micro_batches": setup.micro_batches}
        print_json({"ok": True, **shape, "jobs": jobs})
    else:
        say(f"OK: {jobs:,} jobs on {setup.pp} ranks complete, even if every transfer blocks.")


def _plan_of_csv(file: Path) -> Plan:
    rows = read_csv_actions(file)
    if any(isinstance(cell, str) for row in rows for cell in row):
        # The file places its own transfers, so that order is the one to check.
        placement, _ = check_jobs(jobs_in(rows))
        programs = [[parse_action(str(cell), placement) for cell in row] for row in rows]
        check_communication(programs, placement, {})
    return make_plan(Scenario(schedule=file))
