"""Each rank's peak memory by part, against what is safe and what fits."""

from pipeloom.simulator.base.wording import memory
from pipeloom.simulator.costs.fit import memory_limits
from pipeloom.simulator.results.result import Result
from pipeloom.web.figures.style import Json, Style

_PARTS = {
    "weights": Style("Weights", "forward"),
    "gradients": Style("Gradients", "backward"),
    "optimizer_state": Style("Optimizer state", "optimizer"),
    "fsdp": Style("FSDP in flight", "communication", "gathered weights, whole gradients", "."),
    "buffers": Style("Buffers", "communication", "transfers, scratch space and FP8 weights"),
    "activations": Style("Activations", "weight-grad", "at the peak, with a job's workspace"),
}
_PART_OF = {"gathered_weights": "fsdp", "unsharded_gradients": "fsdp"}
_NOTHING_GIB = 1e-6


def rank_memory(result: Result) -> Json | None:
    """Return None where the scenario says nothing about memory."""
    peaks = result.peak_memory_gib
    if not max(peaks):
        return None
    limits = memory_limits(result.setup)
    ranks: list[Json] = []
    for costs, peak_gib in zip(result.outline.costs.ranks, peaks):
        parts = dict.fromkeys(_PARTS, 0.0)
        for name, gib in costs.resident_gib.items():
            parts[name if name in parts else _PART_OF.get(name, "buffers")] += gib
        parts["activations"] += peak_gib - sum(parts.values())
        listed = [
            {"style": part, "gib": gib, "text": memory(gib)}
            for part, gib in parts.items()
            if gib > _NOTHING_GIB
        ]
        ranks.append({"parts": listed, "peak": memory(peak_gib), "fit": limits.fit(peak_gib)})
    used = {part["style"] for rank in ranks for part in rank["parts"]}
    caption = f"{memory(limits.usable_gib)} usable"
    if limits.safe_gib < limits.usable_gib:
        caption = f"safe up to {memory(limits.safe_gib)} · {caption}"
    return limits._asdict() | {
        "ranks": ranks,
        "scale_gib": max(limits.usable_gib, *peaks),
        "caption": caption,
        "legend": {
            part: style._asdict() | {"order": order}
            for order, (part, style) in enumerate(_PARTS.items())
            if part in used
        },
    }
