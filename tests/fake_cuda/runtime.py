"""Stands in for `torch.cuda`: H100s that have always finished their work."""

import ctypes
import uuid
from contextlib import nullcontext
from time import perf_counter
from types import SimpleNamespace

import torch

from tests.fake_cuda.gpu import gpu
from tests.fake_cuda.guard import library

_MEMORY_BYTES = 80 * 10**9


class Event:
    def __init__(self, enable_timing=False, blocking=False):
        self._timed, self._at = enable_timing, None

    def record(self, stream=None):
        gpu.timing_events += self._timed
        self._at = perf_counter()

    def wait(self, stream=None):
        pass

    def query(self):
        return True

    def synchronize(self):
        gpu.wait("synchronizing an event")

    def elapsed_time(self, end):
        assert self._timed and end._timed, "CUDA: both events need enable_timing"
        assert self._at and end._at, "CUDA: both events must have been recorded"
        return 1000 * (end._at - self._at)


class Stream(nullcontext):
    def __init__(self, device=None, priority=0):
        super().__init__()
        self.priority = priority

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        pass

    def wait_stream(self, stream):
        pass

    def query(self):
        return True

    def synchronize(self):
        gpu.wait("synchronizing a stream")


def _properties(device=None):
    index = torch.cuda._utils._get_device_index(device, optional=True) if device is not None else -1
    return SimpleNamespace(
        name="NVIDIA H100 80GB HBM3",
        uuid=uuid.UUID(int=gpu.index if index < 0 else index),
        total_memory=_MEMORY_BYTES,
        major=9,
        minor=0,
        multi_processor_count=132,
    )


def install():
    guard = ctypes.CDLL(library())
    guard.install_guard()
    stream = Stream()

    def set_device(device):
        gpu.index = torch.device("cuda", device).index if isinstance(device, int) else device.index
        guard.set_current_device(gpu.index)

    vars(torch.cuda).update(
        _lazy_init=lambda: None,
        is_available=lambda: True,
        is_bf16_supported=lambda including_emulation=True: True,
        is_current_stream_capturing=lambda: False,
        device_count=lambda: gpu.count,
        current_device=lambda: gpu.index,
        set_device=set_device,
        device=nullcontext,
        get_device_properties=_properties,
        Event=Event,
        Stream=Stream,
        stream=nullcontext,
        current_stream=lambda device=None: stream,
        default_stream=lambda device=None: stream,
        synchronize=lambda device=None: gpu.wait("synchronizing the device"),
        memory_allocated=lambda device=None: gpu.allocated,
        max_memory_allocated=lambda device=None: gpu.peak,
        reset_peak_memory_stats=lambda device=None: gpu.reset_peak(),
        mem_get_info=lambda device=None: (_MEMORY_BYTES - gpu.allocated, _MEMORY_BYTES),
        get_rng_state=lambda device=None: torch.zeros(16, dtype=torch.uint8),
        set_rng_state=lambda state, device=None: None,
    )
    torch.cuda.nccl.version = lambda: (2, 28, 0)
