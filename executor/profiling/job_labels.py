"""Makes other frameworks label their jobs for torch.profiler, so that `analyze` reads the trace."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, wraps
from importlib import import_module
from inspect import signature
from typing import Any, Literal

import torch
from torch import Tensor
from torch.profiler import record_function
from torch.utils._pytree import tree_leaves

from pipeloom.simulator.base.errors import InputError, suggest

_BACKWARD_LABEL = "pipeloom_backward_label"


def label_jobs(framework: Literal["megatron", "torchtitan"]) -> None:
    """Call this on every rank, before the framework builds its schedule. It changes no result.

    "torchtitan" also serves any other program on torch.distributed.pipelining.
    """
    labellers = {"megatron": _label_megatron, "torchtitan": _label_torch_1f1b}
    if framework not in labellers:
        raise InputError(f"unknown framework '{framework}'. {suggest(str(framework), labellers)}")
    labellers[framework]()


@cache
def _label_megatron() -> None:
    """Megatron's schedules all call these two functions, through their module."""
    try:
        schedules: Any = import_module("megatron.core.pipeline_parallel.schedules")
    except ModuleNotFoundError as error:
        raise InputError(f"Megatron's schedules cannot be imported: {error}.") from error
    state = import_module("megatron.core.parallel_state")
    forward_step, backward_step = schedules.forward_step, schedules.backward_step
    forward_signature, backward_signature = signature(forward_step), signature(backward_step)

    @wraps(forward_step)
    def forward(*args: Any, **kwargs: Any) -> Any:
        given = forward_signature.bind(*args, **kwargs).arguments
        micro_batch = given.get("current_microbatch")
        if micro_batch is None or not torch.is_grad_enabled():  # Validation is no training step.
            return forward_step(*args, **kwargs)
        chunk = given.get("vp_stage")
        if chunk is None:  # Older releases keep it as global state.
            chunk = state.get_virtual_pipeline_model_parallel_rank() or 0
        pp = state.get_pipeline_model_parallel_world_size()
        stage = chunk * pp + state.get_pipeline_model_parallel_rank()
        with record_function(f"PP:{stage}F{micro_batch}"):
            result = forward_step(*args, **kwargs)
        # A backward is told only its forward's output.
        setattr(_first_tensor(result), _BACKWARD_LABEL, f"PP:{stage}B{micro_batch}")
        return result

    @wraps(backward_step)
    def backward(*args: Any, **kwargs: Any) -> Any:
        output = backward_signature.bind(*args, **kwargs).arguments["output_tensor"]
        with record_function(getattr(_first_tensor(output), _BACKWARD_LABEL, "backward_step")):
            return backward_step(*args, **kwargs)

    schedules.forward_step, schedules.backward_step = forward, backward


def _first_tensor(value: Any) -> Tensor:
    return next(leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor))


@cache
def _label_torch_1f1b() -> None:
    """torch's other schedules label their own jobs."""
    schedule_class = import_module("torch.distributed.pipelining").Schedule1F1B
    initialise = schedule_class.__init__

    @wraps(initialise)
    def initialise_and_label(schedule: Any, *args: Any, **kwargs: Any) -> None:
        initialise(schedule, *args, **kwargs)
        _label_schedule(schedule)

    schedule_class.__init__ = initialise_and_label


def _label_schedule(schedule: Any) -> None:
    stage, compute_loss = schedule._stage, schedule._maybe_compute_loss
    label = ExitStack()

    def labelled(kind: str, name: str) -> Callable[..., Any]:
        def job(micro_batch: int, *args: Any, **kwargs: Any) -> Any:
            if stage.has_backward:  # Validation is no training step.
                label.enter_context(record_function(f"PP:{stage.stage_index}{kind}{micro_batch}"))
            try:
                return getattr(type(stage), name)(stage, micro_batch, *args, **kwargs)
            finally:
                if kind == "B" or not stage.is_last:  # The last forward goes on with its loss.
                    label.close()

        return job

    def loss(*args: Any, **kwargs: Any) -> Any:
        with label:
            return compute_loss(*args, **kwargs)

    stage.forward_one_chunk = labelled("F", "forward_one_chunk")
    stage.backward_one_chunk = labelled("B", "backward_one_chunk")
    schedule._maybe_compute_loss = loss
