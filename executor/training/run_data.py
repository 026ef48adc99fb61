"""Resolves a run's data: what it trains on, and what it validates on."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from pipeloom.executor.checkpoints.train_state import TrainingSettings
from pipeloom.executor.data.batches import Dataset
from pipeloom.executor.data.corpus import ProgressBar
from pipeloom.executor.data.holdout import Share
from pipeloom.executor.data.report import DataReport, report_on
from pipeloom.executor.data.sources import Chain, Source, has_structure, open_source
from pipeloom.executor.data.tokens import SeededTokens
from pipeloom.executor.training.model_encoder import ModelEncoder
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.spec.run_options import RunOptions, flag_of
from pipeloom.simulator.spec.setup import Setup

DATA_KEYS = {"data", "raw_data", "pack", "val_data", "val_share"}  # `with_data_options` sets them.


class RunData(NamedTuple):
    """A dataset is None where a user's stages bring their own."""

    train: Dataset | None = None
    val: Dataset | None = None
    report: DataReport | None = None
    val_report: DataReport | None = None
    val_digest: str | None = None


def with_data_options(settings: TrainingSettings, options: RunOptions) -> TrainingSettings:
    """Return an earlier run's settings, or the defaults, under the flags that concern the data."""
    changes: dict[str, object] = {}
    if options.data:
        paths = _absolute(options.data)
        changes["data"] = paths[0] if len(paths) == 1 else paths
    is_same_data = settings.data and changes.get("data", settings.data) == settings.data
    stays_raw = is_same_data and settings.raw_data and has_structure(settings.data_files)
    changes["raw_data"] = options.raw_data or bool(stays_raw)
    changes["pack"] = options.pack or settings.pack
    if options.val_data or options.val_share:  # Either replaces an earlier run's choice.
        changes["val_data"] = options.val_data and _absolute(options.val_data)
        changes["val_share"] = options.val_share
    return settings.model_copy(update=changes)


def resolve_data(
    setup: Setup,
    settings: TrainingSettings,
    options: RunOptions,
    own_dataset: Dataset | None,
    bar: ProgressBar,
) -> tuple[RunData, TrainingSettings]:
    """Return the data, and the settings with what was found in it."""
    _check_options(settings, options, own_dataset)
    if own_dataset is not None:
        return RunData(), settings
    encoder, seq_len = ModelEncoder(setup), setup.seq_len
    source = None
    if settings.data_files:
        source = open_source(settings.data_files, encoder, settings.raw_data, bar)
    if options.pack and not (source and source.samples):
        raise InputError(
            "--pack needs the samples of JSON Lines. Text and tokens fill each sequence already.",
            "pack",
        )
    pack = settings.pack and bool(source and source.samples)
    digest = source and source.digest
    settings = settings.model_copy(update={"pack": pack, "data_digest": digest})
    held_share = None if options.eval else settings.val_share
    data = RunData(SeededTokens(settings.seed, encoder.vocab, seq_len))
    if source:
        _check_fills_a_sequence(source, seq_len, options)
        train = _dataset(source, seq_len, pack, Share(held_share, False) if held_share else None)
        data = RunData(train, report=report_on(train, encoder))
    if source and held_share:
        val = _dataset(source, seq_len, pack, Share(held_share, True))
        data = data._replace(val=val, val_report=report_on(val, encoder, empty_lines=False))
    elif settings.val_data and not options.eval:
        with _as_fault_of("val_data"):
            source = open_source(settings.val_data, encoder, settings.raw_data, bar)
            val, digest = _dataset(source, seq_len, pack, None), source.digest
        data = data._replace(val=val, val_report=report_on(val, encoder), val_digest=digest)
    return data, settings


def _absolute(paths: Sequence[Path]) -> tuple[str, ...]:
    """A name that no file has may be a pattern. Its matches are sorted, as on every node."""
    found: list[Path] = []
    for path in (path.expanduser() for path in paths):
        is_pattern = "*" in path.name and not os.path.lexists(path)
        found += (is_pattern and sorted(path.parent.glob(re.sub(r"\*+", "*", path.name)))) or [path]
    return tuple(str(path.absolute()) for path in found)


def _check_options(
    settings: TrainingSettings, options: RunOptions, own_dataset: Dataset | None
) -> None:
    for key in ("data", "val_data", "raw_data") if own_dataset is not None else ():
        if getattr(options, key):
            problem = f"{flag_of(key)} does not go with stages that bring their own dataset."
            raise InputError(problem, key)
    if settings.pack and settings.stages:
        raise InputError(
            "--pack does not go with --stages, whose attention it cannot mask.", "pack"
        )
    for key in ("val_every", "val_batches") if not settings.validates else ():
        if getattr(options, key):
            problem = f"{flag_of(key)} needs --val-data FILE, or --val-share to hold data out."
            raise InputError(problem, key)
    for key in ("val_share", "raw_data") if own_dataset is None and not settings.data else ():
        if getattr(options, key):
            raise InputError(f"{flag_of(key)} needs --data FILE.", key)
    if settings.val_share and own_dataset is not None and len(own_dataset) < 2:
        raise InputError("--val-share needs a dataset of at least two samples.", "val_share")


def _check_fills_a_sequence(source: Source, seq_len: int, options: RunOptions) -> None:
    tokens = sum(array.length for _, array in source.streams)
    if tokens <= seq_len and not (options.eval or source.samples):
        raise InputError(
            f"{source.name} has {tokens} tokens, and one sequence needs {seq_len + 1}. Give more "
            "text, or lower seq_len.",
            "data",
        )


def _dataset(source: Source, seq_len: int, pack: bool, share: Share | None) -> Chain:
    dataset = source.dataset(seq_len, pack, share)
    if len(dataset):
        return dataset
    if dataset.rows is not None and (dropped := dataset.rows.layout.facts["dropped"]):
        raise InputError(
            f"{source.name}: all {dropped:,} samples were dropped, since nothing in them counts "
            f"within the first {seq_len:,} tokens. Raise seq_len.",
            "data",
        )
    if source.samples and not source.samples.facts["records"]:
        raise InputError(
            f"{source.name}: no line has an assistant's turn, a completion or a text to train on.",
            "data",
        )
    raise InputError(f"{source.name} is too small to hold a share of it out.", "val_share")


@contextmanager
def _as_fault_of(key: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        error.key = key if error.key == "data" else error.key
        raise
