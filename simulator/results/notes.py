"""A result's notes: settings that had no effect, and overlap that slows the step."""

from dataclasses import replace

from pipeloom.simulator.base.wording import percent, setting
from pipeloom.simulator.costs.prices import boundary_links
from pipeloom.simulator.engine.scorer import score
from pipeloom.simulator.plan.draft import Draft
from pipeloom.simulator.spec.framework_limits import limits_of
from pipeloom.simulator.spec.mesh import REPLICA_AXES
from pipeloom.simulator.spec.setup import MODEL_KEYS, RUN_KEYS, Setup

_READ_BESIDE_COSTS = ("layer_split", "seq_len", "tokens", "gpu_hour_price")
# {key: the axes without which it does nothing}
_NEEDS = {
    "zero": REPLICA_AXES,
    "sequence_parallel": ("tp",),
    "tp_overlap": ("tp",),
}
_NO_EXPERT_PAIRS = (
    "ep_overlap overlaps nothing here, since no pair shortens this step and fits. It needs a "
    "backward whose next forward has its input, as under DualPipeV or Interleaved1F1B."
)


def notes_on(draft: Draft) -> list[str]:
    setup = draft.setup
    notes = []
    used = set(boundary_links(draft.stages, setup.pp))
    for link, _ in setup.slow_links:
        if link not in used:
            notes.append(
                f"No message of this plan crosses link {link}, so its factor has no effect."
            )
    if setup.costs is not None:
        keys = setup.changed(("tp", "dp", *MODEL_KEYS, *RUN_KEYS))
        if unpriced := [key for key in keys if key not in _READ_BESIDE_COSTS]:
            notes.append(
                f"The times come from costs, so these shape a run but not this prediction: "
                f"{', '.join(unpriced)}."
            )
    else:
        notes += _ineffective_settings(setup) + _overlap_notes(draft)
    if setup.changed(["framework"]) and (why := limits_of(setup.framework).order_refusal(setup)):
        notes.append(why)
    if setup.gpu_hour_price is not None and setup.tokens is None:
        notes.append("gpu_hour_price has no effect without tokens, the length of the training.")
    return notes + setup.pricing_notes


def _ineffective_settings(setup: Setup) -> list[str]:
    return [
        f"{setting(key, getattr(setup, key))} has no effect while {_NEEDS[key][0]} is 1."
        for key in setup.changed(list(_NEEDS))
        if setup.mesh.size(_NEEDS[key]) == 1 and getattr(setup, key) != "none"
    ]


def _overlap_notes(draft: Draft) -> list[str]:
    if draft.setup.ep_overlap:
        return [] if draft.pairs else [_NO_EXPERT_PAIRS]
    policy = draft.setup.tp_overlap
    if draft.setup.tp == 1 or policy not in ("paddle", "best"):
        return []
    if not draft.pairs:
        reason = "shortens this step and fits" if policy == "best" else "can be cut by that rule"
        return [f"tp_overlap: {policy} overlaps nothing here, since no pair {reason}."]
    loss = score(draft) / score(replace(draft, pairs={})) - 1
    if loss <= 0:
        return []
    return [
        f"Overlap loses here: the step is {percent(loss)} longer than with whole jobs, because "
        "pairs wait for their forward's input. Use tp_overlap: best, or a schedule with slack "
        "such as Eager1F1B."
    ]
