"""Times searches as whole processes, side by side with a release, each beside its target.

python benchmarks/search.py [--release COMMIT_OR_FOLDER] [--repeats N] [--quick]

The unit of time is the release's search of Llama 3 70B on 64 GPUs.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
RELEASE = "84efb19"
PARTS = ("simulator", "executor", "api", "web", "cli")
GB = 1e9

UNIT = "--model llama3-70b --device h100 --gpus 64 --seq-len 4096 --global-batch-size 256"
QUICK = "--model tiny --gpus 2"
# A name, the flags, the most units of time and the most bytes.
CASES = (
    ("Llama 3 70B on 64 GPUs", UNIT, 0.5, None),
    (
        "DeepSeek-V3 on 2,048 GPUs",
        "--model deepseek-v3 --device h100 --gpus 2048 --seq-len 4096 --global-batch-size 15360",
        5,
        GB,
    ),
    (
        "Llama 3 405B on 16,384 GPUs",
        "--model llama3-405b --device h100 --gpus 16384 --seq-len 8192 --global-batch-size 2048",
        12,
        2 * GB,
    ),
)


class Run(NamedTuple):
    cpu_s: float
    wall_s: float
    peak_bytes: int
    answer: dict


def importable(checkout: Path, folder: Path) -> Path:
    """Return a folder from which Python imports that checkout, ahead of any installed one."""
    package = folder / "pipeloom"
    package.mkdir(parents=True)
    (package / "__init__.py").touch()
    for part in PARTS:
        (package / part).symlink_to(checkout / part)
    return folder


def checkout_of(release: str, folder: Path) -> Path:
    if Path(release).is_dir():
        return Path(release).resolve()
    folder.mkdir()
    archive = subprocess.check_output(["git", "archive", release, *PARTS], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder


def run(path: Path, flags: str) -> Run:
    command = [sys.executable, "-m", "pipeloom.cli", "search", *flags.split(), "--json"]
    start = time.perf_counter()
    with tempfile.TemporaryFile() as errors:
        child = subprocess.Popen(command, cwd=path, stdout=subprocess.PIPE, stderr=errors)
        printed = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            errors.seek(0)
            sys.exit(errors.read().decode())
    cpu_s, wall_s = usage.ru_utime + usage.ru_stime, time.perf_counter() - start
    return Run(cpu_s, wall_s, usage.ru_maxrss * 1024, json.loads(printed))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--release", default=RELEASE, help="A commit, or a checkout's folder.")
    parser.add_argument("--repeats", type=int, default=5, help="The fastest run counts.")
    parser.add_argument("--cases", type=int, default=len(CASES), help="Run only the first few.")
    parser.add_argument("--quick", action="store_true", help="Only check that both sides start.")
    options = parser.parse_args()
    missed = False
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        old = importable(checkout_of(options.release, folder / "checkout"), folder / "old")
        new = importable(ROOT, folder / "new")
        for path in (old, new):  # This also compiles the modules.
            print(run(path, QUICK).answer["verdict"], file=sys.stderr)
        if options.quick:
            return 0
        unit = min(run(old, UNIT) for _ in range(options.repeats))
        print(
            f"The release, Llama 3 70B on 64 GPUs: {unit.cpu_s:.1f} s of CPU, {unit.wall_s:.1f} s "
            f"in all, {unit.answer['candidates']:,} candidates",
            flush=True,
        )
        for title, flags, most_units, most_bytes in CASES[: options.cases]:
            cpu_s, wall_s, peak_bytes, answer = min(run(new, flags) for _ in range(options.repeats))
            units = cpu_s / unit.cpu_s
            met = units <= most_units and peak_bytes < (most_bytes or float("inf"))
            missed |= not met
            memory_target = f" (target under {most_bytes / GB:g} GB)" if most_bytes else ""
            print(
                f"{title}: {units:.2f} units (target {most_units}; {cpu_s:.1f} s of CPU, "
                f"{wall_s:.1f} s in all), {peak_bytes / GB:.2f} GB{memory_target}: "
                f"{'met' if met else 'MISSED'}\n"
                f"  {answer['candidates']:,} candidates, {answer['scored']:,} scored. "
                f"{answer['verdict']}",
                flush=True,
            )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
