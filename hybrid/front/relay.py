"""Passes one request to the worker and its answer back, unparsed."""

import asyncio

from fastapi import Response
from starlette.types import Receive, Scope, Send

from hybrid.front import upstream
from hybrid.front.errors import ApiError

STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
ERROR_EVENTS = (b"event: error\n", b'data: {"error":')
WORKER_GONE = ApiError(503, "The worker is not running.")


class Relay(Response):
    def __init__(self, socket: str, path: str, request_body: bytes) -> None:
        super().__init__()
        self.socket, self.path, self.request_body = socket, path, request_body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def until_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            answering.cancel()

        async with asyncio.TaskGroup() as tasks:
            answering = tasks.create_task(self._answer(scope, receive, send))
            watching = tasks.create_task(until_disconnect())
            answering.add_done_callback(lambda _: watching.cancel())

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with upstream.request(self.socket, "POST", self.path, self.request_body) as answer:
                if answer.status == 200 and answer.is_stream:
                    return await self._stream(answer, send)
                body = await answer.read_all()
            response = Response(body, media_type="application/json")
            if answer.status != 200:
                response = ApiError.from_worker(answer.status, body).response(self.path)
        except OSError:
            response = WORKER_GONE.response(self.path)
        return await response(scope, receive, send)

    async def _stream(self, answer: upstream.Answer, send: Send) -> None:
        """Forwards whole events only, so that an error event can always follow."""
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        pending, last = b"", b""

        async def forward(data: bytes) -> None:
            nonlocal pending
            events, separator, pending = (pending + data).rpartition(b"\n\n")
            before, between, final = events.rpartition(b"\n\n")
            events += separator
            if final.startswith(ERROR_EVENTS):
                error = ApiError.from_worker(500, final.partition(b"data: ")[2])
                events = before + between + error.event(self.path)
            await send({"type": "http.response.body", "body": events, "more_body": True})

        try:
            await answer.relay(forward)
        except OSError:
            last = ApiError(500, "The worker stopped in the middle of this answer.").event(self.path)
        await send({"type": "http.response.body", "body": last})
