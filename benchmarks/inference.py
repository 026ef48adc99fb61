"""Tokens per second of pipelined decoding, beside one micro-batch at a time and `transformers`.

    python benchmarks/inference.py [--model ID] [--micro-batch-size N] [--new-tokens N] [--rounds N]

16 prompts are continued greedily, past any end token, in fp32 on 2 cores: as 2 ranks of one thread,
or as `transformers` with 2 threads. Times include the prompts, and each is the median of the
rounds. Exit status 1 means that the target was missed, or that the tokens differ.
"""

import argparse
import os
import sys
from statistics import median
from time import perf_counter

import torch
import torch.distributed as dist

from pipeloom.executor import InferencePipeline
from pipeloom.executor.launch import launch
from pipeloom.simulator import Scenario

RANKS = 2
TARGET = 1.3
WORDS = "The old lighthouse keeper climbed the stairs every night and lit the lamp for the ships"
PROMPTS = [" ".join(WORDS.split()[index // 4 : 5 + index * 3 // 4]) for index in range(16)]


def timed(runners, options):
    """Return each runner's median tokens per second, and its tokens."""
    seconds, tokens = {name: [] for name in runners}, {}
    for generate in runners.values():
        generate(2)  # A warm-up.
    for _ in range(options.rounds):
        for name, generate in runners.items():
            if dist.is_initialized():
                dist.barrier()
            start = perf_counter()
            tokens[name] = generate(options.new_tokens)
            seconds[name].append(perf_counter() - start)
    count = len(PROMPTS) * options.new_tokens
    return {name: (count / median(seconds[name]), tokens[name]) for name in runners}


def in_turns(generate, size):
    def run(new_tokens):
        batches = (PROMPTS[start : start + size] for start in range(0, len(PROMPTS), size))
        return [tokens for batch in batches for tokens in generate(batch, new_tokens)]

    return run


def time_pipeloom(world, options):
    torch.set_num_threads(1)
    size = options.micro_batch_size
    scenario = Scenario(
        model=options.model,
        mode="inference",
        device="cpu",
        pp=RANKS,
        micro_batch_size=size,
        prompt_len=8,
        new_tokens=options.new_tokens,
    )
    pipeline = InferencePipeline(scenario)
    world.activity = lambda: pipeline.activity

    def generate(prompts, new_tokens):
        return pipeline.generate(prompts, new_tokens, end_tokens=()).token_ids

    runners = {
        f"Pipeloom, micro-batches of {size}, pipelined": in_turns(generate, len(PROMPTS)),
        f"Pipeloom, micro-batches of {size}, one at a time": in_turns(generate, size),
    }
    return timed(runners, options)


def time_transformers(options):
    from transformers import AutoModelForCausalLM, AutoTokenizer, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    torch.set_num_threads(RANKS)
    tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    model.generation_config.eos_token_id = None

    def generate(prompts, new_tokens):
        batch = tokenizer(prompts, padding=True, return_tensors="pt")
        tokens = model.generate(**batch, max_new_tokens=new_tokens, do_sample=False)
        return tokens[:, batch.input_ids.size(1) :].tolist()

    sizes = dict.fromkeys((options.micro_batch_size, len(PROMPTS)))
    runners = {f"transformers, batches of {size}": in_turns(generate, size) for size in sizes}
    return timed(runners, options)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--micro-batch-size", type=int, default=8)
    parser.add_argument("--new-tokens", type=int, default=24)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:RANKS])

    results = launch(time_pipeloom, (options,), mesh=[("pp", RANKS)], cpu_only=True)
    (pipelined, tokens), (serial, _) = results.values()
    results |= time_transformers(options)
    print(f"{options.model}: {len(PROMPTS)} prompts, {options.new_tokens} new tokens each")
    for name, (rate, theirs) in results.items():
        print(f"  {name:<48}{rate:7.1f} tokens/s{'' if theirs == tokens else '  OTHER TOKENS'}")
    met = pipelined >= TARGET * serial
    verdict = "met" if met else "MISSED"
    print(f"Pipelined over one at a time: {pipelined / serial:.2f} × (target {TARGET}): {verdict}")
    return int(not met or any(theirs != tokens for _, theirs in results.values()))


if __name__ == "__main__":
    sys.exit(main())
