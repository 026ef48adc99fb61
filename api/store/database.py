"""The database file: its schema version, its migrations, and queries off the event loop.

The version is SQLite's `user_version`, and equals the number of scripts in migrations/ that have
been applied. To change the schema, add a script; never edit one that has been released.
"""

import asyncio
import secrets
import sqlite3
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from importlib.resources import files
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from pipeloom.simulator.errors import InputError

T = TypeVar("T")

_LAST_POSITION = 2**63 - 1


class Page(NamedTuple, Generic[T]):
    items: list[T]
    next_cursor: int | None


class Paging(NamedTuple):
    limit: int
    cursor: int | None = None  # Rows before this position. New rows thus never shift a page.


class Database:
    def __init__(self, path: Path, migrations: Sequence[str] | None = None) -> None:
        try:
            self._connection = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
            self._connection.row_factory = sqlite3.Row
            self._migrate(path, released_migrations() if migrations is None else migrations)
        except sqlite3.Error as error:
            raise InputError(f"{path}: cannot be opened as Pipeloom's database: {error}.") from None
        self._thread = ThreadPoolExecutor(1, "database")

    async def query(self, sql: str, *values: object) -> list[sqlite3.Row]:
        """Run one statement as its own transaction."""
        return await asyncio.wrap_future(
            self._thread.submit(lambda: self._connection.execute(sql, values).fetchall())
        )

    async def page(
        self,
        select: str,
        filters: dict[str, str | None],
        paging: Paging,
        convert: Callable[[sqlite3.Row], T],
    ) -> Page[T]:
        """Return the newest rows whose columns equal those `filters` that are set."""
        wanted = {column: value for column, value in filters.items() if value is not None}
        conditions = "".join(f" AND {column} = ?" for column in wanted)
        rows = await self.query(
            f"{select} WHERE position < ?{conditions} ORDER BY position DESC LIMIT ?",
            paging.cursor or _LAST_POSITION,
            *wanted.values(),
            paging.limit + 1,
        )
        shown = rows[: paging.limit]
        next_cursor = shown[-1]["position"] if len(rows) > len(shown) else None
        return Page([convert(row) for row in shown], next_cursor)

    def close(self) -> None:
        self._thread.shutdown()
        self._connection.close()

    def _migrate(self, path: Path, migrations: Sequence[str]) -> None:
        (version,) = self._connection.execute("PRAGMA user_version").fetchone()
        if version > len(migrations):
            raise InputError(
                f"{path} has schema version {version}, and this Pipeloom reads up to "
                f"{len(migrations)}. Upgrade Pipeloom to open it."
            )
        self._connection.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON;"
        )
        for number, script in enumerate(migrations[version:], start=version + 1):
            with self._connection:  # A script that fails leaves the earlier version whole.
                self._connection.executescript(f"BEGIN; {script}; PRAGMA user_version = {number};")


def released_migrations() -> list[str]:
    scripts = files("pipeloom.api.store").joinpath("migrations").iterdir()
    return [script.read_text("utf-8") for script in sorted(scripts, key=lambda each: each.name)]


def new_id() -> str:
    return secrets.token_hex(8)


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")
