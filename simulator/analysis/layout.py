"""Tells which of a job's profiler traces are stages, replicas and tensor-parallel peers."""

from collections.abc import Sequence
from itertools import pairwise
from math import prod
from typing import NamedTuple

from pipeloom.simulator.analysis.events import Trace
from pipeloom.simulator.base.errors import InputError

# What Megatron and torch's DeviceMesh call their process groups.
_PP_GROUPS = ("PIPELINE_MODEL_PARALLEL_GROUP", "mesh_pp")
_TP_GROUPS = ("TENSOR_MODEL_PARALLEL_GROUP", "mesh_tp")
_CP_GROUPS = ("CONTEXT_PARALLEL_GROUP", "mesh_cp")
_EVERY_RANK = "Give one file for every rank."


class Messages(NamedTuple):
    """Whether a rank's forwards receive and send. The first and last stage each lack one."""

    receives: bool
    sends: bool


def peers_per_stage(trace: Trace) -> int | None:
    """Return how many consecutive ranks share a job, if the trace names its process groups."""
    if not any(_group(trace, names) for names in (_PP_GROUPS, _TP_GROUPS, _CP_GROUPS)):
        return None
    return prod(len(_group(trace, names)) or 1 for names in (_TP_GROUPS, _CP_GROUPS))


def missing_rank_notes(traces: Sequence[Trace], pp: int) -> list[str]:
    """Refuse traces that lack a pipeline rank, or say that they may."""
    group, world_size = _group(traces[0], _PP_GROUPS), traces[0].world_size or 0
    _check_count(pp, len(group))
    if len(traces) >= world_size:
        return []
    unseen = "replicas" if group else "replicas, or any later stages,"
    return [
        f"The traces are of {len(traces)} of {world_size:,} ranks. Other {unseen} are not seen."
    ]


def unnamed_stages(
    traces: Sequence[Trace], messages: Sequence[Messages], pp: int | None
) -> list[int]:
    """Return each trace's stage, for labels that name none. The traces are in rank order."""
    groups = [_group(trace, _PP_GROUPS) for trace in traces]
    if all(trace.rank in group for trace, group in zip(traces, groups)):
        stages = [group.index(trace.rank or 0) for trace, group in zip(traces, groups)]
        _check_count(len(set(stages)), len(groups[0]))
        return stages
    if any(map(any, messages)):
        return _stages_by_messages(traces, messages)
    count = len(traces)
    if pp is None:
        _check_count(count, traces[0].world_size or count)
        if any(count % size == 0 for size in range(2, count)):
            raise InputError(
                f"the {count} traces do not say which are stages and which are replicas. Give the "
                "number of pipeline ranks with --pp, or `pp` in Python and over REST.",
                "pp",
            )
    pp = pp or count
    if count % pp:
        raise InputError(f"{count} traces cannot be {pp} pipeline ranks. {_EVERY_RANK}", "pp")
    # As in Megatron and torchtitan, the pipeline is the outermost axis.
    return [position * pp // count for position in range(count)]


def _stages_by_messages(traces: Sequence[Trace], messages: Sequence[Messages]) -> list[int]:
    """Each pipeline has one first stage, and the ranks of a mesh take stages at a fixed stride."""
    firsts = [not each.receives for each in messages]
    pp = len(traces) // max(1, sum(firsts))
    stride = max(1, [*firsts, False].index(False))
    stages = [position // stride % pp for position in range(len(traces))]
    if [Messages(stage > 0, stage < pp - 1) for stage in stages] != list(messages):
        raise InputError(
            f"the traces' sends and receives do not form whole pipelines. {_EVERY_RANK}"
        )
    ranks = [trace.rank or 0 for trace in traces[: pp * stride : stride]]
    gaps = {after - before for before, after in pairwise(ranks)}
    world_size = traces[0].world_size
    if world_size and (len(gaps) > 1 or world_size % (pp * max([1, *gaps]))):
        raise InputError(f"stages between ranks {ranks} have no trace. {_EVERY_RANK}")
    return stages


def _check_count(found: int, needed: int) -> None:
    if found < needed:
        raise InputError(f"the traces hold {found} of {needed} ranks. {_EVERY_RANK}")


def _group(trace: Trace, names: Sequence[str]) -> list[int]:
    return next((trace.groups[name] for name in names if name in trace.groups), [])
