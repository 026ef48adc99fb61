"""What other training frameworks can run. The exports and `search --for` use this.

A framework either cannot run a setup at all, or runs the same jobs in the same order but sets a
switch its own way. The first is refused. The second is exported with a note, and search prices it
as the framework would run it.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Never

from pipeloom.simulator.base.errors import InputError, suggest
from pipeloom.simulator.spec.framework import Framework, load_framework
from pipeloom.simulator.spec.models.model import Model
from pipeloom.simulator.spec.setup import Setup

# Megatron takes the factor of Llama 3's rotary scaling as a flag, and fixes the rest.
MEGATRON_ROPE_SCALING = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_context": 8192}


class Imposed(NamedTuple):
    """A scenario key whose value the framework decides."""

    key: str
    value: Any
    reason: str


class Limits(NamedTuple):
    """What a framework's file says that it runs, and what its runtime adds to that."""

    title: str
    framework: Framework

    def refusal(self, setup: Setup) -> str | None:
        """Return why the framework cannot run `setup`, or None if it can."""
        obstacles = _OBSTACLES.get(self.framework.runtime, _nothing)
        return self.order_refusal(setup) or next(obstacles(setup), None)

    def order_refusal(self, setup: Setup) -> str | None:
        """Return why it cannot run the jobs in the order of `setup`."""
        schedules, pairing = self.framework.schedules, self.framework.tp_pairing
        if schedules is not None and setup.schedule not in schedules:
            *others, last = schedules
            runs = f"{', '.join(others)} and {last}" if others else last
            return f"{self.title} has no {setup.schedule} schedule. It runs {runs}."
        pairs = setup.tp > 1 and setup.tp_overlap in ("paddle", "best")
        if pairs and pairing not in (setup.tp_overlap, "any"):
            return (
                f"{self.title} cannot run a backward's collectives under the next forward as "
                f"tp_overlap: {setup.tp_overlap} does. "
                f"Use {'weight_grad' if pairing == 'none' else pairing}."
            )
        return None

    def imposed(self, setup: Setup) -> list[Imposed]:
        """Return the switches that the framework would set otherwise than `setup` has them."""
        switches = _SWITCHES.get(self.framework.runtime, _nothing)
        return [each for each in switches(setup) if getattr(setup, each.key) != each.value]


def _nothing(_: Setup) -> Iterator[Never]:
    return iter(())


def _megatron_obstacles(setup: Setup) -> Iterator[str]:
    if setup.model is None:
        yield "Megatron needs a model, and this scenario has none. Set model."
        return
    yield from _megatron_model_obstacles(setup.model)
    if setup.compile:
        yield "Megatron has no flag that runs the layers under torch.compile. Remove compile."
    spans = (layer.attended(setup.seq_len) for layer in setup.model.layer_specs.distinct)
    if setup.cp > 1 and setup.cp_exchange == "ring" and min(spans) < setup.seq_len:
        yield "Megatron's ring does not run sliding windows. Use cp_exchange: all_to_all."
    if setup.tp > 1 and setup.tp_overlap == "pipelined" and not setup.sequence_parallel:
        yield "Megatron runs tp_overlap: pipelined only with sequence_parallel. Turn it on."
    if setup.fp32_residual and setup.dtype == "fp32":
        yield "Megatron takes fp32_residual only with bf16 or fp16. Remove it."
    if setup.schedule == "1F1B":
        return
    if min(setup.pp, setup.virtual_stages) < 2:
        yield "Megatron interleaves only with pp and virtual_stages of at least 2. Use 1F1B."
    if setup.pp == 2 and not setup.p2p_overlap:
        yield "Megatron interleaves without p2p_overlap only on more than 2 ranks. Turn it on."
    if setup.micro_batches % setup.pp:
        yield (
            f"Megatron interleaves in groups of pp micro-batches, and {setup.micro_batches} is "
            f"not a multiple of {setup.pp}."
        )


def _megatron_model_obstacles(model: Model) -> Iterator[str]:
    if model.priced_only:
        yield f"the Megatron flags would leave out the model's {', '.join(model.priced_only)}."
    if model.out_bias != model.mlp_bias or (model.mlp_bias and not model.qkv_bias):
        yield "Megatron puts a bias on every linear layer, on none, or on the qkv projection alone."
    for key, fixed in MEGATRON_ROPE_SCALING.items():
        if model.rope_scaling and getattr(model.rope_scaling, key) != fixed:
            yield f"Megatron has no flag for rope_scaling.{key}; it is always {fixed:g}."


def _megatron_switches(setup: Setup) -> Iterator[Imposed]:
    if setup.pp > 1 and setup.virtual_stages == 1:
        yield Imposed("p2p_overlap", False, "overlaps transfers only when it interleaves")


def _torch_switches(setup: Setup) -> Iterator[Imposed]:
    if setup.pp > 1:
        yield Imposed("p2p_overlap", True, "never waits for a send")
    if setup.tp > 1 and setup.costs is None:
        if setup.tp_overlap != "pipelined":
            reason = "reduces an input gradient after the weight gradient"
            yield Imposed("tp_overlap", "none", reason)
        if setup.pp > 1 and not setup.sequence_parallel:
            yield Imposed("scatter_gather", False, "sends a whole activation from every peer")


def _paddle_obstacles(setup: Setup) -> Iterator[str]:
    if setup.compile:
        yield "Paddle cannot run the layers under torch.compile. Remove compile."
    if setup.tp_overlap == "paddle" and setup.schedule != "1F1B":
        yield (
            f"Paddle overlaps backward and forward only under 1F1B, not {setup.schedule}. "
            "Change the schedule, or use tp_overlap: weight_grad."
        )


_OBSTACLES: dict[str | None, Callable[[Setup], Iterator[str]]] = {
    "megatron": _megatron_obstacles,
    "paddle": _paddle_obstacles,
}
_SWITCHES: dict[str | None, Callable[[Setup], Iterator[Imposed]]] = {
    "megatron": _megatron_switches,
    "torch": _torch_switches,
}


def limits_of(framework: Framework) -> Limits:
    return Limits(framework.title or framework.name, framework)


MEGATRON = limits_of(load_framework("megatron"))
TORCH = Limits("torch", load_framework("torchtitan"))  # Any user of torch's pipelining.
PADDLE = limits_of(load_framework("paddle"))
FRAMEWORKS = {"megatron": MEGATRON, "torch": TORCH, "paddle": PADDLE}


def find_framework(name: str) -> Limits:
    try:
        return FRAMEWORKS[name.strip().lower()]
    except KeyError:
        raise InputError(
            f"unknown framework '{name[:80]}'. {suggest(name, FRAMEWORKS)}", "for"
        ) from None
