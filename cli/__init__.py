"""The `pipeloom` command. Nothing here is meant to be imported."""
