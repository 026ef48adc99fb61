"""The answer to "how fast will this layout generate?"."""

from dataclasses import replace
from functools import cached_property
from math import isqrt
from statistics import fmean
from typing import Any

from pipeloom.simulator.base.errors import InputError, LimitError
from pipeloom.simulator.base.limits import MAX_JOBS, MAX_MICRO_BATCHES, MAX_SIZE
from pipeloom.simulator.base.wording import duration
from pipeloom.simulator.costs.fit import Fit, fit_of
from pipeloom.simulator.costs.resident_memory import reserve_gib
from pipeloom.simulator.costs.workload import workload_of
from pipeloom.simulator.engine.timeline import Timeline
from pipeloom.simulator.inference import costs
from pipeloom.simulator.inference.passes import Passes
from pipeloom.simulator.inference.stages import TRAINING_KEYS, plan_inference, resolve_inference
from pipeloom.simulator.spec.models.parameters import active_parameter_count, parameter_count
from pipeloom.simulator.spec.scenario import Scenario
from pipeloom.simulator.spec.setup import Setup

_FIGURES = (
    "time_to_first_token_ms",
    "time_per_token_ms",
    "tokens_per_s",
    "step_ms",
    "bubble",
    "cache_gib",
    "weights_gib",
    "peak_memory_gib",
    "fits",
    "fit",
    "headroom_gib",
    "layer_split",
    "parameters",
    "active_parameters",
    "best_micro_batch_size",
    "best_tokens_per_s",
    "notes",
)


def simulate_inference(scenario: Scenario) -> "InferenceResult":
    """Simulate a batch of prompts that all arrive at once, and each get `new_tokens` tokens."""
    if not isinstance(scenario, Scenario) or scenario.mode != "inference":
        raise InputError("simulate_inference takes a Scenario with mode: inference.", "mode")
    setup = resolve_inference(scenario)
    for key in ("prompt_len", "new_tokens"):
        if getattr(setup, key) is None:
            raise InputError(f"mode: inference needs {key}, such as '{key}: 256'.", key)
    if _job_count(setup) > MAX_JOBS:
        raise LimitError(
            f"{_job_count(setup):,} jobs (pp × micro_batches × new_tokens) are above the limit of "
            f"{MAX_JOBS:,}.",
            "new_tokens",
        )
    return InferenceResult(Passes(plan_inference(setup)))


class InferenceResult:
    """A simulated generation. The properties carry the names that `to_dict` gives them."""

    def __init__(self, passes: Passes) -> None:
        self._passes = passes
        self.setup = passes.plan.setup  # Internal: may change between releases.

    @property
    def scenario(self) -> Scenario:
        """The resolved scenario, which is valid as input."""
        return self._passes.plan.scenario.replace(**dict.fromkeys(TRAINING_KEYS))

    @property
    def time_to_first_token_ms(self) -> float:
        """The mean over the prompts. A micro-batch also waits for those ahead of it."""
        return fmean(self._passes.token_times.first_ms)

    @property
    def time_per_token_ms(self) -> float | None:
        """The mean time between two tokens of one sequence. None if it gets only one."""
        gaps = costs.lengths(self.setup)[1] - 1
        decoding_ms = fmean(self._passes.token_times.last_ms) - self.time_to_first_token_ms
        return decoding_ms / gaps if gaps else None

    @property
    def step_ms(self) -> float:
        """From the first prompt's start to the last token."""
        return self._passes.end_ms

    @property
    def tokens_per_s(self) -> float:
        """New tokens of all replicas, over `step_ms`."""
        return 1e3 * self.setup.global_batch_size * costs.lengths(self.setup)[1] / self.step_ms

    @property
    def bubble(self) -> float:
        return max(0.0, 1 - fmean(self._passes.busy_ms) / self.step_ms)

    @property
    def cache_gib(self) -> list[float]:
        return [rank.cache_gib for rank in self._passes.memory]

    @property
    def weights_gib(self) -> list[float]:
        return [rank.weights_gib for rank in self._passes.memory]

    @property
    def peak_memory_gib(self) -> list[float]:
        return [round(sum(rank), 9) for rank in self._passes.memory]

    @property
    def headroom_gib(self) -> float:
        """What the fullest rank has left, after the reserve. Negative when it does not fit."""
        usable_gib = self.setup.memory_gib - reserve_gib(self.setup)
        return round(usable_gib - max(self.peak_memory_gib), 6)

    @property
    def fits(self) -> bool:
        return self.headroom_gib >= 0

    @property
    def fit(self) -> Fit:
        """`safe`, `tight` (it fits, but within the memory model's error) or `no`."""
        return fit_of(self.setup, max(self.peak_memory_gib))

    @property
    def layer_split(self) -> list[int]:
        return list(self._passes.plan.layer_split)

    @property
    def parameters(self) -> int:
        return parameter_count(workload_of(self.setup).model)

    @property
    def active_parameters(self) -> int:
        """Those that one token uses."""
        return active_parameter_count(workload_of(self.setup).model)

    @cached_property
    def timeline(self) -> Timeline:
        return self._passes.timeline()

    @property
    def best_micro_batch_size(self) -> int | None:
        """The size at which the same batch is done soonest. None if it fits at no size."""
        return self._best.setup.micro_batch_size if self._best else None

    @property
    def best_tokens_per_s(self) -> float | None:
        return self._best.tokens_per_s if self._best else None

    @property
    def notes(self) -> list[str]:
        """What a reader of the figures should also know."""
        setup, stages = self.setup, self._passes.plan.stages
        prompt_len, new_tokens = costs.lengths(setup)
        notes = setup.pricing_notes
        device_ms, host_ms = (
            sum(costs.stage_total(blocks, stage) for stage in stages)
            for blocks in (costs.decoding_ms(setup, prompt_len), costs.launch_ms(setup))
        )
        if new_tokens > 1 and host_ms > device_ms:
            notes.append(
                f"A token's ops take {duration(device_ms)} on the devices, but about "
                f"{duration(host_ms)} to issue one by one. The figures assume CUDA graphs or the "
                "like. pipeloom generate issues them one by one."
            )
        if workload_of(setup).model.mtp_layers:
            notes.append("Generation neither holds nor runs the multi-token prediction modules.")
        if prompt_len + new_tokens > (context := workload_of(setup).model.context):
            notes.append(f"The sequences are longer than the model's context, {context} tokens.")
        return notes

    def to_dict(self) -> dict[str, Any]:
        """Return what `pipeloom simulate --json` prints."""
        figures = {name: getattr(self, name) for name in _FIGURES}
        return {"mode": "inference", "scenario": self.scenario.to_dict(), **figures}

    def __repr__(self) -> str:
        return f"InferenceResult({self.tokens_per_s:,.0f} tokens/s)"

    @cached_property
    def _best(self) -> "InferenceResult | None":
        others = (InferenceResult(Passes(plan_inference(cut))) for cut in _other_cuts(self.setup))
        fitting = [result for result in (self, *others) if result.fits]
        best = None
        for result in sorted(fitting, key=lambda result: result._passes.lower_bound_ms):
            if best and result._passes.lower_bound_ms >= best.step_ms:
                break
            if best is None or result.step_ms < best.step_ms:
                best = result
        return best


def _other_cuts(setup: Setup) -> list[Setup]:
    """Return the other ways to cut the batch into equal micro-batches."""
    batch = setup.micro_batches * setup.micro_batch_size
    small = [count for count in range(1, isqrt(batch) + 1) if batch % count == 0]
    counts = {*small, *(batch // count for count in small)} - {setup.micro_batches}
    cuts = (
        replace(setup, micro_batches=count, micro_batch_size=batch // count)
        for count in sorted(counts)
        if count <= MAX_MICRO_BATCHES and batch // count <= MAX_SIZE
    )
    return [cut for cut in cuts if _job_count(cut) <= MAX_JOBS]


def _job_count(setup: Setup) -> int:
    return setup.pp * setup.micro_batches * costs.lengths(setup)[1]
