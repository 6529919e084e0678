"""What is refused before it reaches the worker."""

import json
from collections.abc import Iterator
from typing import Any

from fastapi import Request

from hybrid.front import tool_choice
from hybrid.front.errors import ApiError
from hybrid.front.routes import Route
from planner.units import MIB

MAX_BODY_BYTES = 64 * MIB
CONTENT_FIELDS = ("messages", "input", "content", "output")
MEDIA_FIELDS = ("image_url", "source", "input_audio", "input_video", "video_url")


async def read_body(request: Request) -> bytes:
    body = bytearray()
    too_large = ApiError(413, f"The request is larger than {MAX_BODY_BYTES // MIB} MiB.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    async for part in request.stream():
        body += part
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    return bytes(body)


def checked(route: Route, body: bytes) -> bytes:
    """The body to send on."""
    try:
        fields = json.loads(body)
        links = any(link.lower().startswith(("http", "file:")) for link in _media_links(fields))
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"The body is not valid JSON: {error}") from error
    if not isinstance(fields, dict):
        raise ApiError(400, "The body must be a JSON object.")
    if fields.get(route.required) is None:
        raise ApiError(400, f"'{route.required}' is required.")
    if links:
        raise ApiError(400, "This server does not fetch URLs. Send the image itself, as base64 data.")
    changed = tool_choice.narrowed(route.path, fields)
    return json.dumps(changed).encode() if changed else body


def _media_links(value: Any) -> Iterator[str]:
    """Where messages of any of the APIs point the engine to an image or a sound."""
    if isinstance(value, list):
        for item in value:
            yield from _media_links(item)
    elif isinstance(value, dict):
        for name in CONTENT_FIELDS:
            yield from _media_links(value.get(name))
        for media in map(value.get, MEDIA_FIELDS):
            links = (media.get("url"), media.get("data")) if isinstance(media, dict) else (media,)
            yield from (link[:8] for link in links if isinstance(link, str))
