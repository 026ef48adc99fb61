"""A body's scenario: its keys, a saved plan, or a file or a stored plan that it names."""

from pathlib import Path
from typing import Annotated

from fastapi import Depends, Request

from pipeloom.api.limits import MAX_BODY_BYTES, MAX_UPLOAD_BYTES
from pipeloom.api.routes.dependencies import (
    JsonBody,
    ServiceDep,
    parse_body,
    parse_scenario,
    read_body,
    too_large,
)
from pipeloom.api.routes.dispatch import PoolsDep
from pipeloom.api.schemas.bodies import Reference
from pipeloom.api.workers import inputs
from pipeloom.api.workers.inputs import Input
from pipeloom.simulator.base.schema import normal_key
from pipeloom.simulator.formats.importing import ImportOptions
from pipeloom.simulator.spec.scenario import Scenario


class InputReader:
    def __init__(self, service: ServiceDep, pools: PoolsDep) -> None:
        self._service, self._folder, self._pools = service, service.folder, pools

    async def read(self, document: object, any_gpus: bool = False) -> Input:
        """With `any_gpus`, the route chooses the GPU count in place of an imported file's."""
        if inputs.is_plan(document):
            return await self._pools.quick.run(inputs.saved_plan, self._folder, document)
        own = {}
        if isinstance(document, dict):
            document.pop("$schema", None)  # As in a scenario's file.
            names = [key for key in document if normal_key(key) in Reference.model_fields]
            own = {key: document.pop(key) for key in names}
        named, given = Reference.parse(own), await parse_scenario(document, self._service)
        overrides = {key: getattr(given, key) for key in given.model_fields_set}
        if named.file is not None:
            beside, root = Path(named.file).parent, self._folder.root
            options = ImportOptions(
                named.approximate, overrides, any_gpus, beside, root, named.vocab_size
            )
            return await self._pools.quick.run(inputs.named_file, self._folder, named.file, options)
        if named.plan_id is not None:
            plans = self._service.plans
            scenario = Scenario.parse((await plans.summary(named.plan_id))["scenario"])
            await parse_scenario(scenario.to_dict(), self._service)
            stored = Input(await plans.file(named.plan_id), scenario)
            return inputs.with_overrides(stored, overrides)
        return Input(given, given)

    async def read_large(self, request: Request) -> Input:
        """Take a saved plan past the limit on other bodies."""
        body = await read_body(request, MAX_UPLOAD_BYTES)
        if len(body) <= MAX_BODY_BYTES:
            return await self.read(parse_body(body))
        may_be_plan = b'"programs"' in body and not body.startswith(b"\x1f\x8b")
        pool = self._pools.slow
        if may_be_plan and (plan := await pool.run(inputs.large_body, self._folder, body)):
            return plan
        raise too_large(MAX_BODY_BYTES)


async def _reader(service: ServiceDep, pools: PoolsDep) -> InputReader:
    return InputReader(service, pools)


ReaderDep = Annotated[InputReader, Depends(_reader)]


async def _input(document: JsonBody, reader: ReaderDep) -> Input:
    return await reader.read(document)


InputBody = Annotated[Input, Depends(_input)]
