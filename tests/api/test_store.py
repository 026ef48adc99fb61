"""The database's versions."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from pipeloom.api.replies.stored import PlanPage, RunPage, RunReply
from pipeloom.api.store.database import Database, released_migrations
from pipeloom.simulator import InputError
from tests.api.replies import typed
from tests.api.serving import awaited, serving

SAMPLE = Path(__file__).parents[1] / "samples" / "v1" / "pipeloom.db"


@pytest.fixture
def file(tmp_path):
    return Path(shutil.copy(SAMPLE, tmp_path))


def query(file, sql):
    with closing(sqlite3.connect(file)) as connection:
        return connection.execute(sql).fetchall()


def test_the_first_versions_database_still_opens(file):
    with serving(file.parent) as server:
        [plan] = typed(server.client.get("/v1/plans"), PlanPage)["items"]
        timeline = server.client.get(f"/v1/plans/{plan['id']}/timeline").json()
        [listed] = typed(server.client.get("/v1/runs"), RunPage)["items"]
        run = typed(server.client.get(f"/v1/runs/{listed['id']}"), RunReply)
    assert timeline["step_ms"] == plan["step_ms"] == 90
    assert (run["status"], run["plan_id"]) == ("succeeded", plan["id"])
    assert len(run["result"]["step_ms"]) == 3


def test_a_later_migration_runs_once_and_keeps_the_rows(file):
    migrations = [*released_migrations(), "ALTER TABLE plans ADD COLUMN label TEXT DEFAULT 'old'"]
    for _ in range(2):
        with closing(Database(file, migrations)) as database:
            [row] = awaited(database.query("SELECT label FROM plans"))
            assert row["label"] == "old"
    assert query(file, "PRAGMA user_version") == [(len(migrations),)]


def test_a_failed_migration_leaves_the_database_whole(file):
    with pytest.raises(InputError, match="cannot be opened"):
        Database(file, [*released_migrations(), "DELETE FROM runs; NOT SQL"])
    assert query(file, "SELECT count(*) FROM runs") == [(1,)]
    assert query(file, "PRAGMA user_version") == [(len(released_migrations()),)]


def test_a_newer_database_is_refused_and_left_alone(file):
    query(file, "PRAGMA user_version = 99")
    before = file.read_bytes()
    with pytest.raises(InputError, match=r"schema version 99.*Upgrade"):
        Database(file)
    assert file.read_bytes() == before


def test_a_file_that_is_no_database_is_refused(file):
    file.write_text("not a database, but long enough to be taken for the header of one\n" * 4)
    with pytest.raises(InputError, match="not a database"):
        Database(file)
