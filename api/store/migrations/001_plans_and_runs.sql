CREATE TABLE plans (
    position   INTEGER PRIMARY KEY AUTOINCREMENT,
    id         TEXT NOT NULL UNIQUE,
    created_at TEXT NOT NULL,
    summary    BLOB NOT NULL,  -- JSON: the simulated result, without the jobs.
    file       BLOB NOT NULL   -- JSON: the plan file. Last, so that a list never reads it.
);

CREATE TABLE runs (
    position        INTEGER PRIMARY KEY AUTOINCREMENT,
    id              TEXT NOT NULL UNIQUE,
    plan_id         TEXT NOT NULL REFERENCES plans (id),
    idempotency_key TEXT UNIQUE,
    status          TEXT NOT NULL,
    request         TEXT NOT NULL,  -- JSON.
    ranks           INTEGER NOT NULL,
    created_at      TEXT NOT NULL,
    started_at      TEXT,
    finished_at     TEXT,
    error           TEXT,
    result          TEXT            -- JSON: what `pipeloom run --json` prints.
);

CREATE INDEX runs_by_status ON runs (status, position);
CREATE INDEX runs_by_plan ON runs (plan_id, position);
