"""The data folder's files that clients have uploaded. They may replace or delete only these."""

import sqlite3
from dataclasses import dataclass
from typing import NamedTuple

from pipeloom.api.problems import ProblemError
from pipeloom.api.store.database import Database, Page, Paging, now

_SELECT = "SELECT * FROM (SELECT * FROM files WHERE sha256 IS NOT NULL)"


class StoredFile(NamedTuple):
    name: str
    bytes: int
    sha256: str
    created_at: str


@dataclass(frozen=True)
class Files:
    database: Database

    async def reserve(self, name: str) -> None:
        """Note that a file is about to change, so that the next server can settle it."""
        await self.database.query(
            "INSERT OR REPLACE INTO files (name, bytes, created_at) VALUES (?, 0, ?)", name, now()
        )

    async def complete(self, name: str, size: int, sha256: str) -> StoredFile:
        [row] = await self.database.query(
            "UPDATE files SET bytes = ?, sha256 = ? WHERE name = ? RETURNING *", size, sha256, name
        )
        return _file(row)

    async def reserved(self) -> list[str]:
        rows = await self.database.query("SELECT name FROM files WHERE sha256 IS NULL")
        return [row["name"] for row in rows]

    async def find(self, name: str) -> StoredFile | None:
        rows = await self.database.query(f"{_SELECT} WHERE name = ?", name)
        return _file(rows[0]) if rows else None

    async def get(self, name: str) -> StoredFile:
        if found := await self.find(name):
            return found
        raise ProblemError("not-found", f"no file '{name[:200]}' was uploaded. See GET /v1/files.")

    async def page(self, paging: Paging) -> Page[StoredFile]:
        return await self.database.page(_SELECT, {}, paging, _file)

    async def delete(self, name: str) -> None:
        await self.database.query("DELETE FROM files WHERE name = ?", name)


def _file(row: sqlite3.Row) -> StoredFile:
    return StoredFile(*(row[name] for name in StoredFile._fields))
