"""Stores uploaded files. One is written under a hidden name, and renamed once it is whole."""

import asyncio
import hashlib
import os
import secrets
from collections.abc import AsyncIterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pipeloom.api.data_folder import DataFolder
from pipeloom.api.file_names import check_file_name
from pipeloom.api.problems import ProblemError
from pipeloom.api.runs.usage import Usage
from pipeloom.api.store.files import Files, StoredFile
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.storage import sync, writing

_PARTIAL = ".upload-"


@dataclass(frozen=True)
class Uploads:
    folder: DataFolder
    files: Files
    usage: Usage

    async def open(self) -> None:
        """Clear up after a server that was killed during an upload."""
        for partial in self.folder.root.glob(f"{_PARTIAL}*"):
            partial.unlink()
        await self._settle()

    async def add(self, name: str, body: AsyncIterable[bytes], overwrite: bool) -> StoredFile:
        check_file_name(name)
        partial = self.folder.root / f"{_PARTIAL}{secrets.token_hex(8)}"
        target = self.folder.root / name
        try:
            size, sha256 = await _receive(body, partial, name)
            async with self.usage.lock:
                await self._settle()
                earlier, exists = await self.files.find(name), os.path.lexists(target)
                if earlier and exists and earlier.sha256 == sha256:
                    return earlier
                if exists:
                    _check_may_replace(name, earlier, overwrite)
                    await self.usage.check_file_unused(name)
                await self.files.reserve(name)
                with writing(name):
                    await asyncio.to_thread(_move, partial, target)
                return await self.files.complete(name, size, sha256)
        finally:
            partial.unlink(missing_ok=True)

    async def delete(self, name: str) -> None:
        async with self.usage.lock:
            await self.files.get(name)
            await self.usage.check_file_unused(name)
            with writing(name):  # First, since on a full disk the database needs the room.
                await asyncio.to_thread((self.folder.root / name).unlink, missing_ok=True)
            await self.files.delete(name)

    async def _settle(self) -> None:
        """Record what a reserved name holds: the earlier file, the new one, or none."""
        for name in await self.files.reserved():
            try:
                found = await asyncio.to_thread(_size_and_digest, self.folder.root / name)
            except FileNotFoundError:
                await self.files.delete(name)
            else:
                await self.files.complete(name, *found)


def _check_may_replace(name: str, earlier: StoredFile | None, overwrite: bool) -> None:
    if earlier is None:
        raise ProblemError(
            "conflict", f"the data folder has a '{name}' that is no upload. Choose another name."
        )
    if not overwrite:
        raise ProblemError(
            "conflict", f"'{name}' holds other content. Choose another name, or add overwrite=true."
        )


async def _receive(body: AsyncIterable[bytes], file: Path, name: str) -> tuple[int, str]:
    digest = hashlib.sha256()
    with writing(name):
        stream = file.open("xb")

    def write(chunk: bytes) -> None:
        digest.update(chunk)
        with writing(name):
            stream.write(chunk)
            stream.flush()

    try:
        async for chunk in body:
            await asyncio.to_thread(write, chunk)
        if not (size := stream.tell()):
            raise InputError(
                "the body is empty. Send the file, as curl's --data-binary @FILE does."
            )
        with writing(name):
            await asyncio.to_thread(os.fsync, stream.fileno())
    finally:
        with suppress(OSError):  # A failed write would be tried again, and hide its own error.
            stream.close()
    return size, digest.hexdigest()


def _move(partial: Path, target: Path) -> None:
    partial.replace(target)
    sync(target.parent)


def _size_and_digest(file: Path) -> tuple[int, str]:
    with file.open("rb") as stream:
        return file.stat().st_size, hashlib.file_digest(stream, "sha256").hexdigest()
