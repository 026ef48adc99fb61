"""Messages between the server and a worker: length-prefixed pickles."""

import pickle
import struct
from typing import Any, NamedTuple

LENGTH = struct.Struct("!Q")


class TaskResult(NamedTuple):
    value: Any = None
    error: Exception | None = None
    recycle: bool = False  # The worker has grown large, and should be replaced.


def frame(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(data)) + data
