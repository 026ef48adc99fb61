"""Stored plans. They never change."""

import sqlite3
from dataclasses import dataclass
from typing import Any

from pipeloom.api.problems import ProblemError
from pipeloom.api.store.database import Database, Page, Paging, new_id, now

PlanSummary = dict[str, Any]  # A `schemas.stored.StoredPlan`, as JSON.

_SELECT = "SELECT position, id, created_at, summary FROM plans"
_SELECT_POSTED = f"SELECT * FROM ({_SELECT} WHERE base_id IS NULL)"
_SELECT_PART = (
    "SELECT CASE WHEN json_valid(CAST(file AS TEXT)) "
    "THEN json_quote(json_extract(CAST(file AS TEXT), '$.{}')) END FROM plans"
)


@dataclass(frozen=True)
class Plans:
    database: Database

    async def add(self, file: bytes, summary: bytes) -> PlanSummary:
        [row] = await self.database.query(
            "INSERT INTO plans (id, created_at, summary, file) VALUES (?, ?, ?, ?) "
            "RETURNING id, created_at, summary",
            *(new_id(), now(), summary, file),
        )
        return self._summary(row)

    async def add_variant(self, plan_id: str, base_id: str, file: bytes, summary: bytes) -> None:
        """Store a plan that a run's keys made of another. It is deleted with that."""
        await self.database.query(
            "INSERT OR IGNORE INTO plans (id, base_id, created_at, summary, file) "
            "SELECT ?, id, ?, ?, ? FROM plans WHERE id = ?",
            *(plan_id, now(), summary, file, base_id),
        )

    async def delete(self, plan_id: str) -> None:
        await self.database.query("DELETE FROM plans WHERE id = ?", plan_id)

    async def check_posted(self, plan_id: str) -> None:
        """Refuse the id of a variant too."""
        await self._row(_SELECT_POSTED, plan_id)

    async def summary(self, plan_id: str) -> PlanSummary:
        return self._summary(await self._row(_SELECT, plan_id))

    async def file(self, plan_id: str) -> bytes:
        select = "SELECT file, json_valid(CAST(file AS TEXT)) FROM plans"
        file, is_json = await self._row(select, plan_id)
        if not is_json:
            raise self.database.report_damage(f"plans.file of {plan_id} is not JSON")
        return bytes(file)

    async def model(self, plan_id: str) -> Any:
        """Return the architecture in a plan's file, without loading its programs."""
        return await self._part(plan_id, "model")

    async def device(self, plan_id: str) -> Any:
        return await self._part(plan_id, "device")

    async def page(self, paging: Paging) -> Page[PlanSummary]:
        return await self.database.page(_SELECT_POSTED, {}, paging, self._summary)

    async def _part(self, plan_id: str, key: str) -> Any:
        return self.database.parse_json((await self._row(_SELECT_PART.format(key), plan_id))[0])

    async def _row(self, select: str, plan_id: str) -> sqlite3.Row:
        for row in await self.database.query(f"{select} WHERE id = ?", plan_id):
            return row
        raise ProblemError("not-found", f"there is no plan '{plan_id[:80]}'. See GET /v1/plans.")

    def _summary(self, row: sqlite3.Row) -> PlanSummary:
        summary = self.database.parse_json(row["summary"])
        return {"id": row["id"], "created_at": row["created_at"], **summary}
