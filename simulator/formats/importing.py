"""What the readers of other frameworks' files share: their options, and how those apply."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import lcm
from pathlib import Path
from typing import Any, NamedTuple

from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.schedules import canonical_name, stages_per_rank
from pipeloom.simulator.schedules.torch_csv import is_csv_name
from pipeloom.simulator.spec.scenario import Scenario


@dataclass(frozen=True)
class ImportOptions:
    approximate: bool = False  # List in the notes what cannot be priced, instead of refusing it.
    overrides: Mapping[str, Any] = field(default_factory=dict)  # Scenario keys that win.
    any_gpus: bool = False  # The caller chooses the GPU count, so `dp` stays unset.
    folder: Path | None = None  # Where the file lies. Without it, no other file is read.
    within: Path | None = None  # No file outside this folder is read.
    vocab_size: int | None = None  # In place of what Megatron's flags say, or leave open.
    keeps_framework: bool = True  # False where the caller prices other software than the file's.


class Imported(NamedTuple):
    scenario: Scenario  # With the overrides applied.
    notes: list[str]  # Sentences for the user: what was assumed, and what was left out.


def unpriced_notes(unpriced: Sequence[str], options: ImportOptions) -> list[str]:
    """Refuse them all at once, or return their notes. Each reads like `offloading (--offload)`."""
    unpriced = list(dict.fromkeys(unpriced))
    if unpriced and not options.approximate:
        raise InputError(
            f"Pipeloom cannot price {'; '.join(unpriced)}. Add --approximate to price the rest."
        )
    return [f"Not priced: {each}." for each in unpriced]


def overridden(
    scenario: Scenario, gpus: int | None, options: ImportOptions, notes: list[str]
) -> Imported:
    """Apply the overrides to a file's scenario, and set `dp` from the file's GPU count."""
    if not options.keeps_framework:
        scenario = scenario.replace(framework=None)
    changed = scenario.replace(**options.overrides)
    changed = changed.replace(**dict.fromkeys(_outdated(scenario, changed, options.overrides)))
    if "dp" in options.overrides or options.any_gpus:
        return Imported(changed, notes)
    for layout in (scenario, changed):
        if gpus and gpus % _fewest_gpus(layout) == 0:
            dp = lcm(gpus // _replica(layout), _fewest_gpus(changed) // _replica(changed))
            return Imported(changed.replace(dp=dp), notes)
    fewest = _fewest_gpus(changed)
    if gpus and gpus > fewest:
        raise InputError(
            f"{gpus} GPUs are not a multiple of {_degrees(changed)} = {fewest}. Give --dp.", "dp"
        )
    dp = fewest // _replica(changed)
    cause = f"The file starts only {gpus:,} GPUs" if gpus else "The file gives no GPU count"
    note = f"{cause}, so it is priced on the fewest that hold its layout: {fewest:,}, with dp {dp}."
    return Imported(changed.replace(dp=dp if dp > 1 else None), [*notes, f"{note} Set it by --dp."])


def _outdated(before: Scenario, after: Scenario, overrides: Mapping[str, Any]) -> set[str]:
    """Return the file's keys that only made sense beside a value that was overridden."""
    changed = {key for key in overrides if getattr(before, key, 0) != getattr(after, key, 0)}
    outdated = set()
    if "schedule" in changed and not _takes(after.schedule, before.virtual_stages or 1):
        outdated.add("virtual_stages")
    if outdated or changed & {"pp", "virtual_stages", "model"}:
        by_stage = ("layer_split", "recompute_layers")
        outdated |= {key for key in by_stage if isinstance(getattr(before, key), tuple)}
    if (after.virtual_stages or 1) == 1 and "virtual_stages" in changed:
        outdated.add("schedule")
    if "pp" in changed and after.pp == 1:
        outdated |= {"schedule", "virtual_stages"}
    if "recompute" in changed:
        outdated.add("recompute_layers")
    if "cp" in changed and after.cp == 1:
        outdated.add("cp_exchange")
    if "ep" in changed and after.ep == 1:
        outdated.add("ep_overlap")
    if "tp" in changed and after.tp == 1:
        outdated |= {"tp_overlap", "sequence_parallel"}
    return outdated - overrides.keys()


def _takes(schedule: str, stages: int) -> bool:
    return not is_csv_name(schedule) and stages in stages_per_rank(canonical_name(schedule))


def _replica(scenario: Scenario) -> int:
    return scenario.tp * scenario.cp * scenario.pp


def _fewest_gpus(scenario: Scenario) -> int:
    experts = scenario.ep * (scenario.expert_tp or scenario.tp)
    return lcm(scenario.tp * scenario.cp, experts) * scenario.pp


def _degrees(scenario: Scenario) -> str:
    if _fewest_gpus(scenario) > _replica(scenario):
        return "what the experts' layout needs"
    return "tp × cp × pp" if scenario.cp > 1 else "tp × pp"
