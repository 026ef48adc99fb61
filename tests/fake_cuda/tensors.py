"""Makes tensors on a CUDA device fake, and leaves those on the host real."""

import threading
from contextlib import contextmanager, suppress

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pipeloom.executor.autograd import weight_grads
from pipeloom.executor.base import copies
from pipeloom.executor.comm.transport import Wire
from pipeloom.executor.runtime.passes import deferred_linear, recomputation
from pipeloom.simulator import InputError
from tests.fake_cuda.gpu import gpu

aten = torch.ops.aten

_fake_mode = FakeTensorMode(allow_non_fake_inputs=True)
_lock = threading.RLock()  # A fake mode keeps state while it runs an op.
_DEVICE_OF = torch.ops.prim.device.default
_MASKS = (torch.bool, torch.uint8)


class _CudaIsFake(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is _DEVICE_OF:  # By far the commonest.
            return args[0].fake_device
        kwargs = dict(kwargs or {})
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        to_cuda = kwargs.get("device") is not None and kwargs["device"].type == "cuda"
        if to_cuda and kwargs["device"].index is None:
            kwargs["device"] = torch.device("cuda", gpu.index)
        if not to_cuda and not any(isinstance(a, FakeTensor) for a in tree_leaves((args, kwargs))):
            return op(*args, **kwargs)
        with _lock:
            if (read := _read(op, args, kwargs)) is not None:
                return read
            name = op.overloadpacket.__name__
            gpu.ops.add(name)
            if op is aten._lazy_clone.default:  # It takes no memory until one of the two changes.
                op = aten.alias.default
            with _fake_mode:
                # A fake mode would try to run a copy of a real tensor for real.
                uploads = op is aten._to_copy.default and not isinstance(args[0], FakeTensor)
                result = op(*map(_fake_mode.from_tensor, args) if uploads else args, **kwargs)
            for tensor in tree_leaves(result):
                if isinstance(tensor, FakeTensor) and tensor.fake_device.type == "cuda":
                    gpu.hold(tensor.untyped_storage(), (name, tensor.dtype, tensor.shape))
            return result


def _read(op, args, kwargs):
    """Note what makes the host wait. Return what the host gets from the device: all ones."""
    if op is aten._local_scalar_dense.default:
        gpu.wait("reading a value")
        return torch.ones((), dtype=args[0].dtype).item()
    if op is aten.equal.default:
        gpu.wait("comparing tensors")
        return True
    if op is aten._to_copy.default:
        source, target = args[0], kwargs.get("device") or args[0].device
        if _crosses(source.device, target, kwargs.get("non_blocking")) and source.is_cuda:
            return torch.ones(source.shape, dtype=kwargs.get("dtype") or source.dtype)
    elif op is aten.copy_.default:
        target, source, *non_blocking = args
        if _crosses(source.device, target.device, any(non_blocking)) and source.is_cuda:
            return target.fill_(1)
    elif op in (aten.index.Tensor, aten.index_put_.default, aten.index_put.default):
        if any(index is not None and index.dtype in _MASKS for index in args[1]):
            gpu.wait("indexing by a mask")
    elif torch.Tag.dynamic_output_shape in op.tags:
        gpu.wait(f"the shape of {op}'s result")
    return None


def _crosses(source, target, non_blocking):
    crosses = {source.type, target.type} == {"cpu", "cuda"}
    if crosses and not non_blocking:
        gpu.wait(f"a blocking copy from {source.type} to {target.type}")
    return crosses


@contextmanager
def fake_tensors():
    """All of these settings belong to a thread."""
    # `torch.tensor(data, device=...)` then copies to the device where the mode can see it.
    torch._C._set_only_lift_cpu_tensors(True)
    with torch.autograd.set_multithreading_enabled(False), _CudaIsFake():
        yield


def _apply_keeping_parameters(module, function, recurse=True):
    """`Module.to` keeps a parameter's identity on a real device, and cannot on a fake one."""
    for child in module.children() if recurse else ():
        child._apply(function)
    for parameter in filter(torch.is_tensor, module._parameters.values()):
        with torch.no_grad():
            moved = function(parameter)
        if isinstance(moved, FakeTensor) == isinstance(parameter, FakeTensor):
            parameter.data = moved
            continue
        moved = torch.nn.Parameter(moved, parameter.requires_grad)
        vars(parameter).update(vars(moved))
        parameter.__class__, moved.__class__ = type(moved), type(parameter)
        torch._C._swap_tensor_impl(parameter, moved)
    for name, buffer in module._buffers.items():
        module._buffers[name] = None if buffer is None else function(buffer)
    return module


def _type_on_a_gpu(value):
    if not isinstance(value, FakeTensor):
        return type(value)
    return torch.nn.Parameter if isinstance(value, torch.nn.Parameter) else torch.Tensor


def _check_without_values(wire, tensor, check=Wire._check_replicated):
    with suppress(InputError):  # Its collective runs, but "do the peers differ?" reads as 1.
        check(wire, tensor)


def install():
    Wire._check_replicated = _check_without_values
    # These take their fast paths for plain tensors only, and a fake one is of a subclass.
    for module in (copies, deferred_linear, recomputation, weight_grads):
        module.type = _type_on_a_gpu
    torch.nn.Module._apply = _apply_keeping_parameters
    torch.Tensor.pin_memory = torch.Tensor.clone
    FakeTensor.tolist = lambda tensor: tensor.cpu().tolist()
    resize = torch.UntypedStorage.resize_

    def resize_and_count(storage, size):  # FSDP frees a gathered weight by this.
        resize(storage, size)
        gpu.resized(storage)
        return storage

    torch.UntypedStorage.resize_ = resize_and_count
    run = threading.Thread.run

    def run_with_fake_tensors(thread):
        with fake_tensors():
            run(thread)

    threading.Thread.run = run_with_fake_tensors
