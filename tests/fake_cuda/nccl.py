"""Stands in for `ProcessGroupNCCL`, with NCCL's rules at their strictest.

Every operation blocks the host until it is matched, so nothing is buffered and nothing overtakes.
No data moves: the ranks compare a description of each operation, over gloo.
"""

import json
import sys
from dataclasses import dataclass, field
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from pipeloom.executor.comm import mesh
from tests.fake_cuda.gpu import Call, gpu

_INTEGERS = (torch.bool, torch.int8, torch.uint8, torch.int32, torch.int64)
_DTYPES = (*_INTEGERS, torch.float16, torch.bfloat16, torch.float32, torch.float64)
_DESCRIPTION_BYTES = 256
_open = []


@dataclass(slots=True)
class _Config:
    min_ctas: int | None = None
    max_ctas: int | None = None


@dataclass(slots=True)
class _Options:
    is_high_priority_stream: bool = False
    config: _Config = field(default_factory=_Config)
    group_name: str = ""
    global_ranks_in_group: list = field(default_factory=list)
    _timeout: timedelta = timedelta(minutes=10)


class _Work(dist.Work):
    """Holds its tensors until it is awaited, as torch's does."""

    def __init__(self, tensors):
        super().__init__()
        self._tensors = tensors

    def wait(self, timeout=None):
        self._tensors = ()
        return True


class StrictNccl(dist.ProcessGroup):
    Options = _Options

    def __init__(self, store, rank, size, options):
        super().__init__(rank, size)
        self.options, self.timeout = options, options._timeout
        self._gloo = dist.ProcessGroupGloo(store, rank, size, options._timeout)
        _open.append(self)

    def getBackendName(self):
        return "nccl"

    def getGroupName(self):
        return self.options.group_name

    group_name = property(getGroupName)

    def _set_group_name(self, name):
        pass

    def _set_sequence_number_for_group(self):
        pass

    def send(self, tensors, peer, tag):
        self._gloo.send([self._describe("send", tensors, "transfer")], peer, 0).wait(self.timeout)
        return _Work(tensors)

    def recv(self, tensors, peer, tag):
        ours = self._describe("recv", tensors, "transfer")
        theirs = torch.empty_like(ours)
        self._gloo.recv([theirs], peer, 0).wait(self.timeout)
        _check_same(ours, theirs)
        return _Work(tensors)

    def allreduce(self, tensors, opts=None):
        return self._meet("all_reduce", tensors, opts)

    def reduce(self, tensors, opts):
        return self._meet("reduce", tensors, opts)

    def broadcast(self, tensors, opts):
        if _carries_objects():
            return self._gloo.broadcast(tensors, opts)
        return self._meet("broadcast", tensors, opts)

    def allgather(self, outputs, inputs, opts=None):
        if _carries_objects():
            return self._gloo.allgather(outputs, inputs)
        return self._meet("all_gather", [*inputs, *outputs[0]])

    def gather(self, outputs, inputs, opts):
        if _carries_objects():
            return self._gloo.gather(outputs, inputs, opts)
        return self._meet("gather", inputs, opts)

    def scatter(self, outputs, inputs, opts):
        if _carries_objects():
            return self._gloo.scatter(outputs, inputs, opts)
        return self._meet("scatter", outputs, opts)

    def all_gather_single(self, whole, part, opts=None):
        self._check_parts(whole, part)
        return self._meet("all_gather", [whole, part])

    def reduce_scatter_single(self, part, whole, opts=None):
        self._check_parts(whole, part)
        return self._meet("reduce_scatter", [whole, part], opts)

    _allgather_base, _reduce_scatter_base = all_gather_single, reduce_scatter_single  # Before 2.13.

    def all_to_all_single(self, received, sent, received_rows, sent_rows, opts=None):
        """Ranks may send different numbers of rows, so they compare only an empty one."""
        for tensor, rows in ((received, received_rows), (sent, sent_rows)):
            assert tensor.is_contiguous(), "NCCL: all_to_all of a tensor that is not contiguous"
            fits = sum(rows) == len(tensor) if rows else len(tensor) % self.size() == 0
            assert fits and len(rows) in (0, self.size()), "NCCL: the splits miss the tensor"
        self._meet("all_to_all", [sent[:0], received[:0]])
        return _Work([received, sent])

    alltoall_base = all_to_all_single  # Before 2.13.

    def barrier(self, opts=None):
        gpu.wait("a barrier on an NCCL group")
        return self._meet("barrier", [torch.empty(1, device="cuda")])

    def _check_parts(self, whole, part):
        assert whole.dtype == part.dtype, "NCCL: the whole and its parts differ in type"
        assert whole.numel() == part.numel() * self.size(), "NCCL: the parts do not make the whole"

    def _meet(self, name, tensors, opts=None):
        reduction = opts.reduceOp.op.name if hasattr(opts, "reduceOp") else None
        ours = self._describe(name, tensors, [name, reduction, getattr(opts, "rootRank", None)])
        everyone = [torch.empty_like(ours) for _ in range(self.size())]
        self._gloo.allgather([everyone], [ours]).wait()
        for theirs in everyone:
            _check_same(ours, theirs)
        return _Work(tensors)

    def _describe(self, name, tensors, operation):
        for tensor in tensors:
            assert tensor.is_cuda, f"NCCL: {name} of a tensor on {tensor.device}"
            assert tensor.device.index == gpu.index, f"NCCL: {name} on another rank's GPU"
            assert tensor.dtype in _DTYPES, f"NCCL: {name} of {tensor.dtype}, which it lacks"
            assert tensor.is_contiguous(), f"NCCL: {name} of a tensor that is not contiguous"
        first = tensors[0]
        gpu.calls.append(Call(self, name, first.dtype, first.numel()))
        text = json.dumps([operation, str(first.dtype), first.numel()]).ljust(_DESCRIPTION_BYTES)
        return torch.frombuffer(bytearray(text, "ascii"), dtype=torch.uint8)


def _check_same(*descriptions):
    ours, theirs = (bytes(description.tolist()).decode().rstrip() for description in descriptions)
    assert ours == theirs, f"NCCL: {ours} here meets {theirs} on another rank"


def _carries_objects():
    """Pickled objects need their bytes, so they go by gloo. torch would read them off the GPU."""
    frame = sys._getframe(1)
    while frame := frame.f_back:
        if frame.f_globals is vars(distributed_c10d) and "object" in frame.f_code.co_name:
            gpu.wait(f"{frame.f_code.co_name} on an NCCL group")
            return True
    return False


def close_groups():
    """torch never frees a group written in Python, and each gloo group polls in a thread."""
    while _open:
        del _open.pop()._gloo
    mesh._groups_by_world.clear()


def install():
    distributed_c10d._NCCL_AVAILABLE = True
    dist.ProcessGroupNCCL = distributed_c10d.ProcessGroupNCCL = StrictNccl
