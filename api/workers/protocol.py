"""What the server and a worker say to each other: pickles, each after its length."""

import pickle
import struct
from typing import Any, NamedTuple

LENGTH = struct.Struct("!Q")


class Outcome(NamedTuple):
    value: Any = None
    error: Exception | None = None
    retiring: bool = False  # The worker has grown large, and should be replaced.


def frame(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(data)) + data
