"""Runs a plan as a Slurm job, for `pipeloom run` and `pipeloom serve`."""
