"""Tells a damaged database from a sound one, without writing to it."""

import sqlite3
from contextlib import closing
from pathlib import Path

# SQLite has no checksums, but most of the file is JSON, which damage rarely leaves valid.
_JSON_COLUMNS = {"plans": ("summary", "file"), "runs": ("request", "result")}
_DAMAGE_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_DAMAGE_MESSAGES = ("malformed JSON", "Could not decode to UTF-8")  # These have no code.


def open_unchanged(path: Path) -> closing[sqlite3.Connection]:
    """Connect for reading. A writer would move the write-ahead log into the file as it closed."""
    has_log = path.with_name(f"{path.name}-wal").exists()
    mode = "mode=ro" if has_log else "immutable=1"  # The first would leave an empty log behind.
    return closing(sqlite3.connect(f"{path.absolute().as_uri()}?{mode}", uri=True))


def find_damage(connection: sqlite3.Connection, has_tables: bool) -> str | None:
    """Read every page, and return the first fault."""
    (verdict,) = connection.execute("PRAGMA integrity_check(1)").fetchone()
    if verdict != "ok":
        return str(verdict).splitlines()[-1]
    for table, *_ in connection.execute("PRAGMA foreign_key_check"):
        return f"a row of {table} refers to one that is missing"
    for table, columns in _JSON_COLUMNS.items() if has_tables else ():
        for column in columns:
            invalid = f"{column} IS NOT NULL AND NOT json_valid(CAST({column} AS TEXT))"
            for (row_id,) in connection.execute(f"SELECT id FROM {table} WHERE {invalid}"):
                return f"{table}.{column} of {row_id} is not JSON"
    return None


def error_code(error: sqlite3.Error) -> int:
    """Return the primary result code, without its extended part."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def is_damage(error: sqlite3.Error) -> bool:
    return error_code(error) in _DAMAGE_CODES or str(error).startswith(_DAMAGE_MESSAGES)
