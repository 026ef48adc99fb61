"""One backward/forward pair without overlap and with it: the tensor peers' or the experts'."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from pipeloom.simulator.base.wording import percent
from pipeloom.simulator.planning.overlap.paddle import WINDOW_US
from pipeloom.simulator.results.overlap_report import OverlapReport, Policy, overlap_reports
from pipeloom.simulator.spec.resolver import resolve
from pipeloom.simulator.spec.scenario import Scenario
from pipeloom.simulator.spec.setup import Setup
from pipeloom.web.figures.overlap import overlap_chart
from pipeloom.web.figures.style import Json
from pipeloom.web.views.inputs import RunnerOptions, from_panel
from pipeloom.web.views.table import duration_like, setup_facts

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
_WITHOUT_EP_OVERLAP = "These steps are without ep_overlap."
_CLOSE_UP = slice(30, 60)  # About one layer's ops, past those of the head.
_NO_GAIN = 0.005  # Far below the cost model's error.

_Reports = dict[Policy, OverlapReport]


class _OverlapOptions(RunnerOptions):
    traffic: Literal["tensor", "experts"] = "experts"
    """Whose collectives to hide, where experts are spread over GPUs."""


def overlap_view(scenario: Scenario, options: Mapping[str, Any]) -> Json:
    asked = _OverlapOptions.parse(options)
    scenario = from_panel(scenario)
    setup = resolve(scenario)
    of_experts = setup.ep > 1 and asked.traffic == "experts"
    reports = overlap_reports(scenario.replace(ep_overlap=of_experts))
    best = reports["best"]
    rows = [_row(setup, asked, {"tp_overlap": mode}, mode, ms) for mode, ms in best.step_ms.items()]
    if of_experts:
        del reports["paddle"]
        rows = [
            _row(setup, asked, {"ep_overlap": False}, "none", best.ep_step_ms["off"]),
            _row(setup, asked, {"ep_overlap": True}, "best", best.ep_step_ms["on"]),
        ]
    fastest = min(rows, key=lambda row: (bool(row["refusal"]), round(row["step_ms"], 6)))
    for row in rows:
        row["is_best"] = row is fastest
        row["figures"] = _pair_figures(reports.get(row["policy"]), reports["none"])
        row["figures"]["step"] = duration_like(row["step_ms"], fastest["step_ms"])
    ops = {policy: report.to_dict()["ops"] for policy, report in reports.items()}
    ends_ms = sorted(op["end_us"] / 1000 for op in ops["none"])
    close_up_ms = ends_ms[_CLOSE_UP] if len(ends_ms) >= _CLOSE_UP.stop else [0.0, ends_ms[-1]]
    traffic = "tensor_parallel" if setup.tp > 1 else "context_parallel"
    traffic = "expert_parallel" if of_experts else traffic
    has_paddles = "paddle" in reports and bool(reports["paddle"].cuts.backward)
    return {
        "verdict": best.verdict if of_experts else _verdict(setup, reports, fastest),
        "facts": [setup.schedule, *setup_facts(setup)[2:-1], _which_pair(best)],
        "notes": [_PADDLES_RULE] * has_paddles
        + [_WITHOUT_EP_OVERLAP] * (setup.ep_overlap and not of_experts),
        "has_experts": setup.ep > 1,
        "close_up_ms": (close_up_ms[0], close_up_ms[-1]),
        "rows": rows,
        "charts": [
            overlap_chart(ops[policy], traffic)
            | {
                "title": _TITLES[policy],
                "caption": "{pair} · {hidden} of collective time hidden".format_map(
                    _pair_figures(report, reports["none"])
                ),
            }
            for policy, report in reports.items()
        ],
    }


def _row(setup: Setup, asked: RunnerOptions, changes: Json, policy: str, step_ms: float) -> Json:
    return {
        "policy": policy,
        "title": _TITLES[policy],
        "changes": changes,
        "step_ms": step_ms,
        "refusal": asked.refusal(replace(setup, **changes), *changes),
    }


def _which_pair(report: OverlapReport) -> str:
    backward, forward = report.stage, report.forward_stage
    if backward == forward:
        return f"one backward and the next forward of stage {backward}"
    return f"one backward of stage {backward} and the next forward, of stage {forward}"


def _verdict(setup: Setup, reports: _Reports, fastest: Json) -> str:
    best = reports["best"]
    if not best.lists.collective_us:
        return "There are no tensor-parallel collectives to hide."
    gain = 1 - fastest["step_ms"] / best.step_ms["none"]
    in_one_pair = (
        f"Pipeloom's cuts hide {percent(best.hidden_fraction)} of the collective time, and "
        f"Paddle's {percent(reports['paddle'].hidden_fraction)}."
    )
    if gain < _NO_GAIN:
        return (
            f"Nothing is left to hide under {setup.schedule}: no tp_overlap that it can use "
            f"shortens its step by even {percent(_NO_GAIN)}. In one pair alone, {in_one_pair}"
        )
    if min(best.step_ms["best"], best.step_ms["paddle"]) >= best.step_ms["none"]:
        in_one_pair += " Under this schedule, neither shortens the step."
    return (
        f"Use tp_overlap {fastest['policy']}: the step of {setup.schedule} is {percent(gain)} "
        f"shorter than without overlap. In one pair, {in_one_pair}"
    )


def _pair_figures(report: OverlapReport | None, longest: OverlapReport) -> dict[str, str]:
    if report is None:
        return {}
    return {
        "pair": duration_like(report.timing.end_us / 1000, longest.timing.end_us / 1000),
        "hidden": percent(report.hidden_fraction),
        "cuts": str(len(report.cuts.backward)),
    }
