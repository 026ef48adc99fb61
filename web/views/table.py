"""A simulated plan as a row of a table, in the words that the command line uses too."""

from pipeloom.simulator.base.wording import duration, memory, percent
from pipeloom.simulator.results.result import Result
from pipeloom.simulator.results.summary import budget_figures
from pipeloom.web.figures.style import STYLES, Json


def result_row(result: Result, best: Result) -> Json:
    """Figures that a scenario does not have, such as MFU without a model, are left out."""
    figures = {"step": duration(result.step_ms), "bubble": percent(result.bubble)}
    if result is not best and best.step_ms:
        figures["against_best"] = f"{result.step_ms / best.step_ms - 1:+.1%}".replace("-", "−")
    if result.mfu is not None and result.tokens_per_s is not None:
        figures |= {"mfu": percent(result.mfu), "tokens_per_s": f"{result.tokens_per_s:,.0f}"}
    if peak_gib := max(result.peak_memory_gib):
        figures["peak"] = memory(peak_gib)
        figures["headroom"] = memory(result.headroom_gib).replace("-", "−")
        figures["headroom"] += ", tight" * (result.fit == "tight")
    return {
        "schedule": result.schedule,
        "step_ms": result.step_ms,
        "fits": result.fits,
        "fit": result.fit,
        "figures": figures | budget_figures(result),
    }


def breakdown_parts(result: Result) -> list[Json]:
    """Parts without a style of their own are the collectives that close the step."""
    by_style = dict.fromkeys(STYLES, 0.0)
    for name, ms in result.breakdown_ms.items():
        by_style[name if name in STYLES else "communication"] += ms
    return [
        {"style": style, "ms": ms, "text": f"{duration(ms)}, {percent(ms / result.step_ms)}"}
        for style, ms in by_style.items()
        if ms > 0
    ]
