"""What a search is asked: the GPUs, the keys that stay fixed, and what all candidates share."""

from dataclasses import replace
from math import lcm, prod
from typing import Any, NamedTuple

from pipeloom.simulator.base.errors import InputError, LimitError
from pipeloom.simulator.base.limits import MAX_GPUS
from pipeloom.simulator.schedules import AUTO
from pipeloom.simulator.schedules.torch_csv import is_csv_name
from pipeloom.simulator.spec.framework_limits import Limits, find_framework
from pipeloom.simulator.spec.mesh import AXES
from pipeloom.simulator.spec.resolver import resolve
from pipeloom.simulator.spec.scenario import Scenario
from pipeloom.simulator.spec.setup import Setup

# Without a global batch: 4 sequences per GPU, halved towards what large runs take in a step.
_SEQUENCES_PER_GPU = 4
_USUAL_TOKENS_PER_STEP = 1 << 22
_MOST_GPUS_PER_SEQUENCE = 8
_FREE_AXES = {"tp", "pp", "dp"}


class Question(NamedTuple):
    gpus: int
    framework: Limits | None
    base: Setup
    fixed: dict[str, Any]
    global_batch_size: int | None  # None where it differs between plans, or costs are given.
    wants_auto: bool
    notes: list[str]  # What was assumed.


def read_question(scenario: Scenario, gpus: int | None, framework: str | None) -> Question:
    runner = None if framework is None else find_framework(framework)
    if runner and scenario.costs is None and "framework" not in scenario.model_fields_set:
        scenario = scenario.replace(framework=runner.framework.name)
    gpus = _checked_gpus(scenario, gpus)
    base = _base(scenario, gpus)
    fixed = {key: getattr(scenario, key) for key in scenario.model_fields_set}
    wants_auto = "schedule" in fixed and base.schedule == AUTO
    if wants_auto:
        if runner and (reason := runner.refusal(base)):
            raise InputError(reason, "schedule")
        # Auto takes too long to try everywhere, so the named schedules find it a layout.
        del fixed["schedule"]
    if base.own_jobs is not None:
        fixed |= {key: getattr(base, key) for key in ("pp", "virtual_stages", "micro_batches")}
    batch, notes = _global_batch(base, fixed, gpus)
    slow = max((rank for rank, _ in base.slow_ranks + base.slow_links), default=0)
    if slow and "pp" not in fixed and base.costs is None:
        notes.append(f"Rank {slow} is named as slow, so pp is at least {slow + 1}.")
    return Question(gpus, runner, base, fixed, batch, wants_auto, notes + base.pricing_notes)


def _global_batch(base: Setup, fixed: dict[str, Any], gpus: int) -> tuple[int | None, list[str]]:
    if "global_batch_size" in fixed or base.costs is not None:
        return fixed.get("global_batch_size"), []
    if "micro_batches" in fixed:
        return None, [
            "With micro_batches fixed, the global batch differs between plans, so they are "
            "ranked by tokens per second. Set global_batch_size to compare equal steps."
        ]
    gpus //= base.cp  # Context-parallel peers share their sequences.
    batch = _SEQUENCES_PER_GPU * gpus
    while (
        batch * base.seq_len > _USUAL_TOKENS_PER_STEP
        and batch * _MOST_GPUS_PER_SEQUENCE > gpus
        and batch % 2 == 0
    ):
        batch //= 2
    dp = fixed.get("dp", 1)
    if "tp" in fixed and "pp" in fixed:
        dp = gpus // (fixed["tp"] * fixed["pp"])
    batch = lcm(batch, dp * fixed.get("micro_batch_size", 1))
    return batch, [
        f"No global_batch_size was given, so every plan takes {batch:,} sequences a step. "
        "The best plan depends on it."
    ]


def _checked_gpus(scenario: Scenario, gpus: int | None) -> int:
    given = {key: getattr(scenario, key) for key in ("tp", "cp", "pp", "dp")}
    given = {key: size for key, size in given.items() if key in scenario.model_fields_set}
    used = _gpus_of(scenario)
    if gpus is None and not given.keys() & _FREE_AXES:
        raise InputError("search needs to know how many GPUs to use, as in --gpus 64.", "gpus")
    gpus = used if gpus is None else gpus
    if gpus < 1:
        raise InputError(f"gpus should be at least 1; it is {gpus}.", "gpus")
    if gpus > MAX_GPUS:
        raise LimitError(f"gpus: {gpus:,} is above the limit of {MAX_GPUS:,}.", "gpus")
    if gpus % used or (given.keys() >= _FREE_AXES and gpus != used):
        degrees = " × ".join(f"{key} {size}" for key, size in given.items())
        raise InputError(
            f"the scenario fixes {degrees}, which cannot make {gpus:,} GPUs. Change gpus, or "
            "remove a degree so that the search can choose it.",
            "gpus",
        )
    return gpus


def _gpus_of(scenario: Scenario) -> int:
    sizes: list[int] = [getattr(scenario, axis) for axis in AXES]
    return prod(sizes)


def _base(scenario: Scenario, gpus: int) -> Setup:
    """Resolve what all candidates share. Keys that only fit some of them are put back unchecked."""
    if scenario.model is None and scenario.costs is None:
        raise InputError("search needs a model, as in --model llama3-70b, or costs.", "model")
    given = scenario.model_fields_set
    if "schedule" not in given:
        scenario = scenario.replace(schedule=AUTO)  # It takes any number of stages.
    if scenario.costs is not None:
        free = next((key for key in ("pp", "dp", "tp") if key not in given), None)
        rest = gpus // _gpus_of(scenario)
        return replace(
            resolve(scenario.replace(**{free: rest} if free else {})), any_placement=False
        )
    later = ["global_batch_size", "micro_batches", "virtual_stages", "layer_split"]
    later += ["slow_ranks", "slow_links", "recompute_layers"]
    # These need a degree that is yet to be chosen.
    needs = {"cp_exchange": "cp", "ep_overlap": "ep", "expert_imbalance": "ep"}
    waiting = {key: getattr(scenario, key) for key, axis in needs.items() if axis not in given}
    scenario = scenario.replace(**dict.fromkeys(waiting))
    if "dp" not in given:  # Enough for any regrouping. Each candidate has its own.
        scenario = scenario.replace(dp=scenario.ep * (scenario.expert_tp or 1))
    if is_csv_name(scenario.schedule):  # The file is checked against these.
        later = ["global_batch_size"]
    return replace(
        resolve(scenario.replace(**dict.fromkeys(later))),
        any_placement=False,
        layer_split=scenario.layer_split,
        recompute_layers=scenario.recompute_layers,
        slow_ranks=tuple(sorted(scenario.slow_ranks.items())),
        slow_links=tuple(sorted(scenario.slow_links.items())),
        **waiting,
    )
