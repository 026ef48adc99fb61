"""The service under load: /healthz during a search, and 16 clients with 1,000 mixed requests.

Starts its own server on a free loopback port. Reads memory from /proc, so it needs Linux.

    python benchmarks/service.py
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.api.load import CLIENTS, mixed_round
from tests.api.serving import resident_mib, serving

HEALTH_TARGET_MS = 100
REPEATS = 4  # It takes a few for each worker to have met each model.
GROWTH_TARGET = 0.02  # What the allocator may add or give back without a leak.
LARGE_SEARCH = {"model": "llama3-70b", "global_batch_size": 1024}


def timed_ms(call, *arguments, **keywords):
    began = time.perf_counter()
    reply = call(*arguments, **keywords)
    return reply, 1000 * (time.perf_counter() - began)


def spread(times_ms):
    p99_ms = statistics.quantiles(times_ms, n=100, method="inclusive")[-1]
    return f"median {statistics.median(times_ms):.1f}, p99 {p99_ms:.1f}, max {max(times_ms):.1f} ms"


def verdict(met):
    return "met" if met else "MISSED"


def during_a_search(client):
    client.post("/v1/simulate", json={}).raise_for_status()
    health_ms, simulate_ms = [], []
    with ThreadPoolExecutor(1) as thread:
        search = thread.submit(timed_ms, client.post, "/v1/search?gpus=512", json=LARGE_SEARCH)
        while not search.done():
            health_ms.append(timed_ms(client.get, "/healthz")[1])
            if len(health_ms) % 10 == 1:
                simulate_ms.append(timed_ms(client.post, "/v1/simulate", json={"pp": 4})[1])
            time.sleep(0.01)
    reply, search_ms = search.result()
    reply.raise_for_status()
    met = max(health_ms) <= HEALTH_TARGET_MS
    print(f"During a search of 512 GPUs, which took {search_ms / 1000:.1f} s:")
    print(f"  /healthz      {spread(health_ms)}   target {HEALTH_TARGET_MS} ms: {verdict(met)}")
    print(f"  /v1/simulate  {spread(simulate_ms)}")
    return met


def under_load(server, count, rounds):
    """Workers cache the costs of each new model, up to a bound. Repeated rounds add no new one."""
    print(f"{CLIENTS} clients, {count:,} mixed requests a round. The first starts the workers:")
    errors, totals_mib = 0, []
    for number, seed in enumerate([*range(1, rounds + 1), *[rounds] * REPEATS], start=1):
        answers, round_ms = timed_ms(mixed_round, server.client, count, seed)
        statuses = Counter(answer.reply.status_code for answer in answers)
        errors += sum(times for status, times in statuses.items() if status >= 400)
        own_mib = resident_mib({server.process.pid})
        workers_mib = resident_mib(server.descendants())
        totals_mib.append(own_mib + workers_mib)
        times = spread([answer.ms for answer in answers])
        print(
            f"  {'new' if seed == number else 'repeated':<9}{count / round_ms * 1000:.0f}/s, "
            f"{times}; {dict(statuses)}; then {own_mib:.1f} + workers {workers_mib:.1f} MiB"
        )
    of_new = totals_mib[rounds - 1] / totals_mib[rounds - 2] - 1
    of_repeated = totals_mib[-1] / totals_mib[-2] - 1
    steady = of_repeated <= GROWTH_TARGET
    print(f"  errors  {errors}   target 0: {verdict(errors == 0)}")
    print(f"  memory  {of_new:+.1%} in the last round of new models, as the caches fill")
    print(
        f"  memory  {of_repeated:+.1%} in the last repeated round   "
        f"target within {GROWTH_TARGET:.0%}: {verdict(steady)}"
    )
    return errors == 0 and steady


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--requests", type=int, default=1000, help="in each round")
    parser.add_argument("--rounds", type=int, default=3, help="of new requests; at least 2")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, serving(folder) as server:
        met = [during_a_search(server.client)]
    with tempfile.TemporaryDirectory() as folder, serving(folder) as server:
        met.append(under_load(server, arguments.requests, max(2, arguments.rounds)))
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
