"""The folders that a run writes to, `--out` and `--export`: their checks and their locks."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from pipeloom.executor.launch import torchrun_rank
from pipeloom.executor.training.run_config import RunConfig
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.locks import lock_folder, share_lock
from pipeloom.simulator.results.run_folder import is_run_folder
from pipeloom.simulator.spec.run_options import RunOptions


@contextmanager
def lock_folders(options: RunOptions) -> Iterator[list[str]]:
    """Lock the folders before anything in them is read. Yield notes on those that cannot be."""
    notes = []
    with ExitStack() as stack:
        for folder, key in _folders(options).items() if not torchrun_rank() else ():
            _check_writable(folder, key)
            if not stack.enter_context(lock_folder(folder, key)):
                notes.append(
                    f"The file system of {folder} has no locks, so a second run could write there."
                )
        yield notes


@contextmanager
def share_locks(options: RunOptions) -> Iterator[None]:
    """Keep the folders locked while this rank lives, even if it outlives the rest of its run."""
    with ExitStack() as stack:
        for folder in _folders(options):
            stack.enter_context(share_lock(folder))
        yield


def check_folders(run: RunConfig) -> None:
    options = run.options
    if run.continues_in_place and options.eval:
        raise InputError("--eval would replace the run that it reads. Give another --out.", "out")
    for folder, key in _folders(options).items():
        _check_writable(folder, key)
    is_restart = _is_restart(run)
    may_replace = options.overwrite or run.continues_in_place or is_restart
    if run.folder and not may_replace and (found := run.folder.contents()):
        resume = f" --resume {options.out} to continue it," if run.folder.checkpoints() else ""
        raise InputError(
            f"{found[0]} exists, and this run would replace it. Give another --out,{resume} or "
            "--overwrite.",
            "out",
        )
    if options.export:
        export = options.export.expanduser()
        if (export / "config.json").exists() and not (options.overwrite or is_restart):
            raise InputError(
                f"{export} already holds a model. Give another --export, or --overwrite.", "export"
            )


def _is_restart(run: RunConfig) -> bool:
    """Whether `--auto-resume` found an earlier attempt: a checkpoint, or nothing to lose."""
    folder = run.folder
    if not (run.options.auto_resume and folder and is_run_folder(folder.path)):
        return False
    return run.continues_in_place or not (folder.checkpoints() or folder.result())


def _check_writable(folder: Path, key: str) -> None:
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise InputError(f"--{key} {folder}: {nearest} is not a folder.", key)
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"--{key} {folder}: {nearest} cannot be written.", key)


def _folders(options: RunOptions) -> dict[Path, str]:
    """Return each folder once, with its flag."""
    folders = {options.folder: "out"} if options.folder else {}
    if options.export:
        export = options.export.expanduser()
        if os.path.realpath(export) not in map(os.path.realpath, folders):
            folders[export] = "export"
    return folders
