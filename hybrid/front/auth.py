"""API keys."""

import hmac
from collections.abc import Sequence

from starlette.types import ASGIApp, Receive, Scope, Send

from hybrid.front.errors import ApiError


class RequireKey:
    """Guards every route but /health. OpenAI clients send a bearer token, Anthropic's send x-api-key."""

    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self.app, self.keys = app, [key.encode() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or scope["path"] == "/health" or self._has_key(scope):
            await self.app(scope, receive, send)
        else:
            await ApiError(401, "The API key is missing or wrong.").response(scope["path"])(
                scope, receive, send
            )

    def _has_key(self, scope: Scope) -> bool:
        headers = dict(scope["headers"])
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        offered = (
            token.strip() if scheme.lower() == b"bearer" else b"",
            headers.get(b"x-api-key", b"").strip(),
        )
        return any(hmac.compare_digest(candidate, key) for candidate in offered for key in self.keys)
