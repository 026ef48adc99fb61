"""The share of a training step that reading its batch takes, for each kind of data file.

    python benchmarks/data.py [--model NAME] [--seq-len N] [--batch N] [--megabytes N] [--steps N]

One rank trains in fp32 on a corpus that is written for the purpose. Reading is timed inside each
step, on sequences that were not read before; the files are in the page cache. Bytes are the tokens,
so samples are short, which is the costly case for --pack. Exit status 1 means that the target was
missed.
"""

import argparse
import json
import os
import random
import sys
import tempfile
from pathlib import Path
from statistics import median
from time import perf_counter
from unittest import mock

import numpy as np

from pipeloom.executor.data.batches import read_batch
from pipeloom.executor.launch import launch
from pipeloom.executor.training.resolver import resolve_run
from pipeloom.executor.training.trainer import Trainer
from pipeloom.simulator import Scenario
from pipeloom.simulator.spec.run_options import RunOptions

TARGET = 0.02
WARM_UP_STEPS = 2
WORDS = "a stage sends its output on and waits for the gradient to come back"


def write_corpus(folder, megabytes):
    chance, words = random.Random(0), WORDS.split()
    lines, text = folder / "corpus.jsonl", folder / "corpus.txt"
    with lines.open("w") as of_lines, text.open("w") as of_text:
        while of_lines.tell() < megabytes * 1e6:
            prompt, completion = (
                " ".join(chance.choices(words, k=chance.randint(2, 12))) for _ in range(2)
            )
            print(json.dumps({"prompt": prompt, "completion": completion}), file=of_lines)
            print(prompt, completion, file=of_text)
    np.fromfile(text, np.uint8).astype("<u2").tofile(folder / "corpus.bin")
    return {
        "JSON Lines": {"data": lines},
        "JSON Lines, --pack": {"data": lines, "pack": True},
        "Text": {"data": text},
        "Tokens": {"data": folder / "corpus.bin"},
    }


def time_steps(world, run) -> tuple[float, float]:
    """Return the median seconds of reading a batch, and of the step that includes it."""
    reads_s, steps_s = [], []

    def timed_read(*arguments):
        start = perf_counter()
        batch = read_batch(*arguments)
        reads_s.append(perf_counter() - start)
        return batch

    trainer = Trainer(world, run)
    with mock.patch("pipeloom.executor.training.trainer.read_batch", timed_read):
        for step in run.steps:
            world.begin_phase(f"step {step}")
            start = perf_counter()
            trainer.step(step)
            steps_s.append(perf_counter() - start)
    return median(reads_s[WARM_UP_STEPS:]), median(steps_s[WARM_UP_STEPS:])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="tiny")
    parser.add_argument("--seq-len", type=int, default=128)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--megabytes", type=float, default=20)
    parser.add_argument("--steps", type=int, default=21)
    options = parser.parse_args()
    scenario = Scenario(
        model=options.model, device="cpu", seq_len=options.seq_len, global_batch_size=options.batch
    )
    shares = []
    with tempfile.TemporaryDirectory() as folder:
        os.environ["PIPELOOM_CACHE"] = f"{folder}/cache"
        for name, flags in write_corpus(Path(folder), options.megabytes).items():
            run = resolve_run(scenario, RunOptions(steps=WARM_UP_STEPS + options.steps, **flags))
            read_s, step_s = launch(time_steps, (run,), mesh=run.mesh, cpu_only=True)
            shares.append(read_s / step_s)
            print(f"{name:20}{1e3 * read_s:7.2f} ms of {1e3 * step_s:8.1f} ms: {shares[-1]:.2%}")
    print(f"At most {max(shares):.2%}. The target is under {TARGET:.0%}.")
    return int(max(shares) >= TARGET)


if __name__ == "__main__":
    sys.exit(main())
