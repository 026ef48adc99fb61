"""A miniature has a scenario's real shapes, cut down to what one device can hold and time.

It is one GPU's share of the embedding, a few layers of each distinct spec and the
head, each a stage of its own. Every rank trains a copy through the real executor, so all
are busy at once.
"""

from dataclasses import replace

from pipeloom.executor.models.pretrained import runnable_model
from pipeloom.simulator.plan.plan import Plan
from pipeloom.simulator.planning.drafts import draft_jobs
from pipeloom.simulator.planning.lowering import lower
from pipeloom.simulator.schedules import AUTO
from pipeloom.simulator.schedules.jobs import Job, Kind
from pipeloom.simulator.spec.models.experts import ExpertMlp
from pipeloom.simulator.spec.models.layers import LayerSpec
from pipeloom.simulator.spec.models.parameters import block_parameters, vocab_shard
from pipeloom.simulator.spec.setup import Setup

# One layer alone would stay in the caches, which a stage's layers do not.
_MOST_LAYERS = 8
_MOST_LAYER_PARAMETERS = 20e6
_MOST_PASS_FLOPS = 20e9  # Above this, a step has two micro-batches in place of four.


def miniature_of(setup: Setup, ranks: int) -> Plan:
    model, tp = runnable_model(setup), setup.tp
    vocab = vocab_shard(model, tp)
    layers, split, parameters = [], [0], vocab * model.hidden
    for layer, count in model.layer_specs.counts():
        size = block_parameters(model, layer, tp, setup.ep, setup.expert_tp).total()
        kept = max(1, min(count // setup.pp, _MOST_LAYERS, int(_MOST_LAYER_PARAMETERS // size)))
        layers += [_with_own_experts(layer.shard(tp), setup)] * kept
        split.append(kept)
        parameters += kept * size
    split.append(0)
    ends = model.model_copy(update={"vocab": vocab, "tied_embeddings": False})
    if mlp := next((own.mlp for own in layers if isinstance(own.mlp, ExpertMlp)), None):
        counts = {"experts": mlp.experts, "experts_per_token": mlp.experts_per_token}
        ends = ends.model_copy(
            update=counts | {"router_groups": None, "router_groups_per_token": None}
        )
    is_heavy = 6 * parameters * setup.seq_len * setup.micro_batch_size > _MOST_PASS_FLOPS
    small = replace(
        setup,
        model=ends.with_layers(layers),
        model_name=None,
        costs=None,
        pp=1,
        tp=1,
        dp=ranks,
        ep=1,
        expert_tp=None,
        ep_overlap=False,
        expert_imbalance=1.0,
        schedule=AUTO,  # It stands for any order.
        own_jobs=None,
        virtual_stages=len(split),
        layer_split=tuple(split),
        micro_batches=2 if is_heavy else 4,
        cp=1,
        seq_len=setup.seq_len // setup.cp,
        recompute="none",
        recompute_layers=None,
        zero=0,
        sequence_parallel=False,
        compile=False,  # The cost model prices eager ops.
        dp_overlap=False,
        tp_overlap="weight_grad",
        slow_ranks=(),
        slow_links=(),
    )
    return lower(draft_jobs(small, [0] * len(split), [_jobs(small.micro_batches, len(split))]))


def _with_own_experts(layer: LayerSpec, setup: Setup) -> LayerSpec:
    """Keep one GPU's experts, and route every token among those."""
    if not isinstance(mlp := layer.mlp, ExpertMlp):
        return layer
    experts = mlp.experts // setup.ep
    own = replace(
        mlp,
        experts=experts,
        experts_per_token=min(mlp.experts_per_token, experts),
        ffn_hidden=mlp.ffn_hidden // setup.mesh.size("expert_tp"),
        router=mlp.router if setup.ep == 1 else replace(mlp.router, groups=1, groups_per_token=1),
    )
    return replace(layer, mlp=own)


def _jobs(micro_batches: int, stage_count: int) -> list[Job]:
    """Two micro-batches are live at a time. One has a whole backward, and the other its halves."""
    jobs = []
    for first in range(0, micro_batches, 2):
        passes: list[tuple[Kind, int]] = [("F", 0), ("F", 1), ("B", 0), ("I", 1), ("W", 1)]
        for kind, offset in passes:
            stages = range(stage_count)[:: 1 if kind == "F" else -1]
            jobs += [Job(stage, kind, first + offset) for stage in stages]
    return jobs
