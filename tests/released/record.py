"""Records a release. Run it once, on that release: `python -m tests.released.record COMMIT`."""

import json
import sys
import tempfile
from pathlib import Path

from tests.api.serving import serving
from tests.released import figures, interface

_SCENARIOS = 320


def record(folder, scratch):
    folder.mkdir()  # A record is never made again.
    with serving(scratch / "data") as server:
        described = {
            "python": interface.python_interface(),
            "command line": interface.command_line(),
            "command output": interface.command_output(scratch),
            "routes": interface.routes(server.client),
            "replies": interface.replies(server.client),
        }
    rows = [
        {"part": part, "owner": owner} | facts
        for part, owners in described.items()
        for owner, facts in owners.items()
    ]
    _write(folder / "interface.jsonl", rows)
    devices = {name: _device_file(scratch, name) for name in figures.DEVICES}
    _write(folder / "devices.jsonl", ({"name": key, "file": devices[key]} for key in devices))
    scenarios = figures.seeded_scenarios(_SCENARIOS, devices)
    rows = ({"scenario": keys, "figures": figures.figures_of(keys, devices)} for keys in scenarios)
    _write(folder / "scenarios.jsonl", rows)
    _write(folder / "runs.jsonl", (_run(scratch, keys) for keys in figures.RUNS))


def _device_file(scratch, name):
    interface.printed(scratch, "plan", "--model", "tiny", "--device", name, "-o", scratch / name)
    return json.loads((scratch / name).read_text())["device"]


def _run(scratch, keys):
    result = figures.trained(scratch, keys)
    # Which differences a run reports depends on its timing.
    kept = sorted({key for key in interface.json_keys(result) if "differences[]" not in key})
    return {"flags": keys, "keys": kept} | {key: result[key] for key in ("losses", "grad_norms")}


def _write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        record(Path(__file__).with_name(sys.argv[1]), Path(scratch))
