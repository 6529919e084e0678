"""Runs the front beside its worker until either is stopped."""

import asyncio
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import uvicorn
import uvloop

from backends.worker import Worker
from hybrid.front.app import Service, create_app

LOADING_POLL_S, RUNNING_POLL_S = 0.02, 0.5
SAVE_EVERY_S = 300
SHUTDOWN_GRACE_S = 2
KEEP_ALIVE_S = 75  # longer than clients and proxies keep an idle connection, so that they close first


@dataclass(frozen=True)
class Hooks:
    on_ready: Callable[[], None]
    save: Callable[[], None]
    """Called now and then once the worker is ready, and at the end."""


def run(listener: socket.socket, worker: Worker, service: Service, keys: Sequence[str], hooks: Hooks) -> None:
    try:
        uvloop.run(_run(listener, worker, service, keys, hooks))
    finally:
        if service.ready:
            hooks.save()


async def _run(
    listener: socket.socket, worker: Worker, service: Service, keys: Sequence[str], hooks: Hooks
) -> None:
    config = uvicorn.Config(
        create_app(service, keys),
        lifespan="off",
        log_level="error",
        ws="none",
        timeout_keep_alive=KEEP_ALIVE_S,
        timeout_graceful_shutdown=SHUTDOWN_GRACE_S,
    )

    class Server(uvicorn.Server):
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            """Ends the worker first, so that answers under way end at once with an error event."""
            watching.cancel()
            worker.process.kill()
            await super().shutdown(sockets)

    server = Server(config)

    async def watch() -> None:
        saved = time.monotonic()
        try:
            while not (failure := worker.failure()):
                if not service.ready and await service.worker_answers():
                    await asyncio.to_thread(hooks.on_ready)
                    service.ready = True
                if service.ready and time.monotonic() - saved > SAVE_EVERY_S:
                    saved = time.monotonic()
                    await asyncio.to_thread(hooks.save)
                await asyncio.sleep(RUNNING_POLL_S if service.ready else LOADING_POLL_S)
            raise failure
        finally:
            server.should_exit = True

    watching = asyncio.create_task(watch())
    await server.serve([listener])
    if not watching.cancelled():
        await watching
