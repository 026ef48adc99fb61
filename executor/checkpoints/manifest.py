"""`checkpoint.json`: a checkpoint's progress and settings, and what its files must hold."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from pipeloom.executor.checkpoints.train_state import Progress, TrainingSettings
from pipeloom.simulator.base.documents import read_document
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.schema import Schema, input_errors
from pipeloom.simulator.base.storage import check_format_version, write_json

FORMAT_VERSION = 2
MANIFEST = "checkpoint.json"

_FileName = Annotated[str, Field(pattern=r"^[\w.-]+$")]


class Manifest(Schema):
    format_version: int = FORMAT_VERSION
    progress: Progress
    settings: TrainingSettings
    file_bytes: dict[_FileName, int]
    file_sha256: dict[_FileName, str] = Field(default_factory=dict)
    """Format 1 has neither this nor `sha256`."""
    sha256: str | None = None
    """Of all the other keys."""


def write_manifest(folder: Path, manifest: Manifest) -> None:
    document = manifest.model_dump(mode="json")
    write_json(folder / MANIFEST, document | {"sha256": _document_sha256(document)})


def read_manifest(folder: Path) -> Manifest:
    with input_errors(str(folder / MANIFEST)):
        document = read_document(folder / MANIFEST)
        version = check_format_version(document, FORMAT_VERSION, "checkpoint")
        manifest = Manifest.parse(document)
        has_checksums = version > 1 or manifest.sha256 or manifest.file_sha256
        if has_checksums and manifest.sha256 != _document_sha256(document):
            raise InputError("it is damaged or was edited, and does not match its checksum.")
    return manifest


def file_sha256(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _document_sha256(document: Mapping[str, Any]) -> str:
    content = {key: value for key, value in document.items() if key != "sha256"}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
