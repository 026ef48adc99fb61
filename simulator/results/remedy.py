"""Finds the cheapest change of settings that makes a plan fit in memory, safely if it can."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import combinations
from math import gcd
from statistics import fmean
from typing import Any, NamedTuple

from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.wording import setting
from pipeloom.simulator.costs.fit import FITS, Fit
from pipeloom.simulator.engine.memory import draft_fit, peak_memory_gib, resident_gib, usable_gib
from pipeloom.simulator.engine.scorer import score
from pipeloom.simulator.plan.draft import Draft
from pipeloom.simulator.planning.drafts import draft_schedule, with_schedule
from pipeloom.simulator.planning.fitting import fit_recompute
from pipeloom.simulator.planning.layer_split import split_layers
from pipeloom.simulator.planning.overlap.pairs import add_pairs
from pipeloom.simulator.results.gpu_counts import fewest
from pipeloom.simulator.schedules import AUTO, SCHEDULES
from pipeloom.simulator.spec.mesh import REPLICA_AXES
from pipeloom.simulator.spec.setup import Setup

Changes = dict[str, Any]

_JOB_BUDGET = 3_000_000  # Over all the plans that are tried: a few seconds.
_MAX_LAYERS_TO_PAIR = 256  # Above this, overlap is planned for the chosen change alone.
_MOST_MEAN_PEAK = 1.15  # Over the limit. Moving layers to later ranks lowers the mean a little.
_LIGHTENED = 2  # So many of the changes with full recomputation are tried with less of it.


class _RemedyFields(NamedTuple):
    changes: Changes  # Scenario keys and their new values. The global batch stays the same.
    step_ms: float
    gpus: int


class Remedy(_RemedyFields):
    fit: Fit = "safe"  # It is no field, since remedies are public as 3-tuples.

    def __str__(self) -> str:
        *most, last = (
            f"{key} unset" if value is None else setting(key, value)
            for key, value in self.changes.items()
        )
        return f"{', '.join(most)} and {last}" if most else last


def find_remedy(draft: Draft) -> Remedy | None:
    """Return the change that fits at the least GPU time. Prefer the same GPUs, and one key.

    For a draft that is tight, return one that is safe on the same GPUs.
    """
    finder, fits = _Finder(draft), draft_fit(draft) != "no"
    best = finder.best(_on_the_same_gpus(finder.setup))
    if fits:
        return best if best and best.fit == "safe" else None
    return best or finder.on_more_gpus()


class _Finder:
    def __init__(self, draft: Draft) -> None:
        setup = draft.setup
        if setup.schedule == AUTO:  # Auto found no order that fits, so only other keys can help.
            setup = replace(setup, schedule=_low_memory_schedule(setup), any_placement=False)
        self.setup = self._ranked_on = setup
        self._tries = _JOB_BUDGET // sum(map(len, draft.jobs))
        layers = setup.model.layers if setup.model else 0
        if setup.ep_overlap:
            self._ranked_on = replace(setup, ep_overlap=False)
        elif setup.tp_overlap == "best" and layers > _MAX_LAYERS_TO_PAIR:
            self._ranked_on = replace(setup, tp_overlap="weight_grad")  # The same without pairs.

    def best(self, rounds: Iterable[list[Changes]]) -> Remedy | None:
        """Stop at the first round with a safe change. Failing that, take the first tight one."""
        best = None
        for options in rounds:
            tried = [_remedy(self._ranked_on, each) for each in options[: max(4, self._tries)]]
            self._tries -= len(tried)
            found = sorted(filter(None, tried), key=_preference)
            whole = [each for each in found if _recomputes_all(each.changes)]
            lighter = (_lightened(self._ranked_on, each.changes) for each in whole[:_LIGHTENED])
            own = min([*found, *filter(None, lighter)], key=_preference, default=None)
            if own and own.fit == "safe":
                best = own
                break
            best = best or own
        if best and self._ranked_on is not self.setup:
            return _remedy(self.setup, best.changes)
        return best

    def on_more_gpus(self) -> Remedy | None:
        setup = self.setup
        if setup.costs is not None:
            return None
        larger: dict[int, list[Changes]] = {}

        def fits_on(gpus: int) -> bool:
            layouts = _layouts(setup, gpus)
            larger[gpus] = [
                one for one in layouts if _remedy(self._ranked_on, _leanest(setup, one))
            ]
            return bool(larger[gpus])

        if (gpus := fewest(setup, fits_on, least=setup.gpus + 1, unit=setup.cp)) is None:
            return None
        leanest = [_leanest(setup, one) for one in larger[gpus]]
        lighter = [
            one | saver
            for one in larger[gpus]
            for saver in ({}, *_memory_savers(replace(setup, **one)))
        ]
        return self.best([lighter, leanest])


def _preference(remedy: Remedy) -> tuple[int, float]:
    return FITS.index(remedy.fit), remedy.step_ms


def _low_memory_schedule(setup: Setup) -> str:
    return "1F1B" if setup.virtual_stages == 1 else "Interleaved1F1B"


def _on_the_same_gpus(setup: Setup) -> Iterator[list[Changes]]:
    """Yield single changes, then two at once, then all."""
    savers = _memory_savers(setup)
    schedules = [{"schedule": name} for name in SCHEDULES if name != setup.schedule]
    yield _fitted_split(setup) + savers + schedules
    yield [one | other for one, other in combinations(savers, 2) if one.keys() != other.keys()] + [
        saver | schedule for saver in savers for schedule in schedules
    ]
    if setup.costs is None:
        yield [_leanest(setup, {})]


def _fitted_split(setup: Setup) -> list[Changes]:
    may_help = setup.costs is None and setup.pp > 1 and setup.layer_split != "fit"
    return [{"layer_split": "fit"}] * may_help


def _leanest(setup: Setup, layout: Changes) -> Changes:
    changed = replace(setup, **layout)
    savers = _memory_savers(changed) + _fitted_split(changed)
    return layout | {key: value for saver in savers for key, value in saver.items()}


def _layouts(setup: Setup, gpus: int) -> list[Changes]:
    """Return the ways to use more GPUs: by one axis, or with `tp` filling a node."""
    layouts: list[Changes] = []
    for key in ("tp", "pp", "dp"):
        size, rest = divmod(gpus, setup.gpus // getattr(setup, key))
        layouts += [{key: size}] * (not rest)
    pp, rest = divmod(gpus, setup.gpus // (setup.tp * setup.pp) * setup.gpus_per_node)
    if not rest and setup.tp < setup.gpus_per_node and pp != setup.pp:
        layouts.append({"tp": setup.gpus_per_node, "pp": pp})
    for layout in layouts:
        if "tp" not in layout or "pp" in layout:  # The batch stays, and its default would not.
            layout["micro_batches"] = setup.micro_batches * setup.dp // layout.get("dp", setup.dp)
        if "pp" in layout:  # Lists by stage do not suit another number of stages.
            by_stage = {"layer_split": "balanced", "recompute_layers": None}
            layout |= {key: by_stage[key] for key in by_stage if type(getattr(setup, key)) is tuple}
    batch = setup.global_batch_size
    return [layout for layout in layouts if replace(setup, **layout).global_batch_size == batch]


def _memory_savers(setup: Setup) -> list[Changes]:
    """Return the changes that save memory on the same GPUs, for each key the stronger last."""
    if setup.costs is not None:
        return []
    size, has_replicas = setup.micro_batch_size, setup.mesh.size(REPLICA_AXES) > 1
    options: list[Changes] = [
        *({"zero": stage} for stage in (1, 3) if has_replicas and stage > setup.zero),
        _more_expert_parallelism(setup),
        {"sequence_parallel": True} if setup.tp > 1 else {},
        {"flash_attention": True},
        {"recompute": "selective"} if setup.recompute == "none" else {},
        {"recompute_layers": None} if setup.recompute == "full" else {"recompute": "full"},
        *(
            {"micro_batch_size": smaller, "micro_batches": setup.micro_batches * size // smaller}
            for smaller in dict.fromkeys((size // 2, 1))
            if 0 < smaller < size and size % smaller == 0
        ),
    ]
    return [one for one in options if any(getattr(setup, key) != one[key] for key in one)]


def _more_expert_parallelism(setup: Setup) -> Changes:
    """Return the most that the experts and a pipeline rank's GPUs allow."""
    experts = setup.model.experts if setup.model else None
    return {"ep": setup.ep * gcd((experts or 1) // setup.ep, setup.mesh.size("expert_dp"))}


def _recomputes_all(changes: Changes) -> bool:
    return changes.get("recompute") == "full" or "recompute_layers" in changes


def _lightened(setup: Setup, changes: Changes) -> Remedy | None:
    """Return the same change, with only as many layers recomputed as each rank needs."""
    changed = _changed(setup, changes)
    fitted = changed and fit_recompute(draft_schedule(changed))
    if not (changed and fitted and fitted.setup.recompute_layers):
        return None
    changes = changes | {"recompute_layers": fitted.setup.recompute_layers}
    as_ruled = replace(fitted.setup, layer_split=changed.layer_split)
    split = split_layers(as_ruled, [stage.rank for stage in fitted.stages])
    if changed.layer_split == "fit" or split != fitted.setup.layer_split:
        changes["layer_split"] = fitted.setup.layer_split
    return _remedy(setup, changes)


def _changed(setup: Setup, changes: Changes) -> Setup | None:
    keys = {key: value for key, value in changes.items() if key != "schedule"}
    if setup.own_jobs is not None and keys.keys() & {"pp", "micro_batches"}:
        return None
    try:
        return with_schedule(replace(setup, **keys), changes.get("schedule", setup.schedule))
    except InputError:
        return None


def _may_be_fitted(setup: Setup) -> bool:
    """Fitting a split is slow, and hopeless unless some ranks have room for the others' excess."""
    draft = draft_schedule(replace(setup, layer_split="balanced"))
    peaks, limit_gib = peak_memory_gib(draft), usable_gib(draft)
    return min(peaks) <= limit_gib and fmean(peaks) <= _MOST_MEAN_PEAK * limit_gib


def _remedy(setup: Setup, changes: Changes) -> Remedy | None:
    """Return None unless the changed plan fits."""
    if (changed := _changed(setup, changes)) is None:
        return None
    if changed.layer_split == "fit" and not _may_be_fitted(changed):
        return None
    draft = draft_schedule(changed)
    if max(resident_gib(draft, rank) for rank in range(changed.pp)) > usable_gib(draft):
        return None
    if draft_fit(draft) == "no" or (fit := draft_fit(draft := add_pairs(draft))) == "no":
        return None
    if changed.virtual_stages != setup.virtual_stages:
        changes = changes | {"virtual_stages": changed.virtual_stages}
    remedy = Remedy(changes, score(draft), changed.gpus)
    remedy.fit = fit
    return remedy
