"""The database file: its schema version, its migrations, and queries off the event loop.

The version is SQLite's `user_version`, and equals the number of scripts in migrations/ that have
been applied. To change the schema, add a script; never edit one that has been released.
"""

import asyncio
import json
import logging
import secrets
import sqlite3
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from importlib.resources import files
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from pipeloom.api.problems import ProblemError
from pipeloom.api.store.integrity import error_code, find_damage, is_damage, open_unchanged
from pipeloom.simulator.base.errors import DiskFullError, InputError

T = TypeVar("T")

_LAST_POSITION = 2**63 - 1
# How SQLite reports a quota, and a full disk anywhere but in a plain write.
_FAILED_WRITES = (
    sqlite3.SQLITE_IOERR_WRITE,
    sqlite3.SQLITE_IOERR_FSYNC,
    sqlite3.SQLITE_IOERR_SHMSIZE,
)

_log = logging.getLogger(__name__)


class Page(NamedTuple, Generic[T]):
    items: list[T]
    next_cursor: int | None


class Paging(NamedTuple):
    limit: int
    cursor: int | None = None  # Rows before this position. New rows thus never shift a page.


class Database:
    def __init__(self, path: Path, migrations: Sequence[str] | None = None) -> None:
        self._path = path
        self.damage: str | None = None  # Once found, it stays until a restart.
        migrations = released_migrations() if migrations is None else migrations
        try:
            version = self._check(len(migrations)) if path.exists() else 0
            self._connection = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
            self._connection.row_factory = sqlite3.Row
            self._migrate(version, migrations)
        except sqlite3.Error as error:
            if is_damage(error):
                raise InputError(_damaged(path, error)) from None
            raise self._disk_full(error) or InputError(
                f"{path}: cannot be opened as Pipeloom's database: {error}."
            ) from None
        self._thread = ThreadPoolExecutor(1, "database")

    async def query(self, sql: str, *values: object) -> list[sqlite3.Row]:
        """Run one statement as its own transaction."""
        try:
            return await asyncio.wrap_future(
                self._thread.submit(lambda: self._connection.execute(sql, values).fetchall())
            )
        except sqlite3.Error as error:
            if is_damage(error):
                raise self.report_damage(error) from None
            if full := self._disk_full(error):
                raise full from None
            raise

    def parse_json(self, value: str | bytes) -> Any:
        try:
            return json.loads(value)
        except (TypeError, ValueError):
            raise self.report_damage("a stored value is not JSON") from None

    def report_damage(self, cause: object) -> ProblemError:
        """Make the health check fail from now on, and return the error to raise."""
        if self.damage is None:
            _log.error("%s", _damaged(self._path, cause))
        # Without the folder, since the health check needs no token.
        self.damage = _damaged(self._path.name, cause)
        return ProblemError("damaged-database", self.damage)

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

    def _check(self, newest: int) -> int:
        """Return the schema version, or refuse the file and leave it as it is."""
        with open_unchanged(self._path) as connection:
            version: int = connection.execute("PRAGMA user_version").fetchone()[0]
            if version > newest:
                raise InputError(
                    f"{self._path} has schema version {version}, and this Pipeloom reads up to "
                    f"{newest}. Upgrade Pipeloom to open it."
                )
            if fault := find_damage(connection, has_tables=version > 0):
                raise InputError(_damaged(self._path, fault))
        return version

    def _disk_full(self, error: sqlite3.Error) -> DiskFullError | None:
        if error_code(error) == sqlite3.SQLITE_FULL:
            return DiskFullError(f"{self._path}: cannot be written: No space left on device.")
        if getattr(error, "sqlite_errorcode", None) in _FAILED_WRITES:
            return DiskFullError(
                f"{self._path}: cannot be written: {error}. The disk or your quota may be full."
            )
        return None

    def _migrate(self, version: int, migrations: Sequence[str]) -> None:
        self._connection.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON;"
        )
        for number, script in enumerate(migrations[version:], start=version + 1):
            with self._connection:  # A script that fails leaves the earlier version whole.
                self._connection.executescript(f"BEGIN; {script}; PRAGMA user_version = {number};")
        self._connection.execute("PRAGMA shrink_memory")  # Cached pages would hide later damage.


def _damaged(path: object, cause: object) -> str:
    return (
        f"{path} is damaged: {cause}. Restore a backup, save its rows with sqlite3's `.recover`, "
        "or move it away to start with an empty one."
    )


def released_migrations() -> list[str]:
    scripts = files("pipeloom.api.store").joinpath("migrations").iterdir()
    return [script.read_text("utf-8") for script in sorted(scripts, key=lambda each: each.name)]


def new_id() -> str:
    return secrets.token_hex(8)


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")
