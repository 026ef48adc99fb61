"""One backward/forward pair without overlap, with Paddle's cuts and with Pipeloom's."""

from collections.abc import Mapping
from typing import Any

from pipeloom.simulator.base.schema import Schema
from pipeloom.simulator.base.wording import duration, percent
from pipeloom.simulator.planning.overlap.paddle import WINDOW_US
from pipeloom.simulator.results.overlap_report import overlap_reports
from pipeloom.simulator.spec.scenario import Scenario
from pipeloom.web.figures.overlap import overlap_chart
from pipeloom.web.figures.style import Json
from pipeloom.web.views.inputs import from_panel

_TITLES = {
    "none": "No overlap",
    "weight_grad": "Under the weight gradient",
    "pipelined": "Under their own matmuls",
    "paddle": "Paddle's cuts",
    "best": "Pipeloom's cuts",
}
_PADDLES_RULE = (
    f"Paddle's rule puts up to {WINDOW_US:g} µs of the forward under each collective, and stops "
    "at the first op that is longer."
)
_CLOSE_UP = slice(30, 60)  # About one layer's ops, past those of the head.


def overlap_view(scenario: Scenario, options: Mapping[str, Any]) -> Json:
    Schema.parse(options)
    reports: dict[str, Json] = {
        policy: report.to_dict() for policy, report in overlap_reports(from_panel(scenario)).items()
    }
    best = reports["best"]
    fastest = min(best["step_ms"], key=best["step_ms"].get)
    ends_ms = sorted(op["end_us"] / 1000 for op in reports["none"]["ops"])
    close_up_ms = ends_ms[_CLOSE_UP] if len(ends_ms) >= _CLOSE_UP.stop else [0.0, ends_ms[-1]]
    return {
        "verdict": _verdict(reports, fastest),
        "facts": [_which_pair(best["stage"], best["forward_stage"])],
        "notes": [_PADDLES_RULE] if reports["paddle"]["backward_cuts"] else [],
        "close_up_ms": (close_up_ms[0], close_up_ms[-1]),
        "rows": [
            {
                "policy": policy,
                "title": _TITLES[policy],
                "is_best": policy == fastest,
                "figures": {"step": duration(step_ms), **_pair_figures(reports.get(policy))},
            }
            for policy, step_ms in best["step_ms"].items()
        ],
        "charts": [
            overlap_chart(report["ops"])
            | {
                "title": _TITLES[policy],
                "caption": "{pair} · {hidden} of collective time hidden".format_map(
                    _pair_figures(report)
                ),
            }
            for policy, report in reports.items()
        ],
    }


def _which_pair(backward: int, forward: int) -> str:
    if backward == forward:
        return f"One backward and the next forward of stage {backward}"
    return f"One backward of stage {backward} and the next forward, of stage {forward}"


def _verdict(reports: Mapping[str, Json], fastest: str) -> str:
    best = reports["best"]
    if best["ep_overlap"] or all(op["stream"] == "compute" for op in best["ops"]):
        return str(best["verdict"])
    step_ms = best["step_ms"]
    return (
        f"Use tp_overlap {fastest}: its step is {percent(1 - step_ms[fastest] / step_ms['none'])} "
        f"shorter than without overlap. In one pair, Pipeloom's cuts hide "
        f"{percent(best['hidden_fraction'])} of the collective time, and Paddle's "
        f"{percent(reports['paddle']['hidden_fraction'])}."
    )


def _pair_figures(report: Json | None) -> dict[str, str]:
    if report is None:
        return {}
    return {
        "pair": duration(report["overlapped_us"] / 1000),
        "hidden": percent(report["hidden_fraction"]),
        "cuts": str(len(report["backward_cuts"])),
    }
