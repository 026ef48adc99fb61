"""A checkpoint holds all that a run needs to go on, in a form that knows no layout.

It is written under a hidden name and renamed once every rank's part is on disk, so a folder named
`step-...` is always whole. `sharded_files` is imported on use, since torch's part of it would add a
second to the start of every run.
"""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor

from pipeloom.executor.training.optimizer import Optimizer
from pipeloom.executor.training.settings import Progress, Settings
from pipeloom.executor.training.slots import Sharded, Slot, whole_slot
from pipeloom.simulator.errors import InputError, RunError
from pipeloom.simulator.files.documents import read_document
from pipeloom.simulator.files.schema import Schema, input_errors
from pipeloom.simulator.files.storing import check_format_version, write_json
from pipeloom.simulator.files.text import StrPath
from pipeloom.simulator.run_folder import RunFolder

FORMAT_VERSION = 1

_MANIFEST = "checkpoint.json"
_UNFINISHED = ".unfinished"


class Manifest(Schema):
    format_version: int = FORMAT_VERSION
    progress: Progress
    settings: Settings
    file_bytes: dict[str, int]


class Checkpoint(NamedTuple):
    path: Path
    progress: Progress
    settings: Settings


def find_checkpoint(run_folder: StrPath) -> Checkpoint:
    """Return a run's latest checkpoint, or raise `InputError` if it cannot be used."""
    folder = RunFolder(Path(run_folder).expanduser())
    kind, path = folder.record().kind, folder.latest_checkpoint()
    if path is None:
        why = "it ended before its first save" if kind == "training" else "it trained nothing"
        raise InputError(f"{run_folder} holds no checkpoint: {why}.", "resume")
    with input_errors(str(path / _MANIFEST)):
        document = read_document(path / _MANIFEST)
        check_format_version(document, FORMAT_VERSION, "checkpoint")
        manifest = Manifest.parse(document)
    for name, size in manifest.file_bytes.items():
        if not (path / name).is_file() or (path / name).stat().st_size != size:
            fix = " Remove it to use the one before." if len(folder.checkpoints()) > 1 else ""
            raise InputError(f"{path} is damaged: {name} is missing or cut short.{fix}", "resume")
    return Checkpoint(path, manifest.progress, manifest.settings)


def save_checkpoint(
    folder: RunFolder, optimizer: Optimizer, progress: Progress, settings: Settings, keep: int
) -> None:
    """Save, then remove all but the latest `keep` checkpoints. Every rank must call it."""
    from pipeloom.executor.training.sharded_files import file_names, write_sharded

    path = folder.checkpoint_path(progress.step)
    draft = path.with_name(_UNFINISHED)
    if dist.get_rank() == 0:
        shutil.rmtree(draft, ignore_errors=True)  # Left by a run that was killed.
    dist.barrier()
    write_sharded(draft, _training_state(optimizer))
    if dist.get_rank() != 0:
        return
    try:
        sizes = {name: (draft / name).stat().st_size for name in sorted(file_names(draft))}
        manifest = Manifest(progress=progress, settings=settings, file_bytes=sizes)
        write_json(draft / _MANIFEST, manifest.model_dump(mode="json"))
        _rename_durably(draft, path)
        for old in folder.checkpoints()[:-keep]:
            folder.discard(old)
    except OSError as error:
        hint = " All nodes must share this folder." if isinstance(error, FileNotFoundError) else ""
        raise RunError(f"{path} could not be saved: {error}.{hint}") from None


def load_training_state(checkpoint: Checkpoint, optimizer: Optimizer) -> None:
    """Read this rank's weights and Adam state. Under ZeRO, that is only its own rows."""
    _read(checkpoint, _training_state(optimizer))
    optimizer.round_masters()


def load_slots(checkpoint: Checkpoint, slots: Iterable[Slot]) -> None:
    """Read the weights alone, into a model of any layout and dtype."""
    _read(checkpoint, _weights((slot, slot.own(slot.tensor)) for slot in slots))


def _read(checkpoint: Checkpoint, tensors: dict[str, Sharded]) -> None:
    from pipeloom.executor.training.sharded_files import read_sharded

    read_sharded(checkpoint.path, tensors)


def _weights(values: Iterable[tuple[Slot, Tensor]]) -> dict[str, Sharded]:
    return _by_key("weights", values)


def _training_state(optimizer: Optimizer) -> dict[str, Sharded]:
    states = optimizer.states
    updates = ((whole_slot(state.slot.name, state.updates), state.updates) for state in states)
    return (
        _weights(optimizer.weights())
        | _by_key("exp_avg", ((state.slot, state.exp_avg) for state in states))
        | _by_key("exp_avg_sq", ((state.slot, state.exp_avg_sq) for state in states))
        | _by_key("updates", ((slot, slot.own(count)) for slot, count in updates))
    )


def _by_key(prefix: str, values: Iterable[tuple[Slot, Tensor]]) -> dict[str, Sharded]:
    tensors: dict[str, Sharded] = {}
    for slot, own in values:
        if slot.tensor.numel():
            sharded = tensors.setdefault(f"{prefix}/{slot.name}", Sharded(slot.whole_shape, []))
            sharded.pieces.extend(slot.pieces(own))  # Tied copies may share a rank.
    return tensors


def _rename_durably(draft: Path, path: Path) -> None:
    _sync(draft)
    draft.rename(path)
    _sync(path.parent)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
