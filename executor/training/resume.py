"""What `--resume` inherits from the earlier run, and what it refuses to change."""

from collections.abc import Mapping
from importlib.machinery import all_suffixes
from pathlib import Path
from typing import Any

from pipeloom.executor.checkpoints.train_state import TrainingSettings
from pipeloom.executor.data.sources import listed
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.plan.plan import Plan
from pipeloom.simulator.results.run_folder import RunFolder
from pipeloom.simulator.spec.lora import LORA_KEYS
from pipeloom.simulator.spec.run_options import RunOptions
from pipeloom.simulator.spec.scenario import Scenario
from pipeloom.simulator.spec.setup import DEVICE_KEYS, Setup

# A resolved scenario spells these out for its own layout, so they do not carry over to another.
_LAYOUT_KEYS = {"pp", "virtual_stages", "schedule"}
_LAYOUT_DEPENDENT_KEYS = ("virtual_stages", "layer_split", "slow_ranks", "slow_links")


def with_own_checkpoint(options: RunOptions) -> RunOptions:
    """Turn `--auto-resume` into `--resume` of the run's own folder, if that has a checkpoint."""
    folder = options.folder if options.auto_resume and options.kind == "training" else None
    if folder and RunFolder(folder).checkpoints():
        return options.model_copy(update={"resume": folder})
    return options


def changed_scenario(earlier: Plan, flags: Mapping[str, Any]) -> Scenario:
    """Return the earlier run's scenario under new flags, with the same global batch."""
    scenario = earlier.scenario.replace(global_batch_size=earlier.setup.global_batch_size)
    if flags.keys() & _LAYOUT_KEYS:
        scenario = scenario.replace(**dict.fromkeys(_LAYOUT_DEPENDENT_KEYS))
        if earlier.setup.model is None:  # Costs are per stage.
            scenario = scenario.replace(costs=None)
    if "device" in flags:
        scenario = scenario.replace(**dict.fromkeys(DEVICE_KEYS))
    return scenario.replace(**flags)


def completed_scenario(earlier: Plan, scenario: Scenario) -> Scenario:
    """Take the batch size, sequence length, dtype and LoRA from `earlier`, unless given."""
    given = scenario.model_fields_set
    kept = earlier.scenario.model_dump(
        include={"seq_len", "dtype", *LORA_KEYS} - given, exclude_unset=True
    )
    if not given & {"micro_batches", "global_batch_size"}:
        kept["global_batch_size"] = earlier.setup.global_batch_size
    return scenario.replace(**kept)


def check_same_model(earlier: Setup, setup: Setup, was_custom: bool, is_custom: bool) -> None:
    if was_custom != is_custom:
        raise InputError(
            "--stages does not go with this --resume: that run trained the built-in model.",
            "stages",
        )
    if is_custom:  # Their tensors are compared with the checkpoint's as they are read.
        return
    if earlier.model is None or setup.model is None:
        raise InputError("--resume needs the earlier run's model, and this plan has none.", "model")
    before, now = earlier.model.model_dump(), setup.model.model_dump()
    changes = [
        f"{key} {now.get(key)}, not {before.get(key)}"
        for key in earlier.model.differences(setup.model)
    ]
    changes += [
        f"{key} {getattr(setup, key)}, not {getattr(earlier, key)}"
        for key in LORA_KEYS
        if key != "lora_dropout" and getattr(setup, key) != getattr(earlier, key)
    ]
    if changes:
        raise InputError(
            f"--resume needs the model that the checkpoint holds, but this one has "
            f"{'; '.join(changes[:3])}.",
            "model",
        )


def with_model_digest(settings: TrainingSettings, digest: str, setup: Setup) -> TrainingSettings:
    """Refuse another model than the checkpoint's, where the architecture's keys do not show it."""
    if settings.model_digest not in (None, digest):
        changed = (
            "config or weights (or, for seeded weights, --seed)" if setup.lora_rank else "config"
        )
        raise InputError(
            "--resume needs the model that the earlier run began with, but this one has another "
            f"{changed}.",
            "model",
        )
    return settings.model_copy(update={"model_digest": digest})


def check_stages_lie_outside(stages: str, run_folder: Path) -> None:
    """A checkpoint names its `--stages`, but that must not make code from its own folder run."""
    module = stages.rpartition(":")[0]
    if module.endswith(".py"):
        imported = [Path(module).expanduser()]
    else:  # Each package on the way is imported too.
        names = module.split(".")
        paths = (Path(*names[:count]) for count in range(1, len(names) + 1))
        imported = [Path(f"{path}{ending}") for path in paths for ending in ("", *all_suffixes())]
    if any(
        path.exists() and path.resolve().is_relative_to(run_folder.resolve()) for path in imported
    ):
        raise InputError(
            f"the checkpoint asks for code inside {run_folder}. If you trust that code, add "
            f"--stages {stages}.",
            "stages",
        )


def notes_on_changes(
    earlier: Setup, setup: Setup, earlier_settings: TrainingSettings, settings: TrainingSettings
) -> list[str]:
    """List the changes that make this run's losses differ from an uninterrupted run's."""
    keys = ("global_batch_size", "seq_len", "dtype", "lora_dropout")
    before = {key: getattr(earlier, key) for key in keys} | dict(earlier_settings)
    now = {key: getattr(setup, key) for key in keys} | dict(settings)
    for key in ("raw_data", "val_data", "val_every", "val_batches"):  # The digest covers the first.
        del before[key]
    if before.pop("data_digest") == now["data_digest"]:
        del before["data"]  # The same tokens have moved.
    elif before["data"] == now["data"]:
        return [f"{listed(settings.data_files)} has changed since the earlier run."]
    return [
        f"{key} is now {now[key]}; the earlier run had {value}."
        for key, value in before.items()
        if now[key] != value
    ]
