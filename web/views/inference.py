"""Generation: how soon and how fast the tokens come, each rank's memory, and the timeline."""

from collections.abc import Mapping
from typing import Any

from pipeloom.simulator.base.wording import duration, memory, percent
from pipeloom.simulator.inference.result import InferenceResult, simulate_inference
from pipeloom.simulator.results.summary import expert_axes
from pipeloom.simulator.spec.scenario import Scenario
from pipeloom.web.figures.style import Json
from pipeloom.web.figures.timeline import WHOLE_STEP, Window, timeline_chart
from pipeloom.web.views.inputs import WindowOptions


def inference_view(scenario: Scenario, _: Mapping[str, Any]) -> Json:
    result = simulate_inference(scenario)
    setup, best = result.setup, result.best_micro_batch_size
    batch = {"global_batch_size": setup.global_batch_size}
    ranks = zip(result.layer_split, result.weights_gib, result.cache_gib, result.peak_memory_gib)
    return {
        "verdict": _verdict(result),
        "fits": result.fits,
        "facts": [
            setup.model_name or "Inline model",
            f"{setup.gpus:,} × {setup.device_name or 'custom device'}",
            str(setup.mesh),
            *expert_axes(setup),
            f"batch {setup.global_batch_size:,}, in micro-batches of {setup.micro_batch_size:,}",
            f"{setup.prompt_len:,} + {setup.new_tokens:,} new tokens",
        ],
        "notes": result.notes,
        "figures": _figures(result),
        "ranks": [
            {"rank": f"{rank}", "layers": f"{layers}"}
            | dict(zip(("weights", "cache", "peak"), map(memory, sizes_gib)))
            for rank, (layers, *sizes_gib) in enumerate(ranks)
        ],
        "better": None
        if best in (None, setup.micro_batch_size)
        else {"micro_batch_size": best, "micro_batches": None} | batch,
        "chart": _chart(result),
    }


def inference_window_view(scenario: Scenario, options: Mapping[str, Any]) -> Json:
    return _chart(simulate_inference(scenario), WindowOptions.parse(options).window)


def _figures(result: InferenceResult) -> dict[str, str]:
    per_token_ms = result.time_per_token_ms
    return {
        "Time to first token": duration(result.time_to_first_token_ms),
        **({} if per_token_ms is None else {"Time per token": duration(per_token_ms)}),
        "Tokens per second": f"{result.tokens_per_s:,.0f}",
        "Whole batch": duration(result.step_ms),
        "Headroom": memory(result.headroom_gib).replace("-", "−")
        + ", tight" * (result.fit == "tight"),
    }


def _verdict(result: InferenceResult) -> str:
    best = result.best_micro_batch_size
    opening = f"{result.tokens_per_s:,.0f} tokens/s:"
    if not result.fits:
        opening = f"It does not fit: the fullest rank is {memory(-result.headroom_gib)} short, and"
    if best is None:
        return f"{opening} no micro-batch size fits. Lower the batch, or raise pp or tp."
    if best == result.setup.micro_batch_size:
        return f"{opening} no other micro-batch size is faster for these prompts."
    return (
        f"{opening} micro-batches of {best:,} would give {result.best_tokens_per_s:,.0f} tokens/s."
    )


def _chart(result: InferenceResult, window: Window = WHOLE_STEP) -> Json:
    count = result.setup.micro_batches
    usable_gib = max(result.peak_memory_gib) + result.headroom_gib
    return timeline_chart(result.timeline, window, usable_gib, generating=count) | {
        "title": "Generation",
        "caption": f"{duration(result.step_ms)} · bubble {percent(result.bubble)} · "
        "one token's passes are pale, and the next one's dark",
        "warning": {"tight": "tight", "no": "does not fit"}.get(result.fit),
    }
