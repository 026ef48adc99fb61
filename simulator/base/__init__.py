"""Errors, limits and wording, and the one place through which files are read and written."""
