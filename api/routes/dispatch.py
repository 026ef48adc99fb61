"""Picks the worker pool for a request's task, and cancels the task if the client disconnects."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, ParamSpec, Self, TypeVar

from fastapi import Depends, Request, Response
from starlette.requests import ClientDisconnect

from pipeloom.api.routes.dependencies import ServiceDep
from pipeloom.api.routes.responses import notes_header
from pipeloom.api.workers.inputs import Input
from pipeloom.api.workers.pool import WorkerPool
from pipeloom.api.workers.tasks import noted_reply
from pipeloom.simulator.base.errors import LimitError
from pipeloom.simulator.base.limits import MAX_JOBS, MIB
from pipeloom.simulator.schedules import AUTO
from pipeloom.simulator.spec.models.lookup import is_hub_id
from pipeloom.simulator.spec.scenario import Scenario

P = ParamSpec("P")
T = TypeVar("T")

_MAX_QUICK_JOBS = 100_000  # About a second of simulation.
_MAX_QUICK_PLAN_BYTES = 2 * MIB
_DISCONNECT_GRACE_S = 1.5  # Nearly finished work costs less than a new worker does.


@dataclass(frozen=True)
class _PoolClient:
    pool: WorkerPool
    request: Request
    notes: Sequence[str] = ()

    def noting(self, notes: Sequence[str]) -> Self:
        """Have `respond` add the notes on an imported file to its reply."""
        return replace(self, notes=notes)

    async def run(self, task: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Return the task's value, or cancel the task if the client disconnects."""
        started = asyncio.Event()
        work = asyncio.ensure_future(self.pool.run(partial(task, *args, **kwargs), started))
        disconnected = asyncio.ensure_future(self._disconnected(started))
        try:
            await asyncio.wait([work, disconnected], return_when=asyncio.FIRST_COMPLETED)
            if work.done():
                return work.result()
            raise ClientDisconnect
        finally:
            work.cancel()
            disconnected.cancel()

    async def respond(
        self, task: Callable[P, bytes], *args: P.args, **kwargs: P.kwargs
    ) -> Response:
        reply = await self.run(noted_reply, partial(task, *args, **kwargs), self.notes)
        return Response(reply, headers=notes_header(self.notes), media_type="application/json")

    async def _disconnected(self, started: asyncio.Event) -> None:
        while (await self.request.receive())["type"] != "http.disconnect":
            pass
        if started.is_set():
            await asyncio.sleep(_DISCONNECT_GRACE_S)


class _Pools:
    def __init__(self, service: ServiceDep, request: Request) -> None:
        self.quick = _PoolClient(service.quick_pool, request)
        self.slow = _PoolClient(service.slow_pool, request)
        self._time_limit_s = service.settings.time_limit_s

    def for_scenario(
        self, scenario: Scenario, plans: int = 1, with_auto: bool = False
    ) -> _PoolClient:
        """Pick the pool for making and simulating `plans` plans of a scenario."""
        if with_auto or scenario.schedule.lower() == AUTO.lower():
            self._check_budget(scenario)
            return self.slow
        if isinstance(scenario.model, str) and is_hub_id(scenario.model):
            return self.slow  # It may wait for the network.
        jobs = _job_count(scenario)
        if scenario.mode == "inference":  # Its best micro-batch size may be as small as 1.
            plans *= scenario.micro_batch_size
        is_quick = plans * jobs <= _MAX_QUICK_JOBS or jobs > MAX_JOBS  # A refusal is quick too.
        return self.quick if is_quick else self.slow

    def for_input(self, given: Input) -> _PoolClient:
        source = given.source
        pool = self.for_plan(source) if isinstance(source, bytes) else self.for_scenario(source)
        return pool.noting(given.notes)

    def for_plan(self, plan_file: bytes) -> _PoolClient:
        """Pick the pool for opening and simulating a stored plan."""
        return self.quick if len(plan_file) <= _MAX_QUICK_PLAN_BYTES else self.slow

    def _check_budget(self, scenario: Scenario) -> None:
        budget_s = scenario.auto_budget_s
        if "auto_budget_s" in scenario.model_fields_set and budget_s > self._time_limit_s:
            raise LimitError(
                f"auto_budget_s {budget_s:g} is above the service's time limit of "
                f"{self._time_limit_s:g} s.",
                "auto_budget_s",
            )


def _job_count(scenario: Scenario) -> int:
    """An estimate that looks up no model or file."""
    at_once = scenario.dp * scenario.micro_batch_size
    micro_batches = scenario.micro_batches or (scenario.global_batch_size or 0) // at_once
    stages = scenario.pp * (scenario.virtual_stages or 1)
    passes = (scenario.new_tokens or 1) if scenario.mode == "inference" else 3
    return passes * stages * (micro_batches or 4 * scenario.pp)


async def _pools(service: ServiceDep, request: Request) -> _Pools:
    return _Pools(service, request)


PoolsDep = Annotated[_Pools, Depends(_pools)]
