"""Drives the service from search to plan to run to result, with the standard library alone.

pipeloom serve &
python examples/search_to_result.py http://127.0.0.1:8000
"""

import argparse
import json
import os
import sys
import uuid
from urllib.error import HTTPError, URLError
from urllib.request import Request, urlopen

# The search chooses whatever this leaves open: the layout, the schedule, the micro-batches.
SCENARIO = {"model": "tiny", "device": "cpu", "seq_len": 32, "global_batch_size": 8, "pp": 2}
RANKS = 2


def send(url, body=None, headers=()):
    """POST `body`, or GET without one. A problem document ends the script with its message."""
    request = Request(url, None if body is None else json.dumps(body).encode(), dict(headers))
    request.add_header("Content-Type", "application/json")
    if token := os.environ.get("PIPELOOM_TOKEN"):
        request.add_header("Authorization", f"Bearer {token}")
    try:
        return urlopen(request)
    except HTTPError as error:
        sys.exit(f"{error.code} from {url}: {json.load(error)['detail']}")
    except URLError as error:
        sys.exit(f"Cannot reach {url}: {error.reason}. Is `pipeloom serve` running?")


def events(url):
    """Yield the name and data of each server-sent event."""
    name = None
    for line in send(url):
        field, _, value = line.decode().rstrip("\n").partition(": ")
        if field == "event":
            name = value
        elif field == "data":
            yield name, json.loads(value)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("url", nargs="?", default="http://127.0.0.1:8000")
    parser.add_argument("--data", help="a text file in the service's data folder")
    arguments = parser.parse_args()
    api = f"{arguments.url.rstrip('/')}/v1"

    found = json.load(send(f"{api}/search?gpus={RANKS}", SCENARIO))
    print(found["verdict"])

    plan = json.load(send(f"{api}/plans", found["results"][0]["scenario"]))

    # With the key, sending this again after a lost reply would not start a second run.
    request = {"plan_id": plan["id"], "steps": 8, "lr": 0.003, "data": arguments.data}
    run = json.load(send(f"{api}/runs", request, {"Idempotency-Key": str(uuid.uuid4())}))

    for name, data in events(f"{api}/runs/{run['id']}/events"):
        print(f"step {data['step']}: loss {data['loss']}" if name == "step" else data["status"])

    run = json.load(send(f"{api}/runs/{run['id']}"))
    if run["status"] != "succeeded":
        sys.exit(f"Run {run['id']} is {run['status']}: {run['error']}")
    result = run["result"]
    print(
        f"{result['schedule']} on {result['backend']}: {result['predicted_step_ms']:.1f} ms a step "
        f"predicted, {result['measured_step_ms']:.1f} ms measured."
    )


if __name__ == "__main__":
    main()
