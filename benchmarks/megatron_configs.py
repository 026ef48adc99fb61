"""The share of a folder's Megatron configs and launch scripts that open and simulate.

python benchmarks/megatron_configs.py Megatron-LM/tests/functional_tests/test_cases
"""

import argparse
import warnings
from pathlib import Path

from pipeloom.simulator import InputError, load_scenario, simulate

ENDINGS = (".yaml", ".yml", ".sh", ".sbatch", ".slurm")


def refusal(path: Path, approximate: bool) -> str | None:
    """A file counts as open only if its scenario gets a step time."""
    try:
        simulate(load_scenario(path, approximate=approximate))
    except InputError as error:
        return str(error).removeprefix(f"{path}: ")
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--verbose", action="store_true", help="list what needs --approximate too")
    arguments = parser.parse_args()
    found = (path for folder in arguments.folders for path in sorted(folder.rglob("*")))
    paths = [path for path in found if path.suffix in ENDINGS]
    if not paths:
        parser.error(f"the folders hold no file that ends in {', '.join(ENDINGS)}")
    warnings.simplefilter("ignore")
    exact = approximate = 0
    for path in paths:
        strict = refusal(path, approximate=False)
        lenient = strict and refusal(path, approximate=True)
        exact, approximate = exact + (not strict), approximate + (not lenient)
        if lenient or (strict and arguments.verbose):
            print(f"{'refused' if lenient else 'approximate'}: {path}: {lenient or strict}")
    for label, count in (("as they are", exact), ("with --approximate", approximate)):
        print(f"{count} of {len(paths)} open {label}: {count / len(paths):.0%}")


if __name__ == "__main__":
    main()
