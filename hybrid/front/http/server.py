"""Runs the front beside its supervisors, until it is stopped or one of them gives up."""

import asyncio
import socket
from collections.abc import Callable

import uvicorn
import uvloop

from hybrid.front.http.access import Access
from hybrid.front.http.app import create_app
from hybrid.front.http.connection import Connection
from hybrid.front.http.management import Manager
from hybrid.front.scheduling.catalogue import Catalogue

SHUTDOWN_GRACE_S = 2
KEEP_ALIVE_S = 75  # longer than clients and proxies keep an idle connection, so that they close first


def run(
    listener: socket.socket,
    catalogue: Catalogue,
    access: Access,
    manager: Manager,
    announce: Callable[[], None],
) -> None:
    if fatal := uvloop.run(_run(listener, catalogue, access, manager, announce)):
        raise fatal


async def _run(
    listener: socket.socket,
    catalogue: Catalogue,
    access: Access,
    manager: Manager,
    announce: Callable[[], None],
) -> BaseException | None:
    config = uvicorn.Config(
        create_app(catalogue, access, manager),
        http=Connection,
        lifespan="off",
        log_level="error",
        ws="none",
        timeout_keep_alive=KEEP_ALIVE_S,
        timeout_graceful_shutdown=SHUTDOWN_GRACE_S,
    )

    class Server(uvicorn.Server):
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            for task in tasks:
                task.cancel()
            await catalogue.close()
            await super().shutdown(sockets)

    server = Server(config)
    fatal: list[BaseException] = []

    def give_up(error: BaseException | None) -> None:
        if error:
            fatal.append(error)
            server.should_exit = True

    async def start() -> None:
        await catalogue.start()
        announce()
        await manager.run()
        server.should_exit = True

    catalogue.on_fatal = give_up
    tasks = [asyncio.create_task(work) for work in (start(), catalogue.residency.run())]
    for task in tasks:
        task.add_done_callback(lambda done: None if done.cancelled() else give_up(done.exception()))
    await server.serve([listener])
    return next(iter(fatal), None)
