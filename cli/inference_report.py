"""A simulated generation in the terminal."""

from rich.console import Group

from pipeloom.cli.chart import timeline_chart
from pipeloom.cli.output import console, say, table
from pipeloom.cli.results import heading, say_notes
from pipeloom.simulator import InferenceResult
from pipeloom.simulator.base.wording import duration, memory, percent


def print_inference(result: InferenceResult) -> None:
    setup, out = result.setup, console()
    tokens = f"({setup.prompt_len} + {setup.new_tokens} new)"
    say(heading(setup, tokens), "bold")
    figures = table("Prompts", "First token", "Per token", "Tokens/s", "Total", "Bubble", "Fit")
    figures.add_row(
        f"{setup.global_batch_size:,}",
        duration(result.time_to_first_token_ms),
        duration(result.time_per_token_ms) if result.time_per_token_ms else "-",
        f"{result.tokens_per_s:,.0f}",
        duration(result.step_ms),
        percent(result.bubble),
        result.fit,
    )
    out.print(Group("", figures, "", timeline_chart(result.timeline, out.width)))
    say("F a pass over a micro-batch's prompts or newest tokens  · idle", "dim")
    say("")
    say(f"Layers by rank: {', '.join(map(str, result.layer_split))}.")
    say(f"Cache by rank: {', '.join(map(memory, result.cache_gib))}.")
    say(f"Peak memory by rank: {', '.join(map(memory, result.peak_memory_gib))}.")
    say_notes(result.notes)
    say(_verdict(result), "bold")


def _verdict(result: InferenceResult) -> str:
    setup, best = result.setup, result.best_micro_batch_size
    short = "" if result.fits else f"The fullest rank is {memory(-result.headroom_gib)} short. "
    if best is None:
        return f"{short}No micro-batch size fits. Lower the batch, or raise pp or tp."
    if best == setup.micro_batch_size:
        return f"The best micro-batch size for these prompts is this one, {best}."
    return (
        f"{short}The best micro-batch size for these prompts is {best}, at "
        f"{result.best_tokens_per_s:,.0f} tokens/s: --micro-batch-size {best} "
        f"--global-batch-size {setup.global_batch_size}."
    )
