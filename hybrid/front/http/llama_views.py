"""llama.cpp's routes that describe a server."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import StreamingResponse

from hybrid.front.apis.errors import ApiError
from hybrid.front.apis.writer import Json, event
from hybrid.front.conversation import json_text
from hybrid.front.engine import client
from hybrid.front.scheduling.catalogue import Catalogue
from planner.model.facts import Model

LOOK_EVERY_S = 0.2


def meta(model: Model, context: int) -> Json:
    sizes = {"n_vocab": model.vocabulary, "n_embd": model.hidden, "n_params": model.parameters}
    return sizes | {"n_ctx": context, "n_ctx_train": model.trained_context, "size": model.size_bytes}


async def _changes(catalogue: Catalogue) -> AsyncIterator[bytes]:
    told: dict[str, str] = {}
    while not catalogue.residency.closed:
        now = dict.fromkeys(told, "unloaded") | {
            x.name: "unloaded" if x.state == "unloading" else x.state for x in catalogue.services
        }
        for name, state in now.items():
            if told.get(name) != state:
                yield event(
                    {"model": name, "event": "status_change", "data": {"status": state, "info": {"id": name}}}
                )
        told = now
        await asyncio.sleep(LOOK_EVERY_S)


def add_routes(app: FastAPI, catalogue: Catalogue) -> None:
    @app.get("/props", tags=["llama.cpp"], summary="The template, and the defaults for requests")
    async def props(model: str | None = None) -> Json:
        catalogue.require_ready()
        choice = catalogue.choose(model)
        async with catalogue.residency.holding(choice.resident):
            try:
                socket = next(iter(choice.service.dispatcher.serving().values())).engine.socket
                async with client.request(socket, "GET", "/props") as answer:
                    found: Json = json_text.parsed(await answer.read_all())
            except (OSError, StopIteration) as error:
                raise ApiError(503, "The worker is being replaced.") from error
        found["default_generation_settings"]["params"] |= choice.defaults.sampling
        found["default_generation_settings"]["n_ctx"] = choice.service.context
        slots = sum(copy.slots for copy in choice.service.plan().copies)
        # The engine knows its file by a link of ours.
        return found | {"model_path": choice.service.plan().model.files[0].name, "total_slots": slots}

    @app.get(
        "/models/sse",
        tags=["llama.cpp"],
        summary="Each model's state, and then its changes",
        response_class=StreamingResponse,
    )
    async def changes() -> StreamingResponse:
        return StreamingResponse(_changes(catalogue), media_type="text/event-stream")

    @app.get("/slots", tags=["llama.cpp"], summary="Which slots are busy")
    async def slots(request: Request, model: str | None = None, fail_on_no_slot: bool = False) -> list[Json]:
        """The busy ones come first. How far a prompt has been read is shown only to its own key."""
        catalogue.require_ready()
        service = catalogue.choose(model).service
        plan, busy = service.plan(), service.dispatcher.running
        count = sum(copy.slots for copy in plan.copies)
        if fail_on_no_slot and busy >= count:
            raise ApiError(503, "No slot is free.")
        prefills = (
            x for serving in service.dispatcher.serving().values() for x in serving.engine.load.prefills
        )
        own: list[dict[str, Any]] = [
            {"n_prompt_tokens": whole, "n_prompt_tokens_processed": read}
            for owner, read, whole in prefills
            if owner == request.state.owner
        ]
        common = {"n_ctx": service.context, "speculative": bool(plan.longest_draft)}
        return [
            {"id": n, **common, "is_processing": n < busy, **(own[n] if n < len(own) else {})}
            for n in range(count)
        ]
