"""Stored runs. One goes from queued to running to a final status, or straight to a final one.

A job that Slurm requeues is queued again.
"""

import json
import sqlite3
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from pipeloom.api.problems import ProblemError
from pipeloom.api.runs.request import lora_keys, own_plan_id
from pipeloom.api.store.database import Database, Page, Paging, new_id, now

Status = Literal["queued", "running", "succeeded", "failed", "cancelled", "interrupted"]

_OF_PLAN = "(SELECT json_extract(CAST(summary AS TEXT), '$.{}') FROM plans WHERE id = plan_id)"
_COLUMNS = (
    "position, id, plan_id, status, request, ranks, created_at, started_at, finished_at, error, "
    f"launcher, job_id, reason, {_OF_PLAN.format('schedule')} AS schedule, "
    f"{_OF_PLAN.format('scenario')} AS scenario, {_OF_PLAN.format('step_ms')} AS plan_step_ms"
)
_SELECT = f"SELECT {_COLUMNS}, result FROM runs"
_WITHOUT_STEPS = (
    "json_remove(result, '$.losses', '$.grad_norms', '$.step_ms', '$.balance_losses') AS result"
)


class Run(NamedTuple):
    id: str
    plan_id: str
    schedule: str
    status: Status
    request: dict[str, Any]
    ranks: int
    created_at: str
    started_at: str | None
    finished_at: str | None
    error: str | None
    result: dict[str, Any] | None
    launcher: str | None
    job_id: str | None
    reason: str | None
    scenario: dict[str, Any]  # The plan's, with the request's LoRA keys.
    plan_step_ms: float

    @property
    def own_plan_id(self) -> str:
        return own_plan_id(self.request)

    @property
    def has_ended(self) -> bool:
        return self.status not in ("queued", "running")


class RunState(NamedTuple):
    """Of a run that has not ended."""

    status: Status
    job_id: str | None = None
    reason: str | None = None


class RunOutcome(NamedTuple):
    status: Status
    error: str | None = None
    result: dict[str, Any] | None = None


@dataclass(frozen=True)
class Runs:
    database: Database
    unsaved: dict[str, RunOutcome] = field(default_factory=dict)
    """Outcomes that a full disk kept from being stored. Reads include them."""

    async def add(self, request: dict[str, Any], ranks: int, idempotency_key: str | None) -> Run:
        [row] = await self.database.query(
            "INSERT INTO runs (id, plan_id, idempotency_key, status, request, ranks, created_at) "
            f"VALUES (?, ?, ?, 'queued', ?, ?, ?) RETURNING {_COLUMNS}, result",
            *(new_id(), request["plan_id"], idempotency_key, json.dumps(request), ranks, now()),
        )
        return self._run(row)

    async def update(self, run_id: str, launcher: str, state: RunState) -> None:
        await self.database.query(
            "UPDATE runs SET launcher = ?, status = ?, job_id = coalesce(?, job_id), reason = ?, "
            "started_at = coalesce(started_at, ?) WHERE id = ?",
            *(launcher, *state, now() if state.status == "running" else None, run_id),
        )

    async def end(self, run_id: str, outcome: RunOutcome) -> None:
        await self.database.query(
            "UPDATE runs SET status = ?, error = ?, result = ?, finished_at = ?, reason = NULL "
            "WHERE id = ?",
            *(outcome.status, outcome.error, outcome.result and json.dumps(outcome.result)),
            *(now(), run_id),
        )

    async def delete(self, run_id: str) -> None:
        await self.database.query("DELETE FROM runs WHERE id = ?", run_id)
        self.unsaved.pop(run_id, None)

    async def save_outcomes(self) -> None:
        for run_id, outcome in list(self.unsaved.items()):
            await self.end(run_id, outcome)
            del self.unsaved[run_id]

    async def get(self, run_id: str) -> Run:
        for run in await self._where("id", run_id):
            return run
        raise ProblemError("not-found", f"there is no run '{run_id[:80]}'. See GET /v1/runs.")

    async def first_of_plan(self, plan_id: str) -> str | None:
        rows = await self.database.query("SELECT id FROM runs WHERE plan_id = ? LIMIT 1", plan_id)
        return rows[0]["id"] if rows else None

    async def with_key(self, idempotency_key: str) -> Run | None:
        return next(iter(await self._where("idempotency_key", idempotency_key)), None)

    async def with_status(self, status: Status) -> list[Run]:
        """Return them oldest first."""
        return await self._where("status", status)

    async def counts(self) -> dict[Status, int]:
        rows = await self.database.query("SELECT status, count(*) FROM runs GROUP BY status")
        return {row[0]: row[1] for row in rows}

    async def page(self, paging: Paging, status: Status | None, plan_id: str | None) -> Page[Run]:
        """Return a page of runs, without the lists in their results that grow with the steps."""
        select = f"SELECT {_COLUMNS}, {_WITHOUT_STEPS} FROM runs"
        return await self.database.page(
            select, {"status": status, "plan_id": plan_id}, paging, self._run
        )

    async def _where(self, column: str, value: str) -> list[Run]:
        rows = await self.database.query(f"{_SELECT} WHERE {column} = ? ORDER BY position", value)
        return [self._run(row) for row in rows]

    def _run(self, row: sqlite3.Row) -> Run:
        run, parse = Run(*(row[name] for name in Run._fields)), self.database.parse_json
        request = parse(row["request"])
        run = run._replace(
            request=request,
            result=row["result"] and parse(row["result"]),
            scenario=parse(row["scenario"]) | lora_keys(request),
        )
        outcome = self.unsaved.get(run.id)
        return run._replace(**outcome._asdict()) if outcome else run
