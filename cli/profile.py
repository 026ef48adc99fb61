"""`pipeloom profile`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pipeloom.cli.flags import JsonFlag, takes_scenario
from pipeloom.cli.output import console, input_notes, log, print_json, say, table
from pipeloom.cli.scenario_input import ScenarioInput
from pipeloom.simulator import InputError, Scenario
from pipeloom.simulator.base.storage import check_writable_format, write_document
from pipeloom.simulator.base.text import read_text
from pipeloom.simulator.base.wording import amount, duration
from pipeloom.simulator.costs.link_fit import with_constants
from pipeloom.simulator.costs.link_tests import LinkTest, MeasuredLinks, measured_links
from pipeloom.simulator.formats.nccl_tests import parse_nccl_tests
from pipeloom.simulator.spec.device import device_to_dict, load_device
from pipeloom.simulator.spec.runnable import check_runnable

if TYPE_CHECKING:
    from pipeloom.executor.profiling.profiler import Profile

_LONGEST_S = 3600


@takes_scenario()
def command(
    source: ScenarioInput,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The device file to write: JSON or YAML.")
    ] = None,
    seconds: Annotated[float, typer.Option(help="How long to time the compute for.")] = 8.0,
    nccl_tests: Annotated[
        list[Path] | None,
        typer.Option(help="nccl-tests output to take link rates from. May be repeated."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Time a scenario's ops, optimizer and links on this machine, and write a device file."""
    if not 0 <= seconds <= _LONGEST_S:
        raise InputError(f"--seconds should be from 0 to {_LONGEST_S}; it is {seconds}.")
    if output is not None:
        check_writable_format(output)
    scenario, tests = source.scenario(), _read_tests(nccl_tests or [])
    if scenario.model is None and not tests:
        raise InputError("there is nothing to time. Give a model, or --nccl-tests.", "model")
    measured = None if scenario.model is None else _measure(scenario, seconds)
    stated = load_device(scenario.device)
    links = measured_links(tests, stated, scenario.inter_node_gbit_s)
    for note in links.notes:
        log(note)
    device = with_constants(measured.device if measured else stated, links.constants)
    if output is not None:
        write_document(output, device_to_dict(device))
    if as_json:
        input_notes.clear()  # They are on stderr. A device file has no key for them.
        print_json(device_to_dict(device))
        return
    if measured:
        _print_ops(measured, has_links=bool(tests))
    if tests:
        _print_tests(links)
    inside = amount(device.intra_node_gb_s * device.intra_node_efficiency)
    between = amount(device.inter_node_gbit_s * device.inter_node_efficiency)
    say(f"Links: {inside} GB/s inside a node, {between} Gbit/s per GPU between nodes.")
    say(
        f"Wrote {output}. Use it with --device {output}." if output else "Add -o FILE to keep this."
    )


def _read_tests(files: list[Path]) -> list[LinkTest]:
    tests: list[LinkTest] = []
    for file in files:
        found, notes = parse_nccl_tests(read_text(file), str(file))
        if all(test in tests for test in found):
            raise InputError(f"{file} repeats an earlier file's times of the same links. Keep one.")
        tests += found
        for note in notes:
            log(note)
    return tests


def _print_tests(links: MeasuredLinks) -> None:
    shown = table("Test", "GPUs", "Nodes", "Link rate per GPU", "Latency")
    for test, gb_s, latency_us in links.figures:
        rate = "-" if gb_s is None else test.rate_text(gb_s)
        latency = "-" if latency_us is None else duration(latency_us / 1e3)
        shown.add_row(test.name, str(test.ranks), str(test.nodes), rate, latency)
    console().print(shown)


def _measure(scenario: Scenario, seconds: float) -> "Profile":
    from pipeloom.executor.launch.local_device import plan_for_this_machine
    from pipeloom.executor.profiling.profiler import profile

    check_runnable(scenario)
    # The job order has no bearing on an op's time, so none is searched for.
    setup = plan_for_this_machine(scenario.replace(auto_budget_s=0)).setup
    log(f"Timing {setup.model_name or 'the model'} in {setup.dtype} on {setup.device.name} ...")
    return profile(setup, seconds)


def _print_ops(measured: "Profile", has_links: bool) -> None:
    shown = table("Op", "Shape", "Measured", "Before", "Ratio")
    for op, us, before_us in measured.ops:
        ratio = f"{us / before_us:.2f}" if before_us else "-"
        times = (duration(us / 1e3), duration(before_us / 1e3), ratio)
        shown.add_row(op.name, "×".join(map(str, op.shape)), *times)
    console().print(shown)
    if measured.ranks == 1 and not has_links:
        say("One rank has no links to time. Give --nccl-tests, or keep the preset's:")
