"""Step times of the built-in model, and of `transformers`' model under torch's own parallelism.

    python benchmarks/language_models.py [--only mixtral|llama|fsdp] [--rounds N]

Both sides load one folder of seeded weights, see the same tokens, and take turns on two ranks. A
step is the forwards and backwards of a batch, in fp32. It uses the GPUs if there are any. Exit
status 1 means that a target was missed.
"""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from races import (
    RANKS,
    TORCH_SCHEDULES,
    Runner,
    TorchRunner,
    best_against_best,
    compared,
    report,
    run_parts,
    time_in_turns,
)
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from pipeloom.executor import Pipeline
from pipeloom.executor.launch import launch
from pipeloom.executor.models import build_stage, make_loss
from pipeloom.simulator import Scenario, make_plan

VOCAB, SEQ_LEN, MICRO_BATCHES = 1024, 128, 8
SHAPE = {"num_hidden_layers": 8, "hidden_size": 256, "vocab_size": VOCAB}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": False}
CONFIGS = {
    "mixtral": transformers.MixtralConfig(**SHAPE, intermediate_size=384, num_local_experts=8),
    "llama": transformers.LlamaConfig(**SHAPE, intermediate_size=768),
}
OURS = ("1F1B", "ZBH1", "ZBH2", "ZBV")


class TransformersStage(nn.Module):
    """A run of the model's own layers, perhaps with its embedding or its head."""

    def __init__(self, model, stage, compiles=False):
        super().__init__()
        self.embedding = model.model.embed_tokens if stage.has_embedding else nn.Identity()
        self.layers = model.model.layers[stage.layers.start : stage.layers.stop]
        self.rotary = model.model.rotary_emb
        self.norm = model.model.norm if stage.has_head else nn.Identity()
        self.lm_head = model.lm_head if stage.has_head else nn.Identity()
        for layer in self.layers if compiles else ():
            layer.compile()  # Layer by layer, as torchtitan does.

    def forward(self, inputs):
        hidden = self.embedding(inputs)
        rotation = self.rotary(hidden, torch.arange(SEQ_LEN, device=hidden.device)[None])
        for layer in self.layers:
            hidden = layer(hidden, position_embeddings=rotation)  # Causal, without a mask.
        return self.lm_head(self.norm(hidden))


def cross_entropy(logits, targets):
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def plan_of(folder, **keys):
    shared = {"seq_len": SEQ_LEN, "micro_batches": MICRO_BATCHES, "layer_split": "even"}
    shared |= {"model": str(folder), "dtype": "fp32", "framework": "pipeloom"}
    return make_plan(Scenario(**shared | keys))


def batch_of(plan, device, seed=0):
    shape = 2, plan.setup.micro_batches, SEQ_LEN
    tokens = torch.randint(VOCAB, shape, generator=torch.Generator().manual_seed(seed))
    return tokens.to(device).unbind()


def load(folder, device):
    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(folder).to(device).train()


class Ours(Runner):
    def __init__(self, plan, batch, device):
        super().__init__(device)
        self.pipeline = Pipeline(
            plan,
            partial(build_stage, plan, device=device),
            make_loss(plan.setup),
            count=lambda targets: targets.numel(),
        )
        self.modules, self.batch = self.pipeline.stages, batch

    def step(self):
        self.pipeline.step(*self.batch)


class FullySharded(Runner):
    """Each layer is gathered for each pass, and reduced after each backward, as under zero 3."""

    def __init__(self, folder, plan, batch, device):
        super().__init__(device)
        stage = TransformersStage(load(folder, device), plan.stages[0])
        mesh = init_device_mesh(device.type, (RANKS,))
        for module in (*stage.layers, stage):
            fully_shard(module, mesh=mesh)
        self.modules, self.batch = {0: stage}, batch

    def step(self):
        inputs, targets = self.batch
        for row, target in zip(inputs.split(1), targets.split(1)):
            (cross_entropy(self.modules[0](row), target) / len(inputs)).backward()


class OursOnTheirs(Runner):
    """Pipeloom's zero 3 on `transformers`' modules, which leaves only the sharding to differ."""

    def __init__(self, folder, plan, batch, device):
        super().__init__(device)
        stage = TransformersStage(load(folder, device), plan.stages[0])
        self.pipeline = Pipeline(plan, lambda _: stage, cross_entropy)
        self.modules, self.batch = self.pipeline.stages, batch

    step = Ours.step


def check_same_gradients(ours, theirs):
    """The times compare only if both did the same work. The first gradient depends on all."""
    if 0 in ours.modules:
        grads = (each.modules[0].embedding.weight.grad for each in (ours, theirs))
        mine, peers = (grad.to_local() if hasattr(grad, "to_local") else grad for grad in grads)
        error = (mine - peers).norm() / peers.norm()
        assert error < 1e-3, f"the gradients differ by {error:.2g}"


def pipelined(title, folder, compiles, device, rounds):
    runners = {}
    for name in OURS:
        plan = plan_of(folder, pp=RANKS, schedule=name, compile=compiles)
        runners[f"our {name}"] = Ours(plan, batch_of(plan, device), device)
    # torch cannot split a compiled backward: each half would run all of it.
    for name in list(TORCH_SCHEDULES)[: 2 if compiles else None]:
        plan, model = plan_of(folder, pp=RANKS, schedule=name), load(folder, device)

        def build(index, plan=plan, model=model):
            return TransformersStage(model, plan.stages[index], compiles)

        batch = batch_of(plan, device)
        runners[f"torch's {name}"] = TorchRunner(plan, build, cross_entropy, batch, device)
    times = time_in_turns(runners, rounds)
    for name in OURS:
        check_same_gradients(runners[f"our {name}"], runners["torch's 1F1B"])
    yield best_against_best(title, times, 0.85)


def mixtral(device, rounds, root):
    yield from pipelined("Mixtral at pp 2", root / "mixtral", False, device, rounds)


def llama(device, rounds, root):
    yield from pipelined("Llama at pp 2, both compiled", root / "llama", True, device, rounds)


def fsdp(device, rounds, root):
    folder = root / "llama"
    plan = plan_of(folder, pp=1, dp=RANKS, zero=3, micro_batches=2)
    batch = batch_of(plan, device, dist.get_rank())
    runners = {
        "ours": Ours(plan, batch, device),
        "fully_shard": FullySharded(folder, plan, batch, device),
        "ours on its modules": OursOnTheirs(folder, plan, batch, device),
    }
    times = time_in_turns(runners, rounds)
    for title, name in (
        ("zero 3 at dp 2", "ours"),
        ("  on the same modules", "ours on its modules"),
    ):
        check_same_gradients(runners[name], runners["fully_shard"])
        yield compared(title, times, name, "fully_shard", 1.0)


PARTS = {part.__name__: part for part in (mixtral, llama, fsdp)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=PARTS, action="append")
    parser.add_argument("--rounds", type=int, default=21)
    options = parser.parse_args()
    parts = [PARTS[name] for name in options.only or PARTS]
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as root:
        for name, config in CONFIGS.items():
            torch.manual_seed(0)
            transformers.AutoModelForCausalLM.from_config(config).save_pretrained(Path(root, name))
        arguments = parts, options.rounds, Path(root)
        return report(*launch(run_parts, arguments, mesh=[("pp", RANKS)], timeout_s=1800))


if __name__ == "__main__":
    sys.exit(main())
