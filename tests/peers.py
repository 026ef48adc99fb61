"""Makes megatron-core and torchtitan importable on a machine without a GPU.

Mark a test `peers`, and call `load_peers` in a process of its own, since that changes torch.
"""

import importlib.abc
import importlib.machinery
import json
import os
import subprocess
import sys
import types
import typing
from pathlib import Path

FOLDER = Path(os.environ.get("PIPELOOM_PEERS") or Path(sys.prefix, "peers"))
# GPU kernels, data loading and logging, none of which a config or a schedule runs.
_ABSENT = {"triton", "attn_gym", "grain", "datasets", "renderers", "torch_checkpointing", "wandb"}


def are_installed():
    return all((FOLDER / name).is_dir() for name in ("megatron", "torchtitan"))


def ask(judge, questions):
    """Return the answers of `tests.judges.<judge>`, which runs in a process of its own."""
    done = subprocess.run(
        [sys.executable, "-m", f"tests.judges.{judge}"],
        input=json.dumps(questions),
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


def load_peers():
    # These look for triton, and must not find the stand-in.
    import torch._dynamo
    import torch.distributed.checkpoint
    import torch.distributed.pipelining
    import torch.distributed.tensor
    import typing_extensions

    sys.path.insert(0, str(FOLDER))
    sys.meta_path.insert(0, _AbsentPackages())
    os.environ["NO_VCS_VERSION"] = "1"  # Or Megatron asks git for its version.
    typing.override = typing_extensions.override  # Megatron is written for Python 3.12.
    torch.compile = lambda function=None, **_: function or (lambda later: later)
    # torchtitan is written for torch's nightly build.
    _add_missing(torch.distributed.pipelining)


def _add_missing(module):
    def stand_in(name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _AnyClass(name, (_Anything,), {})

    module.__getattr__ = stand_in


class _AnyClass(type):
    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return _AnyClass(name, (_Anything,), {})

    def __getitem__(cls, _):
        return cls


class _Anything(metaclass=_AnyClass):
    """Can be subclassed, called, indexed and used as a decorator."""

    def __init__(self, *_, **__):
        pass

    def __call__(self, *_, **__):
        return self

    def __getitem__(self, _):
        return self


class _AbsentPackages(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in _ABSENT:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module):
        module.__version__ = "3.4.0"
        module.CUDAOptions = types.SimpleNamespace(__dataclass_fields__={})
        _add_missing(module)
