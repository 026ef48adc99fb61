"""Drives the service from upload to search, plan, run and model, with the standard library.

pipeloom serve &
python examples/search_to_result.py http://127.0.0.1:8000 --upload corpus.txt --model trained
"""

import argparse
import json
import os
import sys
import tarfile
import uuid
from pathlib import Path
from urllib.error import HTTPError, URLError
from urllib.parse import urlencode
from urllib.request import Request, urlopen

# The search chooses whatever this leaves open: the layout, the schedule, the micro-batches.
SCENARIO = {"model": "tiny", "device": "cpu", "seq_len": 32, "global_batch_size": 8, "pp": 2}
RANKS = 2


def send(url, body=None, headers=()):
    """POST a dict or an open file, or GET without one. A problem ends the script with its cause."""
    is_json = isinstance(body, dict)
    request = Request(url, json.dumps(body).encode() if is_json else body, dict(headers))
    request.add_header("Content-Type", "application/" + ("json" if is_json else "octet-stream"))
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


def upload(api, path):
    """Stream a file to the service, and return the name that it has there."""
    size, limit = path.stat().st_size, json.load(send(f"{api}/presets"))["max_file_bytes"]
    if size > limit:
        sys.exit(f"{path} has {size:,} bytes, and the service takes {limit:,}.")
    with path.open("rb") as file:
        url = f"{api}/files?{urlencode({'name': path.name})}"
        return json.load(send(url, file, {"Content-Length": str(size)}))["name"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("url", nargs="?", default="http://127.0.0.1:8000")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--upload", type=Path, help="text or JSON Lines here, to train on")
    source.add_argument("--data", help="such a file that the service already has")
    parser.add_argument("--model", type=Path, help="a new folder for the trained model")
    arguments = parser.parse_args()
    if arguments.upload and not arguments.upload.is_file():
        parser.error(f"there is no file {arguments.upload}")
    if arguments.model and arguments.model.exists():
        parser.error(f"{arguments.model} exists")
    api = f"{arguments.url.rstrip('/')}/v1"

    data = upload(api, arguments.upload) if arguments.upload else arguments.data

    found = json.load(send(f"{api}/search?gpus={RANKS}", SCENARIO))
    print(found["verdict"])

    plan = json.load(send(f"{api}/plans", found["results"][0]["scenario"]))

    request = {"plan_id": plan["id"], "name": "example", "data": data, "steps": 8, "lr": 0.003}
    request["export"] = True
    # With the key, sending this again after a lost reply would not start a second run.
    run = json.load(send(f"{api}/runs", request, {"Idempotency-Key": str(uuid.uuid4())}))

    for name, event in events(f"{api}/runs/{run['id']}/events"):
        print(f"step {event['step']}: loss {event['loss']}" if name == "step" else event["status"])

    run = json.load(send(f"{api}/runs/{run['id']}"))
    if run["status"] != "succeeded":
        sys.exit(f"Run {run['id']} is {run['status']}: {run['error']}")
    result = run["result"]
    print(
        f"{result['schedule']} on {result['backend']}: {result['predicted_step_ms']:.1f} ms a step "
        f"predicted, {result['measured_step_ms']:.1f} ms measured."
    )

    if arguments.model:
        with tarfile.open(fileobj=send(f"{api}/runs/{run['id']}/model"), mode="r|") as archive:
            archive.extractall(arguments.model, filter="data")
        print(f"The model is in {arguments.model}, as a Hugging Face folder.")


if __name__ == "__main__":
    main()
