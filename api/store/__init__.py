"""Plans and runs in SQLite. Whatever a method wrote is on the disk when it returns."""
