"""Runs one micro-batch's collectives under another's compute."""
