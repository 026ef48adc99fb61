ALTER TABLE runs ADD COLUMN launcher TEXT;  -- Set before the run is handed to it.
ALTER TABLE runs ADD COLUMN job_id TEXT;
ALTER TABLE runs ADD COLUMN reason TEXT;    -- Why the job waits.

UPDATE runs SET launcher = 'local' WHERE started_at IS NOT NULL OR status = 'running';

-- A run's LoRA keys make another plan out of the one that it names. Lists leave such plans out.
ALTER TABLE plans ADD COLUMN base_id TEXT REFERENCES plans (id) ON DELETE CASCADE;
CREATE INDEX plans_by_base ON plans (base_id, position);

CREATE TABLE files (
    position   INTEGER PRIMARY KEY AUTOINCREMENT,
    name       TEXT NOT NULL UNIQUE,  -- In the data folder.
    bytes      INTEGER NOT NULL,
    sha256     TEXT,                  -- Null while the file is moved into place.
    created_at TEXT NOT NULL
);
