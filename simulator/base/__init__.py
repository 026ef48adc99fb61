"""Errors, input limits, number formatting, and all reading and writing of files."""
