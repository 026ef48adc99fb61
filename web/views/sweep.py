"""Every schedule over a range of one setting: where the winner changes."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import Any, Literal, NamedTuple

from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.wording import percent
from pipeloom.simulator.engine.memory import peak_memory_gib
from pipeloom.simulator.engine.scorer import score
from pipeloom.simulator.planning.drafts import with_schedule
from pipeloom.simulator.planning.planner import make_draft
from pipeloom.simulator.results.choice import Standing, in_order
from pipeloom.simulator.schedules import SCHEDULES
from pipeloom.simulator.spec.resolver import resolve
from pipeloom.simulator.spec.scenario import Scenario
from pipeloom.simulator.spec.setup import Setup
from pipeloom.simulator.spec.setup_checks import check_setup
from pipeloom.web.figures.style import Json
from pipeloom.web.figures.sweep import Outcome, sweep_figure
from pipeloom.web.views.inputs import RunnerOptions, from_panel
from pipeloom.web.views.table import duration_like, setup_facts

_BASELINE = "1F1B"
_MICRO_BATCHES_PER_RANK = (0.5, 1, 1.5, 2, 3, 4, 6, 8, 16)
_DEGREES = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_GBIT_S = (1, 2.5, 5, 10, 25, 50, 100, 200, 400, 800)
_TRANSFER_OVER_FORWARD = (0, 0.05, 0.1, 0.25, 0.5, 0.75, 1, 1.5, 2)


class _SweepOptions(RunnerOptions):
    over: Literal["micro_batches", "link", "cp", "ep"] = "micro_batches"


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
    asked = _SweepOptions.parse(options)
    base = resolve(asked.priced(from_panel(scenario)))
    key, title, setups = _AXES[asked.over](base)
    points = {value: dict(_scores(setup, asked)) for value, setup in setups.items()}
    points = {value: scored for value, scored in points.items() if scored}
    if not points:
        raise InputError("no named schedule can run this scenario.")
    outcomes: dict[str, dict[int, Outcome]] = {}
    least_ms = min(one.step_ms for scored in points.values() for one in scored.values())
    baseline = next(name for name in (_BASELINE, *SCHEDULES) if name in points[min(points)])
    points = {value: scored for value, scored in points.items() if baseline in scored}
    fastest_ms: dict[float, float] = {}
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
            fastest_ms[value] = step_ms
            step = duration_like(step_ms, least_ms)
            figures |= {"winner": fitting[0], "step": step, "gain": percent(gain)}
            figures["runner_up"] = "".join(fitting[1:2])
        winners.append(fitting[0] if fitting else None)
        fit = scored[fitting[0]].standing.fit if fitting else None
        changes = {key: value} | _with_it(base, setups[value], key)
        rows.append({"value": value, "changes": changes, "fit": fit, "figures": figures})
    verdict = _verdict(key.removeprefix("costs."), dict(zip(points, winners)))
    if asked.over in ("cp", "ep") and fastest_ms:  # These points do the same work on the same GPUs.
        verdict += f" The step is shortest at {key} {min(fastest_ms, key=fastest_ms.__getitem__)}."
    return {
        "verdict": verdict,
        "facts": setup_facts(base) + asked.facts,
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


def _over_cp(base: Setup) -> _Axis:
    """Context-parallel peers take the place of replicas, so the GPUs and the batch stay."""
    peers, batches = base.cp * base.dp, base.dp * base.micro_batches
    setups: dict[float, Setup] = {
        cp: replace(
            base,
            cp=cp,
            dp=peers // cp,
            micro_batches=batches * cp // peers,
            cp_exchange=base.cp_exchange if cp > 1 else "ring",
        )
        for cp in sorted({*_DEGREES, base.cp})
        if base.costs is None and peers % cp == 0 and batches * cp % peers == 0
    }
    if len(setups := _valid(setups)) < 2:
        raise InputError(
            "a sweep over cp turns replicas into context-parallel peers. It needs a model, and an "
            "even dp.",
            "dp",
        )
    return _Axis("cp", "Context-parallel degree, on the same GPUs", setups)


def _over_ep(base: Setup) -> _Axis:
    setups: dict[float, Setup] = {
        ep: replace(
            base,
            ep=ep,
            ep_overlap=base.ep_overlap and ep > 1,
            expert_imbalance=base.expert_imbalance if ep > 1 else 1.0,
        )
        for ep in sorted({*_DEGREES, base.ep})
    }
    if base.costs is not None or len(setups := _valid(setups)) < 2:
        raise InputError(
            "a sweep over ep needs a model with experts, and several GPUs on a pipeline rank to "
            "spread them over.",
            "ep",
        )
    return _Axis("ep", "Expert-parallel degree", setups)


_AXES = {"micro_batches": _over_micro_batches, "link": _over_link, "cp": _over_cp, "ep": _over_ep}


def _valid(setups: Mapping[float, Setup]) -> dict[float, Setup]:
    valid = {}
    for value, setup in setups.items():
        with suppress(InputError):
            check_setup(setup)
            valid[value] = setup
    return valid


def _with_it(base: Setup, setup: Setup, key: str) -> Json:
    """Return the other keys that a point changes."""
    keys = ("dp", "micro_batches", "cp_exchange", "ep_overlap", "expert_imbalance")
    changed = {each for each in keys if getattr(setup, each) != getattr(base, each)} - {key}
    return {each: getattr(setup, each) for each in sorted(changed)}


def _scores(setup: Setup, asked: RunnerOptions) -> Iterator[tuple[str, _Scored]]:
    """Yield the named schedules that can run `setup`. Auto would spend its budget on each point."""
    for name in SCHEDULES:
        with suppress(InputError):
            draft = make_draft(asked.as_run(with_schedule(setup, name)))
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
