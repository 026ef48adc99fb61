"""Says what torchtitan's own loader, config classes and pipeline code make of config modules.

Reads a JSON list of {"text", "gpus"}, and prints one answer for each. A question {"split": [stages,
layers, first, last]} asks for the layers that it gives each stage by default.
"""

import json
import sys
import tempfile
import traceback
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

from tests.peers import load_peers


def pretend_to_have_mxfp8():
    """The converters ask for a Blackwell GPU and torchao. Their layers are not built here."""
    from torchtitan.config.transform import quantization

    for converter in (quantization.MXFP8LinearConverter, quantization.MXFP8GroupedLinearConverter):
        converter.__init__ = lambda *_, **__: None
        converter.convert = lambda _, model: model


def shapes(model):
    """Return the number of weights in its matrices, and its heads."""
    from torchtitan.models.common import Embedding
    from torchtitan.models.common.linear import GroupedLinear, Linear

    def total(kind, size):
        return sum(size(config) for _, config, _, _ in model.traverse(kind.Config))

    def matrix(config):
        return config.in_features * config.out_features * config.num_linears

    weights = total(Linear, matrix) + total(GroupedLinear, lambda it: it.group_size * matrix(it))
    if not model.enable_weight_tying:
        weights += total(Embedding, lambda it: it.num_embeddings * it.embedding_dim)
    return {"weights": weights, "heads": model.layers[0].attention.n_heads}


def understood(question, folder, name):
    from torchtitan.config.loader import ConfigLoader
    from torchtitan.distributed import ParallelismContext, pipeline_parallel

    (folder / f"{name}.py").write_text(question["text"])
    sys.path_importer_cache.pop(str(folder), None)
    config = ConfigLoader().load(["--module", name, "--config", "plan"])
    layout, pp = config.parallelism, config.parallelism.pipeline_parallel_degree
    topology = SimpleNamespace(world_size=question["gpus"], real_pp_group_for_fake_spmd=None)
    ParallelismContext.from_config(layout, topology, dump_folder="")
    found = {
        **shapes(config.model),
        "parallelism": {key: getattr(layout, key) for key in layout.__slots__},
        "training": asdict(config.training),
        "remat": type(config.activation_remat).__name__,
        "attention": type(config.model.layers[0].attention.inner_attention).__qualname__,
    }
    if pp > 1:
        stages = len(layout.pipeline_parallel_module_fqns_per_model_part)
        place = pipeline_parallel._get_pp_rank_to_stage_indices_mapping
        schedule = layout.pipeline_parallel_schedule
        found["stages"] = [place(rank, pp, schedule, stages) for rank in range(pp)]
        found["csv"] = Path(layout.pipeline_parallel_schedule_csv).read_text()
    return found


def answer(question, folder, name):
    from torchtitan.distributed.pipeline_parallel import _generate_llm_fqn_per_model_part

    try:
        if "split" in question:
            stages = _generate_llm_fqn_per_model_part(*question["split"])
            return [sum(name.startswith("layers.") for name in stage) for stage in stages]
        return understood(question, folder, name)
    except Exception:
        return {"error": traceback.format_exc()[-600:]}


if __name__ == "__main__":
    load_peers()
    pretend_to_have_mxfp8()
    with tempfile.TemporaryDirectory() as tempfile.tempdir:
        folder = Path(tempfile.tempdir)
        sys.path.insert(0, str(folder))
        answers = [answer(it, folder, f"plan_{n}") for n, it in enumerate(json.load(sys.stdin))]
    print(json.dumps(answers, default=str))
