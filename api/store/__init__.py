"""Plans, runs and uploads in SQLite. What a method wrote is on the disk when it returns."""
