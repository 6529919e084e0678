"""The routes by which models join and leave: Ollama's pull and delete, and the page's table."""

import asyncio
import hashlib
import json
from collections.abc import AsyncIterator, Callable
from typing import Protocol

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse

from hybrid.front.apis.errors import ApiError
from hybrid.front.apis.fields import Fields
from hybrid.front.apis.writer import Json
from hybrid.front.http import checks
from hybrid.front.http.access import Access
from hybrid.front.http.intake import Intake
from hybrid.front.http.ollama_views import NAMES_A_MODEL
from hybrid.models.address import Address, parse_address
from planner.common.errors import HybridError

REPORT_EVERY_S, KEEP_ALIVE_S = 0.1, 10
Report = Callable[[str, int, int], None]
"""Takes a file's name, the bytes that are here, and its size. Any thread may call it."""
EXAMPLE = {"model": "hf.co/OWNER/NAME"}
NAMES_A_HUB_MODEL = {"requestBody": {"required": True, "content": {"application/json": {"example": EXAMPLE}}}}


class Manager(Protocol):
    async def run(self) -> None:
        """Follows the list of models. It returns when the server is to end."""

    async def pull(self, address: Address, newest: bool, report: Report) -> str:
        """Gives the name that the model is served under."""

    async def delete(self, name: str) -> None: ...

    async def compare(self, address: Address | None) -> Json:
        """A repository's quantisations, or else the current models."""


def add_routes(app: FastAPI, intake: Intake, access: Access, manager: Manager) -> None:
    async def fields_of(request: Request) -> Fields:
        access.require_admin(request)
        return await intake.fields_of(request)

    @app.post(
        "/api/pull",
        tags=["Ollama"],
        summary="Download a model, and serve it",
        openapi_extra=NAMES_A_HUB_MODEL,
    )
    async def pull(request: Request) -> Response:
        fields = await fields_of(request)
        events = _pulling(manager, _address(_name(fields)), fields["update"] is not False)
        if fields["stream"] is not False:
            return StreamingResponse(
                (f"{json.dumps(each)}\n" async for each in events), media_type="application/x-ndjson"
            )
        async for event in events:
            last = event
            if await request.is_disconnected():
                break
        return JSONResponse(last, 500 if "error" in last else 200)

    @app.delete("/api/delete", tags=["Ollama"], summary="Stop serving a model", openapi_extra=NAMES_A_MODEL)
    async def delete(request: Request) -> Response:
        await manager.delete(_name(await fields_of(request)))
        return Response()

    @app.post(
        "/compare",
        tags=["Server"],
        summary="What could be pulled, and how fast it would be",
        openapi_extra=NAMES_A_HUB_MODEL,
    )
    async def compare(request: Request) -> Json:
        fields = await fields_of(request)
        try:
            return await manager.compare(_address(_name(fields)) if fields["model"] else None)
        except HybridError as error:
            raise ApiError(400, str(error)) from error


def _name(fields: Fields) -> str:
    with checks.refusing():
        name: str = fields.required("name" if fields["name"] and not fields["model"] else "model", str)
    return name


def _address(name: str) -> Address:
    if not (address := parse_address(name.strip())):
        raise ApiError(400, f"{name[:200]!r} is not a model on Hugging Face. Give hf.co/OWNER/NAME[:QUANT].")
    return address


async def _pulling(manager: Manager, address: Address, newest: bool) -> AsyncIterator[Json]:
    """A client that leaves ends the download, which a later pull resumes."""
    latest: list[Json] = [{"status": "pulling manifest"}]

    def report(name: str, done: int, size: int) -> None:
        digest = f"sha256:{hashlib.sha256(name.encode()).hexdigest()}"  # clients keep a bar for each
        event = {"status": f"pulling {name}", "digest": digest, "total": size, "completed": done}
        latest[:] = [each for each in latest if each.get("digest") != digest] + [event]

    task, sent, quiet_s = asyncio.create_task(manager.pull(address, newest, report)), list[Json](), 0.0
    try:
        while True:
            is_done, now = task.done(), list(latest)
            due = [each for each in now if each not in sent] or now[-1:] * (quiet_s > KEEP_ALIVE_S)
            for event in due:
                yield event
            if is_done:
                break
            sent, quiet_s = now, 0 if due else quiet_s + REPORT_EVERY_S
            await asyncio.wait([task], timeout=REPORT_EVERY_S)
        yield {"status": "success", "model": task.result()}
    except (HybridError, OSError) as error:
        yield {"error": str(error)}
    finally:
        task.cancel()
