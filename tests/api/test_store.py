"""The database's versions, damage to it, and a full disk."""

import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest

from pipeloom.api.schemas.stored import FilePage, PlanPage, RunPage, RunReply
from pipeloom.api.store.database import Database, released_migrations
from pipeloom.simulator import InputError
from tests.api.replies import problem, typed
from tests.api.serving import awaited, eventually, serving
from tests.api.test_runs import TIMES, path_of, rehearse, store_plan, wait_for_a_step
from tests.full_disk import files_limited_to
from tests.paths import TESTS

SAMPLE = TESTS / "samples" / "v1" / "pipeloom.db"
PAGE_BYTES = 4096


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
    assert (run["name"], run["model"], run["scenario"]) == (None, None, plan["scenario"])
    assert run["expected_s"] == pytest.approx(3 * 0.090)


def test_the_second_versions_database_opens(tmp_path):
    shutil.copy(TESTS / "samples" / "v2" / "pipeloom.db", tmp_path)
    with serving(tmp_path) as server:
        [file] = typed(server.client.get("/v1/files"), FilePage)["items"]
        plans = typed(server.client.get("/v1/plans"), PlanPage)["items"]
        run, _ = typed(server.client.get("/v1/runs"), RunPage)["items"]
        predicted = server.client.get(f"/v1/runs/{run['id']}/timeline?which=predicted").json()
    assert (file["name"], len(plans)) == ("corpus.txt", 2)
    assert (run["name"], run["launcher"], run["scenario"]["lora_rank"]) == ("adapters", "local", 2)
    assert 0 < predicted["step_ms"] != plans[0]["step_ms"]  # That of its own plan, with LoRA.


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


def overwrite(file, position, data):
    with file.open("r+b") as stream:
        stream.seek(position)
        stream.write(data)


def assert_refused_and_left_alone(file):
    def contents():  # The -shm file is only an index of the log.
        return {each: each.read_bytes() for each in file.parent.glob("*[!m]")}

    before = contents()
    with pytest.raises(InputError, match=r"pipeloom\.db is damaged: .*Restore a backup"):
        Database(file)
    assert contents() == before


@pytest.mark.parametrize("byte", [b"\0", b"\xff"])
def test_a_database_with_any_page_damaged_is_refused_and_left_alone(file, byte):
    for start in range(0, SAMPLE.stat().st_size, PAGE_BYTES):
        shutil.copy(SAMPLE, file)
        overwrite(file, start, byte * PAGE_BYTES)
        assert_refused_and_left_alone(file)


@pytest.mark.parametrize("text", [b'"programs"', b'"predicted_step_ms"'])
def test_damage_inside_a_value_is_refused(file, text):
    overwrite(file, file.read_bytes().index(text), bytes(8))
    assert query(file, "PRAGMA integrity_check") == [("ok",)]
    assert_refused_and_left_alone(file)


def test_the_log_of_a_killed_server_is_read_but_not_moved_into_a_damaged_file(file, tmp_path):
    with closing(Database(file)) as database:
        awaited(database.query("UPDATE runs SET error = 'kept'"))
        sound, damaged = (
            shutil.copytree(tmp_path, tmp_path / name, ignore=shutil.ignore_patterns("copy*"))
            for name in ("copy #1?", "copy 2")
        )
    with closing(Database(sound / file.name)) as database:
        assert awaited(database.query("SELECT error FROM runs"))[0]["error"] == "kept"
    overwrite(damaged / file.name, PAGE_BYTES, bytes(PAGE_BYTES))
    assert_refused_and_left_alone(damaged / file.name)


def test_health_fails_once_damage_shows(file):
    with serving(file.parent) as server:
        assert server.client.get("/healthz").status_code == 200
        overwrite(file, PAGE_BYTES, bytes(PAGE_BYTES))  # The root of `plans`, not yet cached.
        problem(server.client.get("/v1/plans"), 503, "damaged-database")
        detail = problem(server.client.get("/healthz"), 503, "damaged-database")["detail"]
    assert detail.startswith("pipeloom.db is damaged")


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_the_service_names_a_full_disk_and_goes_on_once_there_is_room(file):
    with serving(file.parent) as server:
        client = server.client
        plan_id = store_plan(client, TIMES | {"pp": 1})  # One rank starts soonest.
        path = path_of(rehearse(client, plan_id, 100_000))
        wait_for_a_step(client, path)
        with files_limited_to(1, server.process.pid):
            for reply in (client.post("/v1/plans", json=TIMES), rehearse(client, plan_id, 1)):
                assert f"{file}: cannot be written" in problem(reply, 507, "disk-full")["detail"]
            assert client.post(f"{path}/cancel").json()["status"] == "cancelled"
            assert len(client.get("/v1/plans").json()["items"]) == 2
        statuses = [("succeeded",), ("cancelled",)]
        eventually(lambda: query(file, "SELECT status FROM runs ORDER BY position") == statuses)
        assert client.post("/v1/plans", json=TIMES).status_code == 201
