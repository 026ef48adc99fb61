"""`--stages module:function`: a user's function describes a model of their own.

It is called as `function(plan, mesh)`, and returns a dict with the keys of `CustomStages`. The mesh
is None for the unsharded model: to check it before the ranks start, and for `--verify`.
"""

import importlib
import inspect
import sys
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from pipeloom.executor.checkpoints.shards import Tied
from pipeloom.executor.comm.collectives import gather_objects
from pipeloom.executor.data.batches import Dataset
from pipeloom.executor.parallel.fsdp.marks import is_sharded
from pipeloom.executor.parallel.tensor import sharding_of
from pipeloom.executor.parallel.tensor.linear import ShardedLayer
from pipeloom.executor.runtime.passes.loss import CountFunction, LossFunction
from pipeloom.executor.runtime.pipeline import Pipeline
from pipeloom.simulator.base.errors import InputError, suggest
from pipeloom.simulator.plan.plan import Plan


@dataclass(frozen=True)
class CustomStages:
    build_stage: Callable[[int], nn.Module]
    loss_fn: LossFunction
    dataset: Dataset | None = None  # Without one, the stages get tokens like the built-in model.
    tied: Tied = ()
    count: CountFunction | None = None


def load_custom_stages(name: str, plan: Plan, mesh: DeviceMesh | None) -> CustomStages:
    function = _find_function(name)
    try:
        inspect.signature(function).bind(plan, mesh)
    except TypeError:
        raise _stages_error(name, "should take two arguments, the plan and the mesh") from None
    try:
        described = function(plan, mesh)
    except InputError:
        raise
    except Exception as error:
        raise _stages_error(name, f"raised {type(error).__name__}: {error}") from error
    return _checked(name, described)


def check_custom_stages_follow_plan(pipeline: Pipeline) -> None:
    """Only the user's function can apply these settings. Every rank calls this together."""
    setup, parameters = pipeline.plan.setup, pipeline.parameters()
    modules = [module for stage in pipeline.stages.values() for module in stage.modules()]
    own = (
        any(map(_is_foreign_dtensor, parameters)),
        any(map(sharding_of, parameters)),
        any(isinstance(m, ShardedLayer) and m.peers.sequence_parallel for m in modules),
    )
    has_dtensors, is_split, shards_sequences = map(any, zip(*gather_objects(own)))
    if has_dtensors:
        raise InputError(
            "--stages cannot train DTensor parameters, but for those of fully_shard along rows. "
            "Shard the stages with pipeloom.executor.parallelize, or run them with Pipeline and "
            "your own optimizer.",
            "stages",
        )
    if setup.tp > 1 and not is_split:
        raise InputError(
            f"the plan has tp {setup.tp}, but no stage is sharded. In build_stage, return "
            "parallelize(stage, mesh).",
            "tp",
        )
    if setup.tp > 1 and setup.sequence_parallel != shards_sequences:
        raise InputError(
            f"the plan has sequence_parallel: {str(setup.sequence_parallel).lower()}, but the "
            "stages do not. Give their layers plan.setup.sequence_parallel.",
            "sequence_parallel",
        )


def _is_foreign_dtensor(parameter: Any) -> bool:
    placements: Any = getattr(parameter, "placements", ())
    is_by_rows = is_sharded(parameter) and len(placements) == 1 and placements[0].is_shard(0)
    return bool(placements) and not is_by_rows


def warn_of_untrained_weights(pipeline: Pipeline) -> None:
    """Call it after a step. Only a warning, since a network inside a loss is often frozen."""
    in_stages = set(pipeline.parameters())
    weights = (p for p in pipeline.parameters(outside=True) if p not in in_stages)
    if shapes := [list(weight.shape) for weight in weights if weight.grad is not None]:
        warnings.warn(
            f"--stages: {len(shapes)} weight(s) outside the stages get a gradient, the first of "
            f"shape {shapes[0]}, but are neither trained nor saved. Make them parameters of a "
            "stage, or freeze them.",
            stacklevel=2,
        )


def _checked(name: str, described: object) -> CustomStages:
    if not isinstance(described, Mapping):
        found = type(described).__name__
        raise _stages_error(
            name, f"should return a dict with build_stage and loss_fn, not a {found}"
        )
    known = [field.name for field in fields(CustomStages)]
    for key in described.keys() - known:
        hint = suggest(str(key), known)
        raise InputError(f"--stages {name}: returned the unknown key '{key}'. {hint}", "stages")
    for key in ("build_stage", "loss_fn"):
        if not callable(described.get(key)):
            raise _stages_error(name, f"should return a function under '{key}'")
    stages = CustomStages(**described)
    if stages.count is not None and not callable(stages.count):
        raise _stages_error(name, "should return a function of the target under 'count'")
    if stages.dataset is not None and not (
        isinstance(stages.dataset, Dataset) and len(stages.dataset)
    ):
        raise _stages_error(name, "should return a dataset that has a length and is not empty")
    return stages


def _find_function(name: str) -> Callable[..., Any]:
    module_name, _, function_name = name.rpartition(":")
    if not module_name or not function_name:
        raise _stages_error(name, "should read module:function, or path/to/file.py:function")
    folder = Path.cwd()
    if module_name.endswith(".py"):
        file = Path(module_name).expanduser().resolve()
        if not file.is_file():
            raise _stages_error(name, "there is no such file")
        folder, module_name = file.parent, file.stem
    if str(folder) not in sys.path:  # As `python -m` and `python file.py` do.
        sys.path.insert(0, str(folder))
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        raise _stages_error(name, f"cannot be imported: {type(error).__name__}: {error}") from error
    function: Callable[..., Any] | None = getattr(module, function_name, None)
    if not callable(function):
        hint = suggest(function_name, (key for key, item in vars(module).items() if callable(item)))
        raise InputError(f"--stages {name}: the module has no such function. {hint}", "stages")
    return function


def _stages_error(name: str, problem: str) -> InputError:
    return InputError(f"--stages {name}: {problem}.", "stages")
