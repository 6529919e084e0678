"""The routes of the front."""

import asyncio
import importlib.metadata
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from hybrid.front import checks, upstream
from hybrid.front.auth import RequireKey
from hybrid.front.errors import ApiError
from hybrid.front.relay import Relay
from hybrid.front.routes import ROUTES, Route
from planner.plan import Plan

HEALTH_LIMIT_S = 2


@dataclass
class Service:
    alias: str
    socket: str
    plan: Callable[[], Plan]
    context: int
    can_generate: bool
    can_embed: bool
    ready: bool = False

    def require_ready(self) -> None:
        if not self.ready:
            raise ApiError(503, "The model is loading.")

    async def worker_answers(self) -> bool:
        try:
            async with (
                asyncio.timeout(HEALTH_LIMIT_S),
                upstream.request(self.socket, "GET", "/health") as answer,
            ):
                return answer.status == 200
        except OSError:
            return False


def create_app(service: Service, keys: Sequence[str]) -> FastAPI:
    app = FastAPI(title="hybrid", version=importlib.metadata.version("hybrid"), redoc_url=None)
    for route in ROUTES:
        relay = _relay(service, route)
        app.post(route.path, summary=route.summary, tags=[route.api], openapi_extra=route.openapi)(relay)
    _add_own_routes(app, service)
    for kind in (ApiError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, _error_response)
    if keys:
        app.add_middleware(RequireKey, keys=keys)
    return app


def _relay(service: Service, route: Route) -> Callable[[Request], Awaitable[Response]]:
    async def relay(request: Request) -> Response:
        service.require_ready()
        if route.generates and not service.can_generate:
            raise ApiError(400, f"{service.alias} is an embedding model and cannot generate text.")
        if route.path == "/v1/embeddings" and not service.can_embed:
            raise ApiError(400, "This server gives no embeddings. Start it with --embeddings.")
        body = checks.checked(route, await checks.read_body(request))
        return Relay(service.socket, route.path, body)

    return relay


def _add_own_routes(app: FastAPI, service: Service) -> None:
    model = {"id": service.alias, "object": "model", "created": int(time.time()), "owned_by": "hybrid"}
    model["max_model_len"] = service.context

    @app.get("/health", tags=["Server"], summary="200 once the model answers; needs no key")
    async def health() -> Response:
        if service.ready and await service.worker_answers():
            return JSONResponse({"status": "ok"})
        return JSONResponse({"status": "unavailable" if service.ready else "loading"}, 503)

    @app.get("/plan", tags=["Server"], summary="The placement, and what each device holds")
    async def plan() -> Plan:
        service.require_ready()
        return service.plan()

    @app.get("/v1/models", tags=["OpenAI"], summary="The model that is served")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [model]}

    @app.get("/v1/models/{name:path}", tags=["OpenAI"], summary="One model")
    async def one_model(name: str) -> dict[str, Any]:
        if name != service.alias:
            raise ApiError(404, f"This server has only the model {service.alias}.", "model_not_found")
        return model


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
    elif not isinstance(error, ApiError):
        error = ApiError(400, "The client left before its request was complete.")
    return error.response(request.url.path)
