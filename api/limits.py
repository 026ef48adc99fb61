"""The service's own limits. Those on jobs, ranks and nesting are the simulator's."""

from pipeloom.simulator.base.limits import MIB

MAX_BODY_BYTES = 1 * MIB
MAX_UPLOAD_BYTES = 64 * MIB  # Traces, and a saved plan.
MAX_UPLOADED_FILES = 1_024
MAX_BODY_WAIT_S = 60
MAX_TIMELINE_JOBS = 250_000  # In one reply. A larger timeline is read by window.
MAX_LOG_BYTES = 4 * MIB  # In one reply.
MAX_PAGE_SIZE = 500
MAX_DATA_FILES = 1_024  # In a run's `data`, and in its `val_data`.
MAX_STEPS = 1_000_000
