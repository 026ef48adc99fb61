"""How a route hands its work to a worker, and passes on what comes back."""

import asyncio
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Annotated, ParamSpec, TypeVar

from fastapi import Depends, Request, Response
from starlette.requests import ClientDisconnect

from pipeloom.api.routes.inputs import TheService
from pipeloom.api.workers.lane import Lane
from pipeloom.api.workers.tasks import Download, encode
from pipeloom.simulator.base.errors import LimitError
from pipeloom.simulator.base.limits import MAX_JOBS, MIB
from pipeloom.simulator.schedules import AUTO
from pipeloom.simulator.spec.models.lookup import is_hub_id
from pipeloom.simulator.spec.scenario import Scenario

P = ParamSpec("P")
T = TypeVar("T")

_MOST_QUICK_JOBS = 100_000  # About a second of simulation.
_MOST_QUICK_PLAN_BYTES = 2 * MIB
_PATIENCE_S = 1.5  # Nearly finished work costs less than a new worker does.


@dataclass(frozen=True)
class Runner:
    lane: Lane
    request: Request

    async def run(self, task: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Return the task's value, or end the task if the client hangs up."""
        started = asyncio.Event()
        work = asyncio.ensure_future(self.lane.run(partial(task, *args, **kwargs), started))
        abandoned = asyncio.ensure_future(self._abandoned(started))
        try:
            await asyncio.wait([work, abandoned], return_when=asyncio.FIRST_COMPLETED)
            if work.done():
                return work.result()
            raise ClientDisconnect
        finally:
            work.cancel()
            abandoned.cancel()

    async def reply(self, task: Callable[P, bytes], *args: P.args, **kwargs: P.kwargs) -> Response:
        return Response(await self.run(task, *args, **kwargs), media_type="application/json")

    async def _abandoned(self, started: asyncio.Event) -> None:
        while (await self.request.receive())["type"] != "http.disconnect":
            pass
        if started.is_set():
            await asyncio.sleep(_PATIENCE_S)


class _Work:
    def __init__(self, service: TheService, request: Request) -> None:
        self.quick, self.slow = Runner(service.quick, request), Runner(service.slow, request)
        self._time_limit_s = service.settings.time_limit_s

    def on(self, scenario: Scenario, plans: int = 1, with_auto: bool = False) -> Runner:
        """Pick the lane for making and simulating `plans` plans of a scenario."""
        if with_auto or scenario.schedule.lower() == AUTO.lower():
            self._check_budget(scenario)
            return self.slow
        if isinstance(scenario.model, str) and is_hub_id(scenario.model):
            return self.slow  # It may wait for the network.
        jobs = _job_count(scenario)
        if scenario.mode == "inference":  # Its best micro-batch size may be as small as 1.
            plans *= scenario.micro_batch_size
        is_quick = plans * jobs <= _MOST_QUICK_JOBS or jobs > MAX_JOBS  # A refusal is quick too.
        return self.quick if is_quick else self.slow

    def on_plan(self, plan_file: bytes) -> Runner:
        """Pick the lane for opening and simulating a stored plan."""
        return self.quick if len(plan_file) <= _MOST_QUICK_PLAN_BYTES else self.slow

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


async def _work(service: TheService, request: Request) -> _Work:
    return _Work(service, request)


Work = Annotated[_Work, Depends(_work)]


def json_reply(document: object, status: int = 200, location: str | None = None) -> Response:
    headers = {"Location": location} if location else None
    return Response(encode(document), status, headers, "application/json")


def file_reply(download: Download) -> Response:
    headers = {"Content-Disposition": f'attachment; filename="{download.file_name}"'}
    if download.notes:
        headers["Pipeloom-Notes"] = json.dumps(download.notes)
    return Response(download.content, headers=headers, media_type=download.media_type)
