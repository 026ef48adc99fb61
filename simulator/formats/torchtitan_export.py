"""A plan as a torchtitan 0.4 config: a Python module with one function."""

from collections.abc import Iterator, Mapping, Sequence
from textwrap import indent

from pipeloom.simulator.formats.comments import comments
from pipeloom.simulator.plan.plan import Plan
from pipeloom.simulator.schedules.torch_csv import format_csv, order_refusal
from pipeloom.simulator.spec.models.model import Model
from pipeloom.simulator.spec.models.torchtitan_flavors import Flavor, flavor_of
from pipeloom.simulator.spec.setup import Setup

_DTYPES = {"bf16": "bfloat16", "fp32": "float32"}
_REMAT = {
    "none": "None",
    "selective": "activation_remat.DefaultActivationRematConfig()",
    "full": "activation_remat.FullActivationRematConfig()",
}
_IMPORTS = """\
import tempfile
from pathlib import Path

from torchtitan.components import data, loss, optim
from torchtitan.components.data.text_datasets import DATASETS
from torchtitan.config import TrainingConfig, transform
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.distributed import activation_remat, context_parallel
from torchtitan.models import common, {family}
from torchtitan.models.common.attention import cp_attention, cp_mla
from torchtitan.trainer import Trainer
"""
_YOURS = """\
    # The plan does not depend on these. Set your own.
    hf_assets_path="./assets/hf",
    dataloader=data.GrainDataLoader.Config(
        dataset=data.ConcatThenSplitPackingConfig(dataset=DATASETS["c4"])
    ),
    optim=optim.Optim.Config(
        optimizer=optim.OptimizersContainer.Config(
            optimizers=[optim.AdamW.Config(pattern=".*", lr=3e-4)]
        )
    ),"""
# The linear layers that run in FP8: all in the layers but the router.
_FP8_MODULES = ["attention", "shared_experts", "feed_forward.w13", "feed_forward.w2"]


def torchtitan_config(plan: Plan, notes: Sequence[str]) -> str:
    setup, model = plan.setup, plan.setup.model
    assert model is not None  # Refused before it gets here.
    flavor = flavor_of(model)
    if flavor and flavor[0] == "llama3" and setup.seq_len > model.context:
        flavor = None  # Its flavors take no longer sequence.
    body = [
        *_parallelism(plan),
        *(_flavor(setup, flavor) if flavor else _llama(setup, model)),
        *_kernels(setup, model),
        *_trainer(setup, model),
    ]
    header = [
        f"For torchtitan 0.4, on {setup.gpus} GPUs. Save it as pipeloom_plan.py, and run",
        "torchrun ... -m torchtitan.train --module pipeloom_plan --config plan",
        *notes,
    ]
    lines = [*comments(header), _IMPORTS.format(family=flavor[0] if flavor else "llama3")]
    if setup.pp > 1:
        lines.append(f'SCHEDULE = """\\\n{format_csv(plan.jobs)}"""\n')
    lines += ["", "def plan() -> Trainer.Config:", indent("\n".join(body), "    ")]
    return "\n".join(lines) + "\n"


def torchtitan_refusal(plan: Plan) -> str | None:
    if plan.setup.pp == 1:
        return None
    if _schedule_name(plan) is None:
        return (
            "torchtitan puts stage i on rank i mod pp, or two stages on each rank in a V. This "
            f"plan's stages are on ranks {', '.join(str(stage.rank) for stage in plan.stages)}."
        )
    return order_refusal(plan.jobs)


def torchtitan_notes(plan: Plan) -> list[str]:
    setup = plan.setup
    notes = {
        "The plan is priced for Megatron's kernels. For torchtitan's, set framework: torchtitan.": (
            setup.costs is None and not setup.changed(["framework"])
        ),
        "Without a pipeline, torchtitan runs one micro-batch after another, in no other order.": (
            setup.pp == 1 and setup.schedule != "1F1B"
        ),
        "Under a pipeline, torch keeps a stage's gradients whole until its last backward, so "
        "zero: 3 needs more memory than predicted. zero: 2 is priced that way.": (
            setup.zero == 3 and setup.pp > 1 and setup.dp * setup.cp > 1
        ),
        "torchtitan 0.4's selective policy keeps the result of every dense matmul. It is faster "
        "than recompute: selective is priced, and needs more memory.": (
            setup.recompute == "selective"
        ),
        "torchtitan 0.4 compiles only the activation, the rotation and the loss, not whole "
        "layers.": setup.compile,
        "torchtitan 0.4 gathers the keys and values of cp at once, in place of a ring.": (
            setup.cp > 1 and setup.cp_exchange == "ring"
        ),
        "MXFP8 needs a nightly build of torchao.": setup.fp8,
    }
    return [note for note, applies in notes.items() if applies]


def _schedule_name(plan: Plan) -> str | None:
    """The CSV gives the order, but torchtitan places the stages by this name."""
    setup, ranks = plan.setup, [stage.rank for stage in plan.stages]
    loop = list(range(setup.pp))
    if ranks == loop:
        return "GPipe" if setup.schedule == "FThenB" else "1F1B"
    if ranks == loop * (len(ranks) // setup.pp):
        is_torchs = setup.schedule in ("LoopedBFS", "InterleavedZeroBubble")
        return setup.schedule if is_torchs else "Interleaved1F1B"
    if ranks == loop + loop[::-1]:
        return "DualPipeV" if setup.schedule == "DualPipeV" else "ZBVZeroBubble"
    return None


def _call(opening: str, arguments: Mapping[str, object]) -> Iterator[str]:
    """Each argument is written as it stands, so a string is code."""
    yield f"{opening}("
    yield from (indent(f"{name}={value},", "    ") for name, value in arguments.items())
    yield ")"


def _parallelism(plan: Plan) -> Iterator[str]:
    setup = plan.setup
    arguments: dict[str, object] = {
        "data_parallel_replicate_degree": 1 if setup.zero else setup.dp,
        "data_parallel_shard_degree": setup.dp if setup.zero else 1,
        "fsdp_reshard_after_forward": '"always"' if setup.zero == 3 else '"never"',
        "tensor_parallel_degree": setup.tp,
        "enable_sequence_parallel": setup.sequence_parallel,
        "context_parallel_degree": setup.cp,
        "expert_parallel_degree": setup.ep,
        "pipeline_parallel_degree": setup.pp,
    }
    if setup.zero == 0 and setup.pp == 1:
        arguments["fsdp_defer_gradient_reduction"] = True
    if setup.cp > 1 and setup.cp_exchange == "ring":
        balancer = "context_parallel.HeadTailCPLoadBalancer.Config()"
        arguments["context_parallel_load_balancer"] = balancer
    if setup.pp > 1:
        yield 'schedule_csv = Path(tempfile.mkdtemp(), "schedule.csv")'
        yield "schedule_csv.write_text(SCHEDULE)"
        arguments |= {
            "num_pp_microbatches": setup.micro_batches,
            "pipeline_parallel_schedule": f'"{_schedule_name(plan)}"',
            "pipeline_parallel_schedule_csv": "str(schedule_csv)",
            "pipeline_parallel_module_fqns_per_model_part": "\n".join(_stage_modules(plan)),
        }
    yield from _call("parallelism = ParallelismConfig", arguments)


def _stage_modules(plan: Plan) -> Iterator[str]:
    yield "["
    for stage in plan.stages:
        layers = f'*(f"layers.{{i}}" for i in range({stage.layers.start}, {stage.layers.stop}))'
        modules = ['"tok_embeddings"'] * stage.has_embedding + [layers] * bool(stage.layers)
        modules += ['"norm"', '"lm_head"'] * stage.has_head
        yield f"    [{', '.join(modules)}],"
    yield "]"


def _attention_backend(setup: Setup) -> str:
    """Only FlexAttention runs in fp32, or on gathered keys."""
    return '"flex"' if setup.cp > 1 or setup.dtype == "fp32" else '"varlen"'


def _flavor(setup: Setup, flavor: Flavor) -> Iterator[str]:
    arguments = {"flavor": f'"{flavor[1]}"', "seq_len": setup.seq_len}
    arguments |= {"parallelism": "parallelism", "attn_backend": _attention_backend(setup)}
    return _call(f"model = {flavor[0]}.build_model_config", arguments)


def _llama(setup: Setup, model: Model) -> Iterator[str]:
    yield "# torchtitan has no flavor of these sizes, so they replace those of one that it has."
    size = "1B" if model.tied_embeddings else "8B"
    yield f'model = llama3.build_model_config("{size}", parallelism=parallelism)'
    yield f"model.max_context_length = {setup.seq_len}"
    yield f"model.dim = model.norm.normalized_shape = {model.hidden}"
    yield "model.tok_embeddings.embedding_dim = model.lm_head.in_features = model.dim"
    yield f"model.vocab_size = {model.vocab}"
    yield "model.tok_embeddings.num_embeddings = model.lm_head.out_features = model.vocab_size"
    yield "model.lm_head.param_init = llama3.flavors._output_linear_init(model.dim)"
    rope: dict[str, object] = {"dim": model.head_dim, "max_context_length": setup.seq_len}
    rope["theta"] = model.rope_theta
    if scaling := model.rope_scaling:
        rope |= {
            "scaling": '"llama"',
            "scaling_factor": scaling.factor,
            "low_freq_factor": scaling.low_freq_factor,
            "high_freq_factor": scaling.high_freq_factor,
            "original_max_position_embeddings": scaling.original_context,
        }
    layers = {
        "n_layers": model.layers,
        "dim": "model.dim",
        "n_heads": model.heads,
        "n_kv_heads": model.kv_heads,
        "hidden_dim": model.ffn_hidden,
        "rope": "\n".join(_call("common.ComplexRoPE.Config", rope)),
        "attn_backend": _attention_backend(setup),
        "enable_sp": "parallelism.enable_sequence_parallel",
    }
    yield from _call("model.layers = llama3.flavors._build_llama3_layers", layers)
    yield "for _, norm, _, _ in model.traverse(common.RMSNorm.Config):"
    yield f"    norm.eps = {model.norm_eps}"


def _kernels(setup: Setup, model: Model) -> Iterator[str]:
    if not (setup.compile or setup.framework.fused):
        yield "model.local_compile_regions = []  # The plan has compile: false."
    if setup.fp8:
        converters = [f"MXFP8LinearConverter.Config(fqns={_FP8_MODULES})"]
        converters += ["MXFP8GroupedLinearConverter.Config()"] * bool(model.experts)
        yield from (f"model = transform.{each}.build().convert(model)" for each in converters)
    transforms = []
    if setup.cp > 1:
        is_ring = setup.cp_exchange == "ring"
        if model.kv_latent:
            plain = "cp_mla.MLAAttention"
            shared = f"cp_mla.{'AllGatherKVMLAFlex' if is_ring else 'UlyssesMLA'}Attention"
        else:
            plain = "common.attention.FlexInnerAttention"
            shared = f"cp_attention.{'AllGatherKV' if is_ring else 'Ulysses'}FlexInnerAttention"
        transforms.append(("ContextParallel", {"inner_attention_map": f"{{{plain}: {shared}}}"}))
    if setup.tp > 1 and setup.tp_overlap == "pipelined":
        switches = ("enable_sequence_parallel", "disable_inplace_wgrad_accum")
        transforms.append(("AsyncTensorParallel", dict.fromkeys(switches, "True")))
    if transforms:
        yield "transforms = ["
        for name, arguments in transforms:
            yield indent("\n".join(_call(f"transform.{name}Transform", arguments)), "    ") + ","
        yield "]"
        yield "model = transform.transform_model_config_(model, transforms)"


def _trainer(setup: Setup, model: Model) -> Iterator[str]:
    training = {
        "max_context_length": setup.seq_len,
        "num_tokens_per_microbatch_per_dp_rank": setup.micro_batch_size * setup.seq_len,
        "num_tokens_per_train_step": setup.global_batch_size * setup.seq_len,
        "mixed_precision_param": f'"{_DTYPES[setup.dtype]}"',
        "mixed_precision_reduce": f'"{_DTYPES[setup.grad_dtype]}"',
        "disable_cuda_graphs": True,  # The plan pays for its launches.
    }
    loss = f"loss.CrossEntropyLoss.Config(global_vocab_size={model.vocab})"
    if "loss" in setup.framework.fused:
        loss = f"loss.ChunkedLossWrapper.Config(loss_fn={loss})"
    arguments = {
        "model": "model",
        "parallelism": "parallelism",
        "training": "\n".join(_call("TrainingConfig", training)),
        "activation_remat": _REMAT[str(setup.recompute)],
        "loss": loss,
    }
    *opened, closing = _call("return Trainer.Config", arguments)
    yield from (*opened, _YOURS, closing)
