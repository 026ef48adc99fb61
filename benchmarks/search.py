"""Times two searches as whole processes, each beside its target.

python benchmarks/search.py
"""

import json
import os
import subprocess
import sys
import time

GB = 1e9
# A name, the flags, the most seconds and the most bytes.
CASES = (
    (
        "Llama-3 70B on 64 GPUs",
        "--model llama3-70b --device h100 --gpus 64 --seq-len 4096 --global-batch-size 256",
        10,
        None,
    ),
    (
        "Llama-3 405B on 16,384 GPUs",
        "--model llama3-405b --device h100 --gpus 16384 --seq-len 8192 --global-batch-size 2048",
        60,
        2 * GB,
    ),
    ("The same, with the default batch", "--model llama3-405b --gpus 16384", 60, 2 * GB),
)


def main() -> int:
    missed = False
    for name, flags, most_s, most_bytes in CASES:
        command = [sys.executable, "-m", "pipeloom.cli", "search", *flags.split(), "--json"]
        start = time.perf_counter()
        child = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        answer = json.load(child.stdout)
        _, _, usage = os.wait4(child.pid, 0)
        seconds, peak_bytes = time.perf_counter() - start, usage.ru_maxrss * 1024
        met = seconds <= most_s and peak_bytes < (most_bytes or float("inf"))
        missed |= not met
        memory_target = f" (target under {most_bytes / GB:g} GB)" if most_bytes else ""
        print(
            f"{name}: {seconds:.1f} s (target {most_s} s; {usage.ru_utime:.1f} s of CPU), "
            f"{peak_bytes / GB:.2f} GB{memory_target}: {'met' if met else 'MISSED'}\n"
            f"  {answer['candidates']:,} candidates, {answer['scored']:,} scored. "
            f"{answer['verdict']}",
            flush=True,
        )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
