"""Every schedule over a range of micro-batch counts or link speeds: where the winner changes."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import Any, Literal, NamedTuple

from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.schema import Schema
from pipeloom.simulator.base.wording import duration, percent
from pipeloom.simulator.engine.memory import peak_memory_gib
from pipeloom.simulator.engine.scorer import score
from pipeloom.simulator.planning.drafts import with_schedule
from pipeloom.simulator.planning.planner import make_draft
from pipeloom.simulator.results.choice import Standing, in_order
from pipeloom.simulator.schedules import SCHEDULES
from pipeloom.simulator.spec.resolver import resolve
from pipeloom.simulator.spec.scenario import Scenario
from pipeloom.simulator.spec.setup import Setup
from pipeloom.web.figures.style import Json
from pipeloom.web.figures.sweep import Outcome, sweep_figure
from pipeloom.web.views.inputs import from_panel

_BASELINE = "1F1B"
_MICRO_BATCHES_PER_RANK = (0.5, 1, 1.5, 2, 3, 4, 6, 8, 16)
_GBIT_S = (1, 2.5, 5, 10, 25, 50, 100, 200, 400, 800)
_TRANSFER_OVER_FORWARD = (0, 0.05, 0.1, 0.25, 0.5, 0.75, 1, 1.5, 2)


class _SweepOptions(Schema):
    over: Literal["micro_batches", "link"] = "micro_batches"


class _Axis(NamedTuple):
    key: str  # Dotted, as in the side panel.
    title: str
    setups: dict[float, Setup]


class _Scored(NamedTuple):
    standing: Standing
    step_ms: float
    total_gib: float

    @property
    def fits(self) -> bool:
        return self.standing.fit != "no"


def sweep_view(scenario: Scenario, options: Mapping[str, Any]) -> Json:
    over = _SweepOptions.parse(options).over
    base = resolve(from_panel(scenario))
    key, title, setups = _over_micro_batches(base) if over == "micro_batches" else _over_link(base)
    points = {value: scored for value, setup in setups.items() if (scored := dict(_scores(setup)))}
    if not points:
        raise InputError("no named schedule can run this scenario.")
    outcomes: dict[str, dict[int, Outcome]] = {}
    baseline = next(name for name in (_BASELINE, *SCHEDULES) if name in points[min(points)])
    winners, rows = [], []
    for index, (value, scored) in enumerate(points.items()):
        baseline_ms = scored[baseline].step_ms
        for name, one in scored.items():
            gain = 1 - one.step_ms / baseline_ms if baseline_ms else 0.0
            outcomes.setdefault(name, {})[index] = Outcome(one.step_ms, gain, one.fits)
        fitting = [name for name in _ranked(scored) if scored[name].fits]
        figures = {"value": f"{value:g}", "winner": "none fits"}
        if fitting:
            step_ms, gain, _ = outcomes[fitting[0]][index]
            figures |= {"winner": fitting[0], "step": duration(step_ms), "gain": percent(gain)}
            figures["runner_up"] = "".join(fitting[1:2])
        winners.append(fitting[0] if fitting else None)
        rows.append({"value": value, "figures": figures})
    return {
        "verdict": _verdict(key.removeprefix("costs."), dict(zip(points, winners))),
        "fits": any(winners),
        "key": key,
        "title": title,
        "baseline": baseline,
        "rows": rows,
        "figure": sweep_figure(title, list(points), outcomes, winners, baseline),
    }


def _over_micro_batches(base: Setup) -> _Axis:
    counts = {max(1, round(base.pp * share)) for share in _MICRO_BATCHES_PER_RANK}
    counts.add(base.micro_batches)
    return _Axis(
        "micro_batches",
        "Micro-batches",
        {count: replace(base, micro_batches=count) for count in sorted(counts)},
    )


def _over_link(base: Setup) -> _Axis:
    costs = base.costs
    if costs is None:
        if base.gpus <= base.gpus_per_node:
            raise InputError(
                f"all {base.gpus} GPUs share one node, so the network is not used. Lower "
                "gpus_per_node, or use more GPUs.",
                "gpus_per_node",
            )
        rates = sorted({*_GBIT_S, base.inter_node_gbit_s})
        setups = {rate: replace(base, inter_node_gbit_s=rate) for rate in rates}
        return _Axis("inter_node_gbit_s", "Network per GPU, Gbit/s", setups)
    forward_ms = max(costs.forward_ms) if isinstance(costs.forward_ms, tuple) else costs.forward_ms
    times = {float(f"{share * forward_ms:.3g}") for share in _TRANSFER_OVER_FORWARD}
    setups = {
        ms: replace(base, costs=costs.model_copy(update={"p2p_ms": ms}))
        for ms in sorted({*times, costs.p2p_ms})
    }
    return _Axis("costs.p2p_ms", "Transfer time, ms", setups)


def _scores(setup: Setup) -> Iterator[tuple[str, _Scored]]:
    """Yield the named schedules that can run `setup`. Auto would spend its budget on each point."""
    for name in SCHEDULES:
        with suppress(InputError):
            draft = make_draft(with_schedule(setup, name))
            peaks = peak_memory_gib(draft)
            step_ms = float(f"{score(draft):.10g}")  # Times that differ by rounding are a tie.
            yield name, _Scored(Standing.of(setup, step_ms, max(peaks)), step_ms, sum(peaks))


def _ranked(scored: Mapping[str, _Scored]) -> list[str]:
    """Return the schedules in a comparison's order."""
    leanest_first = sorted(scored, key=lambda name: round(scored[name].total_gib, 6))
    return in_order(leanest_first, lambda name: scored[name].standing)


def _verdict(key: str, winners: Mapping[float, str | None]) -> str:
    runs = [(name, [*values]) for name, values in groupby(winners, key=winners.__getitem__)]
    stretches = [
        f"{f'{name} wins' if name else 'nothing fits'} "
        + (f"from {values[0]:g} to {values[-1]:g}" if values[1:] else f"at {values[0]:g}")
        for name, values in runs
    ]
    return f"By {key}: {'; '.join(stretches)}."
