"""The routes of the front."""

import copy
import importlib.metadata
import mimetypes
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

import prometheus_client
from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from hybrid.front.apis.errors import ID_HEADERS, ApiError
from hybrid.front.apis.routes import OTHER_PATHS, ROUTES, Route
from hybrid.front.http import checks, llama_views, management, markdown, ollama_views
from hybrid.front.http.access import DOCS_FILES, PAGE, Access, Guard
from hybrid.front.http.intake import Intake
from hybrid.front.http.views import Views
from hybrid.front.scheduling.catalogue import Catalogue, Choice
from planner.plan.joint import JointPlan
from planner.plan.record import Plan

PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "Cache-Control": "no-cache",
}
EXPECT = {"requestBody": {"required": True, "content": {"application/json": {"example": {"agent": "codex"}}}}}
KEYS = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


def create_app(catalogue: Catalogue, access: Access, manager: management.Manager) -> FastAPI:
    app = FastAPIOffline(
        title="hybrid",
        version=importlib.metadata.version("hybrid"),
        redoc_url=None,
        static_url=DOCS_FILES.rstrip("/"),
        swagger_ui_parameters={"validatorUrl": None},  # or it sends the server's address to swagger.io
    )
    intake = Intake(catalogue)
    for route in ROUTES:
        relay = _relay(intake, route)
        app.post(route.path, summary=route.summary, tags=[route.api], openapi_extra=route.openapi)(relay)
        for path in (path for path, own in OTHER_PATHS.items() if own == route.path):
            app.post(path, include_in_schema=False)(relay)
    app.post("/expect", tags=["Server"], summary="Get ready for an agent", openapi_extra=EXPECT)(
        intake.expect
    )
    _add_own_routes(app, catalogue)
    ollama_views.add_routes(app, intake)
    llama_views.add_routes(app, catalogue)
    management.add_routes(app, intake, access, manager)
    app.post("/markdown", include_in_schema=False)(_markdown(intake))
    for kind in (ApiError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, _error_response)
    for path, name in PAGE.items():
        app.api_route(path, methods=["GET", "HEAD"], include_in_schema=False)(_page_file(name))
    _complete_document(app, catalogue, needs_key=bool(access.keys))
    app.add_middleware(Guard, access=access)
    if access.origins:  # outside the guard, since a preflight carries no key and a refusal must be readable
        app.add_middleware(
            CORSMiddleware,
            allow_origins=access.origins,
            allow_methods=("GET", "POST", "DELETE"),
            allow_headers=("*",),
            allow_private_network=True,
            expose_headers=(*ID_HEADERS, "retry-after"),
        )
    return app


def _page_file(name: str) -> Callable[[], Response]:
    """Read now, so that an upgrade does not change the page under a running server."""
    content = (Path(__file__).with_name("page") / name).read_bytes()
    return lambda: Response(content, headers=PAGE_HEADERS, media_type=mimetypes.guess_type(name)[0])


def _markdown(intake: Intake) -> Callable[[Request], Awaitable[dict[str, str]]]:
    async def render(request: Request) -> dict[str, str]:
        with checks.refusing():
            text = (await intake.fields_of(request)).required("text", str)
        if len(text) > markdown.MAX_CHARACTERS:
            raise ApiError(413, f"The text has more than {markdown.MAX_CHARACTERS:,} characters.")
        return {"html": await intake.bodies.work_on(b"", partial(markdown.rendered, text), is_heavy=True)}

    return render


def _complete_document(app: FastAPI, catalogue: Catalogue, needs_key: bool) -> None:
    """Adds the keys, and a served model to each example. It needs no key, so it gives no name away."""
    generate = app.openapi

    def document() -> dict[str, Any]:
        plain = copy.deepcopy(generate())
        for path, needs in [
            *((route.path, route.needs) for route in ROUTES),
            ("/api/show", None),
            ("/expect", None),
        ]:
            able = [each.name for each in catalogue.services if needs is None or needs in each.abilities]
            content = plain["paths"][path]["post"]["requestBody"]["content"]["application/json"]
            content["example"] = (
                {"model": ""} | content["example"] | {"model": able[0] if able and not needs_key else "NAME"}
            )
        ways: list[dict[str, list[str]]] = [{name: []} for name in KEYS]
        components = plain.get("components", {}) | {"securitySchemes": KEYS}
        return plain | {"components": components, "security": ways if needs_key else [{}, *ways]}

    app.openapi = document  # type: ignore[method-assign]


def _relay(intake: Intake, route: Route) -> Callable[[Request], Awaitable[Response]]:
    async def relay(request: Request) -> Response:
        return await intake.take(route, request)

    return relay


def _add_own_routes(app: FastAPI, catalogue: Catalogue) -> None:
    created, views = int(time.time()), Views(catalogue)

    def described(choice: Choice) -> dict[str, Any]:
        service = choice.service
        model = {"id": choice.name, "object": "model", "created": created, "owned_by": "hybrid"}
        more = {"root": service.name, "state": service.state, "abilities": sorted(service.abilities)}
        return (
            model
            | {"max_model_len": service.context, "meta": llama_views.meta(service.model, service.context)}
            | more
        )

    @app.get("/v1/health", include_in_schema=False)
    @app.get("/health", tags=["Server"], summary="200 while a model answers", openapi_extra={"security": []})
    async def health() -> Response:
        state = await catalogue.health()
        return JSONResponse({"status": state}, 200 if state in ("ok", "degraded") else 503)

    @app.get("/status", tags=["Server"], summary="Load, live rates and recent events")
    async def status(request: Request, model: str | None = None) -> dict[str, Any]:
        return await views.status(model, request.state.owner)

    @app.get("/metrics", tags=["Server"], summary="Prometheus metrics", response_class=Response)
    async def metrics() -> Response:
        return Response(prometheus_client.generate_latest(views), media_type="text/plain; version=0.0.4")

    @app.get("/plan", tags=["Server"], summary="The placement, and what each device holds")
    async def plan(model: str | None = None) -> Plan | JointPlan:
        catalogue.require_ready()
        return views.plan(model)

    @app.get("/models", include_in_schema=False)
    @app.get("/v1/models", tags=["OpenAI"], summary="The models that are served")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": list(map(described, catalogue.choices.values()))}

    @app.get("/v1/models/{name:path}", tags=["OpenAI"], summary="One model")
    async def one_model(name: str) -> dict[str, Any]:
        return described(catalogue.named(name))


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
    elif not isinstance(error, ApiError):
        error = ApiError(400, "The client left before its request was complete.")
    return error.response(request.url.path)
