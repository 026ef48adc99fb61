"""Limits on input, checked before any work that grows with it."""

from typing import NamedTuple

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

MAX_RANKS = 512
MAX_STAGES = 4_096
MAX_MICRO_BATCHES = 32_768
MAX_JOBS = 4_000_000  # Counted as three per stage and micro-batch.
MAX_LAYERS = 4_096
MAX_MEASURED_RUNS = 2_000  # In one calibration.
MAX_GPUS = 1 << 20
MAX_SIZE = 1 << 24  # Any other whole number: a width, a vocabulary, a sequence length.
MAX_AMOUNT = 1e12  # Any time, rate, memory size or factor.

MAX_HANDWRITTEN_BYTES = 256 * KIB  # YAML and TOML, whose parsers are slow.
MAX_SETTINGS_BYTES = 4 * MIB  # A scenario, a device file or a config.json, as JSON.
MAX_FILE_BYTES = 256 * MIB  # Plans, CSV, traces and training text.
MAX_UNPACKED_BYTES = 256 * MIB
MAX_NESTING = 32
MAX_YAML_VALUES = 100_000  # After aliases are expanded.
MAX_PROMPT_LINES = 1 << 20


class JsonLimit(NamedTuple):
    collections: int  # Lists and objects.
    values: int


MAX_JSON = JsonLimit(12_000_000, 40_000_000)
# Per stage and micro-batch, a plan has at most 7 actions and one overlapped pair of 2 jobs.
MAX_PLAN_JSON = JsonLimit(MAX_JOBS // 2, 4 * MAX_JOBS)
