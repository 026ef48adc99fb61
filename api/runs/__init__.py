"""The run queue, and the `pipeloom run` processes that it starts."""
