"""What this rank's fake GPU has seen since the test began."""

import threading
import weakref
from contextlib import contextmanager
from typing import NamedTuple

_BLOCK_BYTES = 512  # torch's caching allocator rounds every request up to this.


class Call(NamedTuple):
    """One operation on an NCCL group."""

    group: object  # With `.options`, as it was made.
    name: str
    dtype: object
    numel: int


class Gpu:
    def __init__(self):
        self.reset()

    def reset(self, count=1):
        self.index, self.count = 0, count
        self.ops = set()  # Names of the kernels that ran, such as "mm".
        self.calls = []
        self.waits = []  # Why the host waited for the device, each time.
        self.timing_events = 0
        self.allocated = self.peak = 0
        self._storages, self._at_peak = {}, []
        self._may_wait = True

    def wait(self, cause):
        if threading.current_thread() is not threading.main_thread():
            return  # It holds up no launch.
        if not self._may_wait:
            raise AssertionError(f"the host waits for the device: {cause}")
        self.waits.append(cause)

    @contextmanager
    def never_waiting(self):
        """Fail at the line that makes the host wait for the device."""
        before, self._may_wait = self._may_wait, False
        try:
            yield
        finally:
            self._may_wait = before

    def hold(self, storage, origin):
        """Count a storage for as long as it lives, at its present size."""
        key, storages = id(storage), self._storages
        size = -(-storage.nbytes() // _BLOCK_BYTES) * _BLOCK_BYTES
        earlier, origin, reference = storages.get(key, (0, origin, None))
        if key in storages and size == earlier:
            return

        def free(_):
            held, _, _ = storages.pop(key)
            if storages is self._storages:
                self.allocated -= held

        storages[key] = (size, origin, reference or weakref.ref(storage, free))
        self.allocated += size - earlier
        if self.allocated > self.peak:
            self.peak = self.allocated
            self._at_peak = list(storages.values())

    def resized(self, storage):
        if id(storage) in self._storages:
            self.hold(storage, None)

    def reset_peak(self):
        self.peak = self.allocated

    def describe_peak(self, lines=15):
        """Return the largest holders of memory at the peak, by the op and shape that made them."""
        totals = {}
        for size, origin, _ in self._at_peak:
            count, total = totals.get(origin, (0, 0))
            totals[origin] = count + 1, total + size
        largest = sorted(totals.items(), key=lambda item: -item[1][1])[:lines]
        return "\n".join(
            f"{total / 2**20:9.1f} MiB  {count} × {op} {dtype} {list(shape)}"
            for (op, dtype, shape), (count, total) in largest
        )


gpu = Gpu()
