"""A mix of requests from many clients at once, for the test and the benchmark of the service."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import httpx

CLIENTS = 16


class Answer(NamedTuple):
    path: str
    body: dict | None
    reply: httpx.Response
    ms: float


def mixed_round(client, count, seed):
    """Send `count` requests, `CLIENTS` at a time."""
    chance = random.Random(seed)
    plan_id = client.post("/v1/plans", json={"pp": 4}).json()["id"]

    def send(request):
        method, path, body = request
        began = time.perf_counter()
        reply = client.request(method, path, json=body)
        return Answer(path, body, reply, 1000 * (time.perf_counter() - began))

    with ThreadPoolExecutor(CLIENTS) as threads:
        return list(threads.map(send, [_request(chance, plan_id) for _ in range(count)]))


def _request(chance, plan_id):
    """Return a method, a path and a body. Few bodies repeat, so an unbounded cache would show."""
    shape = {"pp": chance.choice([2, 4]), "micro_batches": chance.randint(4, 12)}
    timed = shape | {"costs": {"forward_ms": chance.uniform(1, 9)}}
    modelled = shape | {"model": "llama3-8b", "tp": 4, "seq_len": chance.randint(256, 4096)}
    small = {"model": "tiny", "global_batch_size": 4, "seq_len": chance.randint(16, 128)}
    weighted = [
        (25, "POST", "/v1/simulate", timed),
        (10, "POST", "/v1/simulate", modelled),
        (5, "POST", "/v1/compare", timed),
        (10, "POST", "/v1/timeline", timed),
        (1, "POST", "/v1/overlap", small | {"tp": 2, "pp": 2}),
        (1, "POST", "/v1/search?gpus=2", small),
        (3, "POST", "/v1/export?to=torch-csv", timed),
        (10, "POST", "/v1/plans", timed),
        (10, "GET", f"/v1/plans/{plan_id}", None),
        (5, "GET", "/v1/plans", None),
        (5, "GET", "/v1/runs", None),
        (10, "GET", "/healthz", None),
        (5, "GET", "/metrics", None),
    ]
    [(_, *request)] = chance.choices(weighted, [weight for weight, *_ in weighted])
    return request
