"""Builds `guard.cpp`, once for each version of it and of torch."""

import functools
import hashlib
import os
import subprocess
import sys
from pathlib import Path

import torch

from tests.paths import ROOT

_SOURCE = Path(__file__).with_suffix(".cpp")
_CACHE = ROOT / ".pytest_cache" / "fake_cuda"


@functools.cache
def why_unavailable():
    """Build the library if need be. Return None, or the reason why fake CUDA cannot work here."""
    if torch.backends.cuda.is_built() or sys.platform != "linux":
        return "fake CUDA needs Linux and a CPU build of torch"
    if library().exists():
        return None
    _CACHE.mkdir(parents=True, exist_ok=True)
    root, unfinished = Path(torch.__file__).parent, library().with_suffix(f".{os.getpid()}")
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-shared", "-fPIC", _SOURCE]
    command += [f"-I{root}/include", f"-L{root}/lib", "-lc10", "-ltorch_cpu", "-o", unfinished]
    try:
        subprocess.run(command, check=True, capture_output=True, text=True)
    except FileNotFoundError:
        return f"fake CUDA needs a C++ compiler, and {command[0]} is not on PATH"
    except subprocess.CalledProcessError as error:
        return f"fake CUDA's guard does not compile:\n{error.stderr}"
    unfinished.replace(library())  # Several test processes may be building it.
    return None


def library():
    digest = hashlib.sha256(_SOURCE.read_bytes()).hexdigest()[:12]
    return _CACHE / f"guard-{torch.__version__}-{digest}.so"
