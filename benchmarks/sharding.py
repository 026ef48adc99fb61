"""A rank's weights, gradients and optimizer state under each `zero`, as `dp` grows.

    python benchmarks/sharding.py [--dp 1 2 4] [--layers N] [--hidden N]

It counts the bytes of rank 0's tensors in a real step of a bf16 Llama, just before the update, and
prints the cost model's beside them. It uses the GPUs if there are any. Exit status 1 means that a
count is more than 2% off the model's, which shrinks as 1/dp for all that is sharded.
"""

import argparse
import sys

from pipeloom.executor.autograd.local import local
from pipeloom.executor.launch import launch
from pipeloom.executor.training.resolver import resolve_run
from pipeloom.executor.training.trainer import Trainer
from pipeloom.simulator import Scenario
from pipeloom.simulator.base.limits import MIB
from pipeloom.simulator.costs.resident_memory import bytes_per_parameter
from pipeloom.simulator.spec.models.parameters import parameter_count
from pipeloom.simulator.spec.run_options import RunOptions

PARTS = ("weights", "gradients", "optimizer_state")
TOLERANCE = 0.02


def held_bytes(tensors):
    """Count whole storages, so that a view of a larger buffer hides nothing."""
    storages = (local(tensor).untyped_storage() for tensor in tensors)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def count_one(world, run):
    trainer, counted = Trainer(world, run), {}
    pipeline, update = trainer.pipeline, trainer.optimizer.step
    gathered = []

    def note_gathered(*_):
        units = pipeline._state.sharded.units
        gathered.append(held_bytes(own for unit in units for own in unit.gathered))

    def count_then_update(lr):
        states = trainer.optimizer.states
        counted["weights"] = held_bytes(pipeline.parameters())
        counted["gradients"] = held_bytes(own.grad for own in pipeline.parameters())
        counted["optimizer_state"] = held_bytes(
            tensor for own in states for tensor in (own.master, own.exp_avg, own.exp_avg_sq)
        )
        return update(lr)

    pipeline.stages[0].register_forward_hook(note_gathered)
    trainer.optimizer.step = count_then_update
    trainer.step(1)
    return counted | {"gathered": max(gathered)}


def count_all(world, runs) -> list[dict[str, int]]:
    return [count_one(world, run) for run in runs]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dp", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--hidden", type=int, default=256)
    options = parser.parse_args()
    model = {"layers": options.layers, "hidden": options.hidden, "heads": 4, "vocab": 4096}
    model |= {"gated_mlp": True, "ffn_hidden": 3 * options.hidden}
    keys = {"model": model, "device": "h100", "pp": 1, "seq_len": 8, "micro_batches": 2}
    print("MiB, with the cost model's in brackets. `gathered` is whole when a forward ends.")
    print("Under zero 2 it stays through the step, and is part of `weights`.")
    print(f"{'dp':>3}{'zero':>5}", *(f"{part:>18}" for part in PARTS), f"{'gathered':>10}")
    missed = False
    for dp in options.dp:
        scenarios = [Scenario(**keys, dp=dp, zero=zero) for zero in range(4 if dp > 1 else 1)]
        runs = [resolve_run(scenario, RunOptions(no_profile=True)) for scenario in scenarios]
        for run, counted in zip(runs, launch(count_all, (runs,), mesh=[("dp", dp)])):
            setup = run.plan.setup
            each = bytes_per_parameter(setup)
            expected = {part: each[part] * parameter_count(setup.model) for part in PARTS}
            if setup.zero == 2:  # The model counts the gathered weights with their shard.
                counted["weights"] += counted["gathered"]
            missed |= any(abs(counted[part] / expected[part] - 1) > TOLERANCE for part in PARTS)
            cells = (f"{counted[part] / MIB:.1f} ({expected[part] / MIB:.1f})" for part in PARTS)
            columns = [*(f"{cell:>18}" for cell in cells), f"{counted['gathered'] / MIB:>10.1f}"]
            print(f"{dp:>3}{setup.zero:>5}", *columns)
    return missed


if __name__ == "__main__":
    sys.exit(main())
