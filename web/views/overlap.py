"""One backward/forward pair without overlap, with Paddle's cuts and with Pipeloom's."""

from collections.abc import Mapping
from typing import Any

from pipeloom.simulator.files.schema import Schema
from pipeloom.simulator.overlap.report import overlap_reports
from pipeloom.simulator.scenario import Scenario
from pipeloom.simulator.wording import duration, percent
from pipeloom.web.figures.overlap import overlap_chart
from pipeloom.web.figures.style import Json
from pipeloom.web.views.inputs import from_panel

_TITLES = {
    "none": "No overlap",
    "weight_grad": "Under the weight gradient",
    "paddle": "Paddle's cuts",
    "best": "Pipeloom's cuts",
}
_OPS_IN_FIRST_LOOK = 120  # About two layers; a whole stage's ops are too narrow to read.


def overlap_view(scenario: Scenario, options: Mapping[str, Any]) -> Json:
    Schema.parse(options)
    scenario = from_panel(scenario)
    reports: dict[str, Json] = {
        policy: report.to_dict() for policy, report in overlap_reports(scenario).items()
    }
    best = reports["best"]
    ends_us = sorted(op["end_us"] for op in reports["none"]["ops"])
    return {
        "verdict": best["verdict"],
        "facts": [f"One backward and the next forward of stage {best['stage']}", scenario.schedule],
        "first_look_ms": ends_us[:_OPS_IN_FIRST_LOOK][-1] / 1000,
        "rows": [
            {
                "policy": policy,
                "title": _TITLES[policy],
                "is_best": policy == min(best["step_ms"], key=best["step_ms"].get),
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


def _pair_figures(report: Json | None) -> dict[str, str]:
    if report is None:
        return {}
    return {
        "pair": duration(report["overlapped_us"] / 1000),
        "hidden": percent(report["hidden_fraction"]),
        "cuts": str(len(report["backward_cuts"])),
    }
