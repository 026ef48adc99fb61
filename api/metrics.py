"""The Prometheus metrics at /metrics."""

from collections.abc import Mapping
from http import HTTPMethod
from typing import get_args

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)

from pipeloom.api.store.runs import Status

_BUCKETS_S = (0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 120)


class Metrics:
    """Every label comes from a fixed set, so no request can make them grow."""

    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._requests = Counter(
            "pipeloom_requests",
            "Requests answered.",
            ["method", "route", "status"],
            registry=registry,
        )
        self._seconds = Histogram(
            "pipeloom_request_seconds",
            "Time to the start of the reply.",
            ["route"],
            buckets=_BUCKETS_S,
            registry=registry,
        )
        self.problems = Counter("pipeloom_problems", "Errors by type.", ["type"], registry=registry)
        self._tasks = Gauge(
            "pipeloom_tasks",
            "Requests in a worker or waiting for one.",
            ["lane"],  # The worker pool: quick or slow.
            registry=registry,
        )
        self._runs = Gauge("pipeloom_runs", "Stored runs.", ["status"], registry=registry)

    def count_request(self, method: str, route: str, status: int, seconds: float) -> None:
        self._requests.labels(
            method if method in HTTPMethod.__members__ else "other", route, status
        ).inc()
        self._seconds.labels(route).observe(seconds)

    def render(self, tasks: Mapping[str, int], runs: Mapping[Status, int]) -> bytes:
        for pool, count in tasks.items():
            self._tasks.labels(pool).set(count)
        for status in get_args(Status):
            self._runs.labels(status).set(runs.get(status, 0))
        return generate_latest(self._registry)
