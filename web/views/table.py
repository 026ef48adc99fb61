"""A simulated plan as a row of a table, in the words that the command line uses too."""

from pipeloom.simulator.base.wording import duration, memory, percent
from pipeloom.simulator.results.result import Result
from pipeloom.simulator.results.summary import budget_figures, expert_axes, switch_words
from pipeloom.simulator.results.verdict import excess
from pipeloom.simulator.searching.answer import schedule_label
from pipeloom.simulator.spec.setup import Setup
from pipeloom.web.figures.style import STYLES, Json

_MS_IN = {"s": 1000.0, "ms": 1.0, "µs": 0.001}
# What a table has room for, when the key is not at its default.
_SWITCH_WORDS = {
    "cp_exchange": "cp {}",
    "sequence_parallel": "seq. parallel",
    "tp_overlap": "overlap {}",
    "scatter_gather": "no scatter",
    "p2p_overlap": "blocking p2p",
}


def result_row(result: Result, best: Result) -> Json:
    """Figures that a scenario does not have, such as MFU without a model, are left out."""
    figures = {
        "step": duration_like(result.step_ms, best.step_ms),
        "bubble": percent(result.bubble),
    }
    if result.typical_error:
        figures["error"] = f"±{result.typical_error:.0%}"
    if result is not best and best.step_ms:
        figures["against_best"] = change(result.step_ms, best.step_ms)
    if result.mfu is not None and result.tokens_per_s is not None:
        figures |= {"mfu": percent(result.mfu), "tokens_per_s": f"{result.tokens_per_s:,.0f}"}
    if peak_gib := max(result.peak_memory_gib):
        figures["peak"] = memory(peak_gib)
        figures["headroom"] = memory(result.headroom_gib).replace("-", "−")
    return {
        "schedule": result.schedule,
        "step_ms": result.step_ms,
        "fits": result.fits,
        "fit": result.fit,
        "warning": fit_warning(result),
        "figures": figures | budget_figures(result),
    }


def plan_label(setup: Setup) -> str:
    return ", ".join([str(setup.mesh), *expert_axes(setup), schedule_label(setup)])


def plan_switches(setup: Setup) -> str:
    words = {key: word.format(getattr(setup, key)) for key, word in _SWITCH_WORDS.items()}
    words = switch_words(setup) | words
    words["layer_split"] = "even split" if setup.layer_split == "even" else "fitted split"
    return ", ".join(words[key] for key in setup.changed(list(words)))


def duration_like(ms: float, other_ms: float) -> str:
    """Return a time in the unit that suits another, so that a column has one unit."""
    unit = duration(other_ms).rpartition(" ")[2]
    value = ms / _MS_IN[unit]
    return f"{value:,.4g} {unit}" if value < 1000 else f"{value:,.0f} {unit}"


def change(ms: float, reference_ms: float) -> str:
    return f"{ms / reference_ms - 1:+.1%}".replace("-", "−")


def counted(count: int, one: str, many: str | None = None) -> str:
    return f"{count:,} {one if count == 1 else many or f'{one}s'}"


def fit_warning(result: Result) -> str | None:
    """Return what to say wherever a plan that is not safe is studied, saved or run."""
    if result.fit == "tight":
        spare = memory(result.headroom_gib)
        return f"This plan is tight: with {spare} to spare, it may run out of memory."
    return None if result.fits else f"This plan does not fit: {excess(result)}."


def setup_facts(setup: Setup) -> list[str]:
    layout = [str(setup.mesh), *expert_axes(setup)]
    batch = counted(setup.micro_batches, "micro-batch", "micro-batches")
    if setup.costs is not None or setup.model is None:
        return ["Direct costs", *layout, batch]
    switches = {
        f"FSDP (zero {setup.zero})": setup.zero > 1,
        "FP8": setup.fp8,
        f"LoRA rank {setup.lora_rank}": setup.lora_rank,
        f"priced as {setup.framework.name}": setup.changed(["framework"]),
    }
    return [
        setup.model_name
        or f"{counted(setup.model.layers, 'layer')} of width {setup.model.hidden:,}",
        f"{setup.gpus:,} × {setup.device_name or 'custom device'}",
        *layout,
        f"{batch} of {setup.micro_batch_size} × {setup.seq_len:,} tokens",
        *(words for words, is_on in switches.items() if is_on),
    ]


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
