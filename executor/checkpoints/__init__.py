"""Distributed checkpoints, which can be loaded under any parallel layout."""
