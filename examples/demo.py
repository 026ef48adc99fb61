"""The whole job on two CPU ranks: measure, compare the schedules, then train with the winner.

python examples/demo.py [FOLDER]
"""

import shlex
import subprocess
import sys
from pathlib import Path

from pipeloom.simulator import Scenario, compare, save_plan

TEXT = Path(__file__).parents[1] / "README.md"
TINY = ("--model", "tiny", "--pp", "2")


def pipeloom(*words: object) -> None:
    arguments = list(map(str, words))
    print(f"\n$ pipeloom {shlex.join(arguments)}", flush=True)
    if status := subprocess.call([sys.executable, "-m", "pipeloom.cli", *arguments]):
        sys.exit(status)


def main(folder: Path) -> None:
    device, report, plan = folder / "device.yaml", folder / "report.html", folder / "plan.json"
    pipeloom("profile", *TINY, "--device", "cpu", "--seconds", 3, "-o", device)
    pipeloom("compare", *TINY, "--device", device, "--html", report)
    winner = compare(Scenario(model="tiny", pp=2, device=device)).results[0]
    save_plan(winner.plan, plan)
    pipeloom("run", plan, "--data", TEXT, "--verify", "--out", folder / "run", "--overwrite")
    print(f"\nOpen {report} in a browser, or run `pipeloom serve` for the dashboard.")


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "out/demo"))
