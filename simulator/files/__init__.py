"""The one place through which the files that people write are read, and ours are written."""
