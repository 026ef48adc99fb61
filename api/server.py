"""Listens, and serves the application until a signal stops it."""

import os
import signal
import socket
from collections.abc import Callable
from contextlib import closing, suppress
from typing import NamedTuple

import uvicorn

from pipeloom.api.app import create_app
from pipeloom.api.data_folder import lock_data_folder
from pipeloom.api.limits import MAX_BODY_BYTES
from pipeloom.api.machine import this_machine
from pipeloom.api.service import Service
from pipeloom.api.settings import Settings
from pipeloom.api.store.database import Database
from pipeloom.simulator.base.errors import InputError

_SHUTDOWN_S = 5
# Longer than clients keep an idle connection, so that it never closes under a request.
_KEEP_ALIVE_S = 75


class Serving(NamedTuple):
    url: str
    data_dir: str
    pid: int


class _Server(uvicorn.Server):
    """Closes the service before uvicorn waits for open requests, which would otherwise go on."""

    def __init__(self, service: Service, announce: Callable[[], None]) -> None:
        config = uvicorn.Config(
            create_app(service),
            log_level="warning",
            lifespan="off",
            ws="none",
            proxy_headers=False,
            # Room for the longest query that a route allows, once it is percent-encoded.
            h11_max_incomplete_event_size=MAX_BODY_BYTES,
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=_SHUTDOWN_S,
        )
        super().__init__(config)
        self._service, self._announce = service, announce

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await self._service.open()
        await super().startup(sockets)
        self._announce()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await self._service.close()
        await super().shutdown(sockets)


def serve(settings: Settings, on_ready: Callable[[Serving], None]) -> None:
    with (
        lock_data_folder(settings.data_dir) as folder,
        closing(Database(folder.database)) as database,
        _listen(settings.host, settings.port) as listener,
    ):
        host, port = listener.getsockname()[:2]
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        service = Service(settings, folder, database, this_machine())
        server = _Server(service, lambda: on_ready(Serving(url, str(folder.root), os.getpid())))
        # Having stopped, uvicorn raises the signal again. Both then end the same, orderly way.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with suppress(KeyboardInterrupt):
            server.run([listener])


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise InputError(
            f"cannot listen on {host}, port {port}: {cause}. Give another --host or --port."
        ) from None
    # asyncio sets this only on sockets that it made. Without it, a small reply waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
