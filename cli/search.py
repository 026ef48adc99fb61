"""`pipeloom search`."""

import json
import shlex
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Group
from rich.table import Table

from pipeloom.cli.flags import JsonFlag, takes_scenario
from pipeloom.cli.output import console, print_json, say, table
from pipeloom.cli.progress import progress_bar
from pipeloom.cli.results import budget_titles, say_notes
from pipeloom.cli.scenario_input import ScenarioInput
from pipeloom.simulator.base.gc_pause import gc_paused
from pipeloom.simulator.base.wording import duration, memory, percent
from pipeloom.simulator.results.summary import budget_figures, outlook, switch_words
from pipeloom.simulator.schedules import AUTO
from pipeloom.simulator.spec.setup import Setup

if TYPE_CHECKING:  # Searching loads NumPy, which `--help` should not wait for.
    from pipeloom.simulator.searching import Progress, Search
    from pipeloom.simulator.searching.answer import Ranked

_CHOSEN_KEYS = (
    *("tp", "pp", "dp", "schedule", "virtual_stages", "micro_batch_size", "layer_split"),
    *("recompute", "zero", "sequence_parallel", "tp_overlap", "p2p_overlap", "scatter_gather"),
    *("cp", "cp_exchange", "ep", "expert_tp", "ep_overlap", "recompute_layers", "auto_budget_s"),
)
_RISKS = {"safe": (), "tight": ("tight",), "no": ("does not fit",)}


@takes_scenario("A scenario file. Its keys, and those given as flags, stay fixed.")
@gc_paused()
def command(
    source: ScenarioInput,
    gpus: Annotated[
        int | None, typer.Option(help="How many GPUs to use. Default: tp × cp × pp × dp.")
    ] = None,
    runs_on: Annotated[
        str | None,
        typer.Option(
            "--for", metavar="NAME", help="Keep to megatron, torch or paddle, and price it."
        ),
    ] = None,
    top: Annotated[int, typer.Option(help="How many plans to list.")] = 10,
    as_json: JsonFlag = False,
) -> None:
    """Find the fastest layout, schedule and settings for a number of GPUs."""
    from pipeloom.simulator.searching import search

    source = source.for_search(gpus is not None, runs_on)
    with progress_bar("Searching") as show:

        def report(now: "Progress") -> None:
            show(now.share, _progress_words(now))

        found = search(source.scenario(), gpus, framework=runs_on, top=top, progress=report)
    if as_json:
        print_json(found.to_dict())
        return
    _print_search(found)
    if found.results[0].fits:
        say(f"\nTo save it: {_plan_command(source, found.results[0].setup)}")


def _progress_words(now: "Progress") -> str:
    best = "" if now.best_ms is None else f", best {duration(now.best_ms)}"
    return f"{now.total:,} candidates, {now.scored:,} scored{best}"


def _print_search(found: "Search") -> None:
    out, setup = console(), found.results[0].setup
    what = setup.model_name or ("Inline model" if setup.model else "Given costs")
    say(f"{what} on {found.gpus:,} × {setup.device.name}", "bold")
    out.print(Group("", _plans_table(found.ranked, numbered=True), ""))
    if any(each.tie for each in found.ranked):
        within = f": within {percent(found.tie_margin)}" if found.tie_margin else ""
        say(f"= ties with the best{within}.", "dim")
    for place, each in enumerate(found.ranked[1:], start=2):
        say(f"{place}. {each.why_lost}", "dim")
    if found.ranked_tight:
        say("\nFaster, but tight", "bold")
        out.print(Group("", _plans_table([found.ranked_tight], numbered=False)))
    if len(found.frontier) > 1:
        say("\nIf memory is tighter", "bold")
        out.print(Group("", _plans_table(found.ranked_frontier[1:], numbered=False)))
    if found.near_misses:
        misses = table("One change from the best", "Step", "Memory")
        misses.add_column("Why it lost")
        for miss in found.near_misses:
            misses.add_row(
                miss.label, duration(miss.step_ms), memory(miss.peak_memory_gib), miss.reason
            )
        out.print(Group("", misses))
    say("")
    for sentence in outlook(found.results[0]):
        say(sentence)
    say_notes(found.notes + found.results[0].notes)
    say(found.verdict, "bold")
    if setup.model and setup.stage_count > 1:
        say(f"Layers per stage: {', '.join(map(str, found.results[0].layer_split or ()))}")
    if isinstance(setup.recompute_layers, tuple):
        say(f"Recomputed layers per stage: {', '.join(map(str, setup.recompute_layers))}")


def _plans_table(plans: list["Ranked"], numbered: bool) -> Table:
    from pipeloom.simulator.searching.answer import schedule_label

    # `cp` and `ep` have a column only where some plan uses them.
    axes = [
        axis
        for axis in ("tp", "cp", "pp", "dp", "ep")
        if axis not in ("cp", "ep") or any(getattr(each.result.setup, axis) > 1 for each in plans)
    ]
    shown = table("", *axes, "Batches", "Step", "MFU", "Memory", *budget_titles(plans[0].result))
    shown.add_column("Schedule and settings", overflow="fold")
    shown.padding = (0, 1, 0, 0)
    for place, each in enumerate(plans, start=1):
        result, setup = each.result, each.result.setup
        shown.add_row(
            f"{place if numbered else ''}{'=' * each.tie}",
            *(str(getattr(setup, axis)) for axis in axes),
            f"{setup.micro_batches} × {setup.micro_batch_size}",
            duration(result.step_ms),
            "" if result.mfu is None else percent(result.mfu),
            memory(max(result.peak_memory_gib)),
            *budget_figures(result).values(),
            ", ".join([schedule_label(setup), *_settings(setup), *_RISKS[result.fit]]),
        )
    return shown


def _settings(setup: Setup) -> list[str]:
    words = {
        "cp_exchange": "cp by all-to-all",
        "expert_tp": f"expert tp {setup.expert_tp}",
        **switch_words(setup),
        "sequence_parallel": "SP",
        "tp_overlap": f"tp overlap {setup.tp_overlap}",
        "p2p_overlap": "blocking sends",
        "scatter_gather": "whole sends",
    }
    tuned = ["own split"] * isinstance(setup.layer_split, tuple)
    return [words[key] for key in setup.changed(list(words))] + tuned


def _plan_command(source: ScenarioInput, setup: Setup) -> str:
    """Return the command that plans `setup`: the user's own file and flags, and what was chosen."""
    given = source.scenario()
    keys = {key: given.to_dict()[key] for key in source.flags}
    keys |= {
        key: getattr(setup, key)
        for key in _CHOSEN_KEYS
        if getattr(setup, key) not in (None, getattr(given, key))
    }
    if source.any_gpus and source.file:  # Or an imported file's GPU count would hold again.
        keys["dp"] = setup.dp
    if setup.framework_name not in (None, given.framework):  # Implied by --for.
        keys["framework"] = setup.framework_name
    if setup.virtual_stages == 1 and setup.schedule != AUTO:
        keys.pop("virtual_stages", None)  # It is the default.
    if setup.costs is not None:
        keys["costs"] = setup.costs.model_dump(mode="json", exclude_none=True)
    elif not given.model_fields_set & {"global_batch_size", "micro_batches"}:
        keys["global_batch_size"] = setup.global_batch_size
    flags = [word for key, value in keys.items() for word in _flag(key, value)]
    file = [str(source.file)] if source.file else []
    flags += ["--approximate"] * source.approximate
    flags += _flag("vocab_size", source.vocab_size) if source.vocab_size else []
    return shlex.join(["pipeloom", "plan", *file, *flags, "-o", "plan.json"])


def _flag(key: str, value: Any) -> list[str]:
    name = key.replace("_", "-")
    if isinstance(value, bool):
        return [f"--{name}" if value else f"--no-{name}"]
    if isinstance(value, list | tuple):
        listed = ",".join(map(str, value))
        return [f"--{name}", listed if len(value) > 1 else f"[{listed}]"]
    return [f"--{name}", json.dumps(value) if isinstance(value, dict) else str(value)]
