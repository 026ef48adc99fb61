ALTER TABLE runs ADD COLUMN launcher TEXT;  -- Set before the run is handed to it.
ALTER TABLE runs ADD COLUMN job_id TEXT;
ALTER TABLE runs ADD COLUMN reason TEXT;    -- Why the job waits.

UPDATE runs SET launcher = 'local' WHERE started_at IS NOT NULL OR status = 'running';
