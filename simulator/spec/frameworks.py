"""What other training frameworks can run. The exports and `search --for` use this.

A framework either cannot run a setup at all, or runs the same jobs in the same order but sets a
switch its own way. The first is refused. The second is exported with a note, and search prices it
as the framework would run it.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from pipeloom.simulator.base.errors import InputError, suggest
from pipeloom.simulator.spec.models.model import Model
from pipeloom.simulator.spec.scenario import TpOverlap
from pipeloom.simulator.spec.setup import Setup

# Megatron takes the factor of Llama 3's rotary scaling as a flag, and fixes the rest.
MEGATRON_ROPE_SCALING = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_context": 8192}


class Imposed(NamedTuple):
    """A scenario key whose value the framework decides."""

    key: str
    value: Any
    reason: str


class Framework(NamedTuple):
    title: str
    schedules: tuple[str, ...] | None  # None where it runs any job order.
    pairing: TpOverlap | None  # Its way to run a backward's collectives under the next forward.
    obstacles: Callable[[Setup], Iterator[str]] = lambda _: iter(())
    switches: Callable[[Setup], Iterator[Imposed]] = lambda _: iter(())

    def refusal(self, setup: Setup) -> str | None:
        """Return why the framework cannot run `setup`, or None if it can."""
        if self.schedules is not None and setup.schedule not in self.schedules:
            return (
                f"{self.title} has no {setup.schedule} schedule. "
                f"It runs {', '.join(self.schedules[:-1])} and {self.schedules[-1]}."
            )
        if setup.tp > 1 and setup.tp_overlap in {"paddle", "best"} - {self.pairing}:
            return (
                f"{self.title} cannot run a backward's collectives under the next forward as "
                f"tp_overlap: {setup.tp_overlap} does. Use {self.pairing or 'weight_grad'}."
            )
        return next(self.obstacles(setup), None)

    def imposed(self, setup: Setup) -> list[Imposed]:
        """Return the switches that the framework would set otherwise than `setup` has them."""
        return [each for each in self.switches(setup) if getattr(setup, each.key) != each.value]


def _megatron_obstacles(setup: Setup) -> Iterator[str]:
    if setup.model is None:
        yield "Megatron needs a model, and this scenario has none. Set model."
        return
    yield from _megatron_model_obstacles(setup.model)
    if setup.compile:
        yield "Megatron has no flag that runs the layers under torch.compile. Remove compile."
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
        yield Imposed("tp_overlap", "none", "reduces an input gradient after the weight gradient")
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


MEGATRON = Framework(
    "Megatron", ("1F1B", "Interleaved1F1B"), None, _megatron_obstacles, _megatron_switches
)
TORCH = Framework("torch", None, None, switches=_torch_switches)
PADDLE = Framework("Paddle", ("FThenB", "1F1B", "Eager1F1B"), "paddle", _paddle_obstacles)
FRAMEWORKS = {"megatron": MEGATRON, "torch": TORCH, "paddle": PADDLE}


def find_framework(name: str) -> Framework:
    try:
        return FRAMEWORKS[name.strip().lower()]
    except KeyError:
        raise InputError(
            f"unknown framework '{name[:80]}'. {suggest(name, FRAMEWORKS)}", "for"
        ) from None
