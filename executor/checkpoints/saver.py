"""Saves checkpoints, in the background while training goes on.

A checkpoint is written under a hidden name and renamed once every rank's part is on disk, so a
folder named `step-...` is always complete. `writer` is imported on use, since
torch.distributed.checkpoint would add a second to the start of every run.
"""

import shutil
import threading
from collections.abc import Mapping
from pathlib import Path
from types import TracebackType
from typing import Self

import torch.distributed as dist

from pipeloom.executor.checkpoints.manifest import Manifest, file_sha256, write_manifest
from pipeloom.executor.checkpoints.shards import Piece, ShardedTensor
from pipeloom.executor.checkpoints.train_state import Progress, TrainingSettings
from pipeloom.executor.comm.collectives import gather_objects
from pipeloom.executor.comm.mesh import new_group
from pipeloom.simulator.base.errors import InputError, RunError
from pipeloom.simulator.base.storage import writing
from pipeloom.simulator.results.run_folder import RunFolder

Tensors = Mapping[str, ShardedTensor]

_UNFINISHED = ".unfinished"


class Saver:
    """Every rank makes this and saves together. Leaving it as a context waits for the last save.

    After each save, all but the latest `keep` checkpoints are removed.
    """

    def __init__(
        self, folder: RunFolder, settings: TrainingSettings, keep: int, timeout_s: float
    ) -> None:
        self._folder, self._settings, self._keep = folder, settings, keep
        # Its own, since the thread's collectives are in no order with those of training.
        self._group = new_group([[*range(dist.get_world_size())]], timeout_s, "gloo", "checkpoints")
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, _: BaseException | None, __: TracebackType | None
    ) -> None:
        if kind is None:
            self.wait()
        elif issubclass(kind, Exception) and self._thread:  # The first failure is the one to show.
            self._thread.join()

    def save(self, tensors: Tensors, progress: Progress) -> None:
        """Return on every rank once the checkpoint is in place. This copies nothing."""
        self.wait()
        self._write(tensors, progress)

    def start(self, tensors: Tensors, progress: Progress) -> None:
        """Copy this rank's share to host memory, and write it from a thread."""
        self.wait()
        copies = self._copy_own_share(tensors)

        def write() -> None:
            try:
                self._write(copies, progress)
            except BaseException as error:
                self._error = error
            copies.clear()

        self._thread = threading.Thread(target=write, name="checkpoint", daemon=True)
        self._thread.start()

    def check(self) -> None:
        """Raise the error of a save that has failed. This does not wait for one."""
        if self._error is not None:
            self.wait()

    def wait(self) -> None:
        thread, self._thread = self._thread, None
        if thread is not None:
            thread.join()
        error, self._error = self._error, None
        if error is not None:
            raise error

    def _copy_own_share(self, tensors: Tensors) -> dict[str, ShardedTensor]:
        """The ranks that hold the same piece take turns, so that it is copied once."""
        own = {(key, at): values for key, tensor in tensors.items() for at, values in tensor.pieces}
        holders: dict[tuple[str, tuple[int, ...]], list[int]] = {}
        for rank, places in enumerate(gather_objects(list(own), self._group)):
            for place in places:
                holders.setdefault(place, []).append(rank)
        copies: dict[str, ShardedTensor] = {}
        for turn, ((key, offsets), ranks) in enumerate(holders.items()):
            if ranks[turn % len(ranks)] == dist.get_rank():
                piece = Piece(offsets, own[key, offsets].detach().to("cpu", copy=True))
                copies.setdefault(key, tensors[key]._replace(pieces=[])).pieces.append(piece)
        return copies

    def _write(self, tensors: Tensors, progress: Progress) -> None:
        """A failure on one rank is raised on all."""
        from pipeloom.executor.checkpoints.writer import write_sharded

        path = self._folder.checkpoint_path(progress.step)
        unfinished = path.with_name(_UNFINISHED)
        self._remove(unfinished)  # Left by a run that was killed.
        try:
            files = write_sharded(unfinished, tensors, self._group)
        except (InputError, RunError):
            self._remove(unfinished)  # It may be what fills the disk.
            raise
        by_rank = gather_objects({file.name: file_sha256(file) for file in files}, self._group)
        failure: InputError | RunError | None = None
        if dist.get_rank() == 0:
            checksums = dict(sorted(entry for own in by_rank for entry in own.items()))
            try:
                self._commit(unfinished, path, progress, checksums)
            except (InputError, RunError) as error:
                failure = error
            shutil.rmtree(unfinished, ignore_errors=True)
        if failure := gather_objects(failure, self._group)[0]:
            raise failure

    def _commit(
        self, unfinished: Path, path: Path, progress: Progress, checksums: dict[str, str]
    ) -> None:
        if unseen := [name for name in checksums if not (unfinished / name).exists()]:
            raise RunError(
                f"{path} could not be saved: rank 0 does not see {unseen[0]}. All nodes must share "
                "this folder."
            )
        with writing(path):
            sizes = {name: (unfinished / name).stat().st_size for name in checksums}
            manifest = Manifest(
                progress=progress, settings=self._settings, file_bytes=sizes, file_sha256=checksums
            )
            write_manifest(unfinished, manifest)
            self._folder.commit_checkpoint(unfinished, path, self._keep)

    def _remove(self, unfinished: Path) -> None:
        if dist.get_rank() == 0:
            shutil.rmtree(unfinished, ignore_errors=True)
        gather_objects(None, self._group)  # A barrier that touches no device.
