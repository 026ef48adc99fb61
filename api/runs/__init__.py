"""The run queue, and the launchers that start its runs."""
