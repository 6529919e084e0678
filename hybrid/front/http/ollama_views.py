"""Ollama's routes that describe models."""

import asyncio
import datetime
import hashlib
import importlib.metadata
import time
from contextlib import suppress
from typing import Any

from fastapi import FastAPI, Request

from hybrid.front.apis.writer import Json
from hybrid.front.http.intake import Intake
from hybrid.front.scheduling.catalogue import Choice
from hybrid.models.address import SITE
from planner.common.errors import HybridError
from planner.model.facts import Model
from planner.model.gguf import read_header

API_VERSION = "0.12.0"  # the release of Ollama whose routes these are. Clients refuse one that seems old.
SAMPLING_KEYS = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
NEVER_S = 100 * 365 * 86_400
NAMES_A_MODEL = {
    "requestBody": {"required": True, "content": {"application/json": {"example": {"model": "NAME"}}}}
}


def add_routes(app: FastAPI, intake: Intake) -> None:
    catalogue, started = intake.catalogue, _time(time.time())
    hybrid_version = importlib.metadata.version("hybrid")

    @app.get("/api/version", tags=["Ollama"], summary="The version of the API")
    async def version() -> Json:
        return {"version": API_VERSION, "hybrid": hybrid_version}

    @app.get("/api/tags", tags=["Ollama"], summary="The models")
    async def tags() -> Json:
        return {
            "models": [_entry(choice) | {"modified_at": started} for choice in catalogue.choices.values()]
        }

    @app.get("/api/ps", tags=["Ollama"], summary="The models that are loaded")
    async def ps() -> Json:
        own = (catalogue.named(each.name) for each in catalogue.services if each.state == "loaded")
        return {"models": list(map(_loaded, own))}

    @app.post("/api/show", tags=["Ollama"], summary="One model", openapi_extra=NAMES_A_MODEL)
    async def show(request: Request) -> Json:
        fields = await intake.fields_of(request)
        name = fields["model"] or fields["name"]
        await catalogue.await_plan(name)
        # `ollama run hf.co/...` pulls the model only if this answers 404.
        is_address = isinstance(name, str) and SITE.match(name.strip())
        choice = catalogue.named(name) if is_address else catalogue.choose(name)
        return await asyncio.to_thread(_shown, choice, started)


def _time(seconds: float) -> str:
    return datetime.datetime.fromtimestamp(seconds, datetime.UTC).isoformat()


def _details(model: Model) -> Json:
    count = model.parameters
    return {
        "parent_model": "",
        "format": "gguf",
        "family": model.architecture,
        "families": [model.architecture],
        "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.0f}M",
        "quantization_level": model.quantisation,
    }


def _entry(choice: Choice) -> Json:
    model = choice.service.model
    digest = hashlib.sha256(f"{model.identity} {choice.name}".encode()).hexdigest()
    names = {"name": choice.name, "model": choice.name}
    return names | {"size": model.size_bytes, "digest": digest, "details": _details(model)}


def _loaded(choice: Choice) -> Json:
    resident = choice.resident
    devices = [device for copy in choice.service.plan().copies for device in copy.devices]
    idle_s = NEVER_S if resident.keep_loaded or resident.stays_s is None else resident.stays_s
    left_s = resident.expires - time.monotonic() if resident.expires else idle_s
    return _entry(choice) | {
        "size": sum(device.bytes for device in devices),
        "size_vram": sum(device.bytes for device in devices if not device.id.is_cpu),
        "expires_at": _time(time.time() + min(left_s, NEVER_S)),
        "context_length": choice.service.context,
    }


def _shown(choice: Choice, started: str) -> Json:
    """Clients take the context from `model_info`, so it has the one that is served."""
    service, model = choice.service, choice.service.model
    metadata: dict[str, Any] = {}
    with suppress(HybridError):
        if not service.outdated:  # or the header would be another model's
            metadata = read_header(model.files[0]).metadata
    text = str(metadata.pop("tokenizer.chat_template", ""))
    info = {key: value for key, value in metadata.items() if isinstance(value, str | int)}
    info |= {
        "general.parameter_count": model.parameters,
        f"{model.architecture}.context_length": service.context,
    }
    own = {name: metadata.get(f"general.sampling.{key}") for name, key in SAMPLING_KEYS.items()}
    parameters = {name: value for name, value in own.items() if isinstance(value, int | float)}
    parameters |= {**choice.defaults.sampling, "num_ctx": service.context}
    template, generates = service.template, "generation" in service.abilities
    able = {
        "completion": generates,
        "tools": generates and (template.shows_tools if template else "tools" in text),
        "thinking": generates and any(word in text for word in ("<think>", "thinking", "reasoning")),
        "vision": service.plan().model.projector is not None,
        "embedding": "embeddings" in service.abilities,
    }
    return {
        "modified_at": started,
        "template": text,
        "parameters": "\n".join(f"{name:<30} {round(value, 6)}" for name, value in parameters.items()),
        "details": _details(model),
        "model_info": info,
        "capabilities": [name for name, has in able.items() if has],
    }
