"""A miniature has a scenario's real shapes, cut down to what one device can hold and time.

It is one tensor-parallel peer's share of the embedding, a few layers and the head, each a stage of
its own. Every rank trains a copy through the real executor, so all are busy at once.
"""

from dataclasses import replace

from pipeloom.executor.models.pretrained import runnable_model
from pipeloom.simulator.plan.plan import Plan
from pipeloom.simulator.planning.drafts import draft_jobs
from pipeloom.simulator.planning.lowering import lower
from pipeloom.simulator.schedules import AUTO
from pipeloom.simulator.schedules.jobs import Job, Kind
from pipeloom.simulator.spec.models.parameters import layer_parameters, vocab_shard
from pipeloom.simulator.spec.setup import Setup

STAGES = range(3)
# One layer alone would stay in the caches, which a stage's layers do not.
_MOST_LAYERS = 8
_MOST_LAYER_PARAMETERS = 20e6
_MOST_PASS_FLOPS = 20e9  # Above this, a step has two micro-batches in place of four.


def miniature_of(setup: Setup, ranks: int) -> Plan:
    model, tp = runnable_model(setup), setup.tp
    affordable = int(_MOST_LAYER_PARAMETERS // layer_parameters(model, tp))
    layers = max(1, min(model.layers // setup.pp, _MOST_LAYERS, affordable))
    share = {key: getattr(model, key) // tp for key in ("heads", "kv_heads", "ffn_hidden")}
    share |= {"layers": layers, "vocab": vocab_shard(model, tp), "tied_embeddings": False}
    parameters = layers * layer_parameters(model, tp) + share["vocab"] * model.hidden
    is_heavy = 6 * parameters * setup.seq_len * setup.micro_batch_size > _MOST_PASS_FLOPS
    small = replace(
        setup,
        model=model.model_copy(update=share),
        model_name=None,
        costs=None,
        pp=1,
        tp=1,
        dp=ranks,
        schedule=AUTO,  # It stands for any order.
        own_jobs=None,
        virtual_stages=len(STAGES),
        layer_split=(0, layers, 0),
        micro_batches=2 if is_heavy else 4,
        recompute="none",
        zero=0,
        sequence_parallel=False,
        compile=False,  # The cost model prices eager ops.
        dp_overlap=False,
        tp_overlap="weight_grad",
        slow_ranks=(),
        slow_links=(),
    )
    return lower(draft_jobs(small, [0] * len(STAGES), [_jobs(small.micro_batches)]))


def _jobs(micro_batches: int) -> list[Job]:
    """Two micro-batches are live at a time. One has a whole backward, and the other its halves."""
    jobs = []
    for first in range(0, micro_batches, 2):
        passes: list[tuple[Kind, int]] = [("F", 0), ("F", 1), ("B", 0), ("I", 1), ("W", 1)]
        for kind, offset in passes:
            stages = STAGES if kind == "F" else STAGES[::-1]
            jobs += [Job(stage, kind, first + offset) for stage in stages]
    return jobs
