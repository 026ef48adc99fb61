"""A whole training step of Llama 3 1B's shape in bf16: Pipeloom beside compiled `transformers`.

    python benchmarks/gpu.py [--rounds N] [--micro-batches N] [--seq-len N] [--json FILE]
    python benchmarks/gpu.py --small    # A toy shape, which also runs on a CPU.

It needs one GPU and no network. Both sides start from the same weights and see the same tokens.
Both use bf16 weights, add and clip gradients in fp32, and update fp32 masters by fused AdamW.
Exit status 1 means that a target was missed.
"""

import argparse
import gc
import json
import sys
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from pipeloom.executor.data.batches import read_batch
from pipeloom.executor.launch import launch
from pipeloom.executor.launch.local_device import plan_for_this_machine
from pipeloom.executor.models.names import stored_parameters
from pipeloom.executor.profiling.profiler import profile
from pipeloom.executor.training.exporting import WholeWeights
from pipeloom.executor.training.resolver import resolve_run
from pipeloom.executor.training.trainer import Trainer
from pipeloom.simulator import InputError, RunError, Scenario, simulate
from pipeloom.simulator.spec.run_options import RunOptions

SMALL = {"layers": 2, "hidden": 64, "heads": 4, "kv_heads": 2, "ffn_hidden": 192, "vocab": 500}
LR = 1e-4
WARM_UP_STEPS = 3  # They compile, find the shapes and fill the allocator.
COMPILE_TIMEOUT_S = 1800
MOST_LOSS_DIFFERENCE = 0.02
MOST_PREDICTION_ERROR = 0.10
GIB = 2**30


class Ours:
    name = "Pipeloom"

    def __init__(self, world, run):
        self.trainer = Trainer(world, run)

    def step(self, number):
        return self.trainer.step(number)["loss"]


class Transformers:
    """The model and its loss under one `torch.compile`, in mixed precision as `Trainer` has it."""

    name = "transformers"

    def __init__(self, world, run, weights):
        self.run, self.device = run, world.device
        with torch.device(world.device):
            self.model = transformers.LlamaForCausalLM(llama_config(run.plan.setup.model)).train()
        with torch.no_grad():
            for name, stored in stored_parameters(run.plan.setup.model).items():
                parts = weights[name].split([shape[0] for shape in stored.shapes.values()])
                for key, part in zip(stored.shapes, parts):
                    self.model.get_parameter(key).copy_(part)
        self.weights = list(self.model.parameters())
        self.masters = [*map(split_off_master, self.weights)]
        matrices = [each for each in self.masters if each.ndim > 1]
        vectors = [each for each in self.masters if each.ndim == 1]
        groups = [
            {"params": matrices, "weight_decay": run.settings.weight_decay},
            {"params": vectors, "weight_decay": 0.0},
        ]
        self.optimizer = torch.optim.AdamW(groups, lr=run.settings.lr, fused=True)
        self.loss = torch.compile(self._loss) if run.plan.setup.compile else self._loss

    def _loss(self, inputs, targets):
        # Our targets are shifted already. `labels` only asks for the loss.
        return self.model(inputs, labels=targets, shift_labels=targets, use_cache=False).loss

    def step(self, number):
        setup, settings = self.run.plan.setup, self.run.settings
        numbers = range((number - 1) * setup.global_batch_size, number * setup.global_batch_size)
        batch = read_batch(self.run.tokens, settings.seed, numbers)
        pieces = (each.to(self.device).split(setup.micro_batch_size) for each in batch)
        total = torch.zeros((), device=self.device)
        for inputs, targets in zip(*pieces):
            loss = self.loss(inputs, targets) / setup.micro_batches
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(self.masters, settings.clip_norm)
        self.optimizer.step()
        self.optimizer.zero_grad()
        with torch.no_grad():
            for weight, master in zip(self.weights, self.masters):
                weight.copy_(master)
        return float(total)


def split_off_master(weight):
    """Make a weight bf16, and return its fp32 master, in which its gradients add up.

    Autocast would convert every weight for every micro-batch, which our side does not pay for.
    """
    master = weight.data
    weight.data = master.to(torch.bfloat16)

    def add_to_master(_):
        master.grad = weight.grad.float() if master.grad is None else master.grad.add_(weight.grad)
        weight.grad = None

    weight.register_post_accumulate_grad_hook(add_to_master)
    return master


def llama_config(model):
    # Under torch.compile, "sdpa" builds a dense mask, which rules out flash attention. The same
    # function under another name gets no mask, and is causal by itself.
    transformers.AttentionInterface.register("causal_sdpa", sdpa_attention_forward)
    scaling = model.rope_scaling and {
        "rope_type": "llama3",
        "original_max_position_embeddings": model.rope_scaling.original_context,
        **model.rope_scaling.model_dump(exclude={"original_context"}),
    }
    return transformers.LlamaConfig(
        num_hidden_layers=model.layers,
        hidden_size=model.hidden,
        num_attention_heads=model.heads,
        num_key_value_heads=model.kv_heads,
        intermediate_size=model.ffn_hidden,
        vocab_size=model.vocab,
        max_position_embeddings=model.context,
        rms_norm_eps=model.norm_eps,
        rope_theta=model.rope_theta,
        rope_scaling=scaling,
        tie_word_embeddings=model.tied_embeddings,
        attn_implementation="causal_sdpa",
    )


class StepTimer:
    """Times a runner's steps, and counts its own memory while the other's stays on the GPU."""

    def __init__(self, world, build):
        self.world, self.on_gpu = world, world.device.type == "cuda"
        self.held = self.peak = 0
        self.losses, self.times_ms = [], []
        self.runner, _ = self._measured(build)
        self.peak = 0  # Building is no part of a step.

    def step(self):
        number = len(self.losses) + 1
        self.world.begin_phase(f"running step {number} of {self.runner.name}")
        loss, ms = self._measured(lambda: self.runner.step(number))
        if number <= WARM_UP_STEPS:
            self.peak = 0  # Nor is compiling, which tries kernels out.
        else:
            self.times_ms.append(ms)
        self.losses.append(loss)
        self.world.report(f"{self.runner.name}, step {number}: {ms:,.1f} ms, loss {loss:.4f}")

    def _measured(self, work):
        device = self.world.device
        gc.collect()
        if self.on_gpu:
            torch.cuda.synchronize(device)
            torch.cuda.reset_peak_memory_stats(device)
            others = torch.cuda.memory_allocated(device) - self.held
        start_s = time.perf_counter()
        result = work()
        if self.on_gpu:
            torch.cuda.synchronize(device)
        ms = 1000 * (time.perf_counter() - start_s)
        if self.on_gpu:
            gc.collect()
            self.peak = max(self.peak, torch.cuda.max_memory_allocated(device) - others)
            self.held = torch.cuda.memory_allocated(device) - others
        return result, ms

    def figures(self):
        peak_gib = self.peak / GIB if self.on_gpu else None
        return {"step_ms": self.times_ms, "losses": self.losses, "peak_gib": peak_gib}


def time_in_turns(world, run, rounds):
    ours = StepTimer(world, lambda: Ours(world, run))
    whole = WholeWeights(world, ours.runner.trainer.optimizer.weights())
    weights = {name: whole.gather(name).cpu() for name in whole.shapes}
    theirs = StepTimer(world, lambda: Transformers(world, run, weights))
    for number in range(WARM_UP_STEPS + rounds):
        for meter in (ours, theirs)[:: -1 if number % 2 else 1]:  # Neither always goes first.
            meter.step()
    on_gpu = world.device.type == "cuda"
    return {
        "device": torch.cuda.get_device_name(world.device) if on_gpu else "CPU",
        "backend": str(world.backend),
        Ours.name: ours.figures(),
        Transformers.name: theirs.figures(),
    }


def profiled_step_ms(plan, seconds):
    device = profile(plan.setup, seconds).device
    setup = replace(plan.setup, device=device, device_name=None)
    return simulate(replace(plan, setup=setup, bound=None)).timeline.step_ms


def show_comparison(found, setup):
    """Return whether the targets are met."""
    tokens = setup.global_batch_size * setup.seq_len
    print(
        f"{found['device']}, torch {torch.__version__}, transformers {transformers.__version__}: "
        f"{setup.micro_batches} micro-batches of {setup.micro_batch_size} × {setup.seq_len} tokens"
    )
    for name in (Ours.name, Transformers.name):
        ms, peak_gib = median(found[name]["step_ms"]), found[name]["peak_gib"]
        peak = "counted on a GPU only" if peak_gib is None else f"{peak_gib:.2f} GiB"
        print(f"{name:<14}{ms:10,.1f} ms{1000 * tokens / ms:12,.0f} tokens/s  peak memory {peak}")
    ours, theirs = found[Ours.name], found[Transformers.name]
    speed = median(b / a for a, b in zip(ours["step_ms"], theirs["step_ms"]))
    apart = max(abs(a / b - 1) for a, b in zip(ours["losses"], theirs["losses"]))
    # The times compare only if both did the same work.
    alike = apart <= MOST_LOSS_DIFFERENCE
    return all(
        [
            verdict("Our tokens per second ÷ theirs", f"{speed:.3f}", "≥ 1", speed >= 1),
            verdict("Largest difference in loss", f"{apart:.2%}", "≤ 2%", alike),
        ]
    )


def show_prediction(source, predicted_ms, found):
    measured_ms = median(found[Ours.name]["step_ms"])
    error = predicted_ms / measured_ms - 1
    name = f"Predicted from {source}: {predicted_ms:,.1f} ms against {measured_ms:,.1f} ms"
    return verdict(name, f"{error:+.1%}", "within 10%", abs(error) <= MOST_PREDICTION_ERROR)


def verdict(name, figure, target, met):
    print(f"{name:<72}{figure:>8}  target {target:<12}{'met' if met else 'MISSED'}", flush=True)
    return met


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--small", action="store_true", help="a toy shape, to try the script")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--seq-len", type=int, help="default: 4096, or 64 with --small")
    parser.add_argument("--micro-batch-size", type=int, default=1)
    parser.add_argument("--micro-batches", type=int, default=8)
    parser.add_argument("--no-compile", action="store_true", help="for both sides")
    parser.add_argument("--profile-seconds", type=float, default=8.0)
    parser.add_argument("--json", type=Path, help="a file for every step's time and loss")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds should be at least 1")
    if not (options.small or torch.cuda.is_available()):
        parser.error("torch finds no GPU. --small runs on a CPU")
    return options


def main():
    options = parse_arguments()
    small = SMALL | {"gated_mlp": True, "tied_embeddings": True}
    scenario = Scenario(
        model=small if options.small else "llama3-1b",
        dtype="bf16",
        compile=not options.no_compile,
        seq_len=options.seq_len or (64 if options.small else 4096),
        micro_batch_size=options.micro_batch_size,
        micro_batches=options.micro_batches,
    )
    run = resolve_run(plan_for_this_machine(scenario), RunOptions(lr=LR))
    setup, predicted = run.plan.setup, simulate(run.plan).timeline
    found = launch(
        time_in_turns,
        (run, options.rounds),
        mesh=setup.mesh,
        timeout_s=COMPILE_TIMEOUT_S,
        on_event=lambda line: print(line, file=sys.stderr),
    )

    def keep(**figures):
        """Each figure is shown and kept as soon as it is known, in case a later part fails."""
        found.update(figures)
        if options.json:
            options.json.write_text(json.dumps(found, indent=1))

    met = [show_comparison(found, setup)]
    peak_gib = max(predicted.peak_memory_gib)
    print(f"Our predicted peak memory: {peak_gib:.2f} GiB")
    met.append(show_prediction(f"the {setup.device_name} preset", predicted.step_ms, found))
    keep(preset_step_ms=predicted.step_ms, predicted_peak_gib=peak_gib)
    profiled_ms = profiled_step_ms(run.plan, options.profile_seconds)
    met.append(show_prediction("a profile", profiled_ms, found))
    keep(profiled_step_ms=profiled_ms)
    return 0 if all(met) or options.small else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (InputError, RunError) as error:
        print(f"Error: {error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
