"""Who may use the server: holders of a key or, if there are no keys, anyone but another site's web page."""

import hmac
import ipaddress
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from hybrid.front.apis.errors import ApiError
from hybrid.front.http.keys import ANYONE
from hybrid.front.http.listen import is_loopback

PAGE_FILES = (
    "page.css",
    "page.js",
    "answer.js",
    "chat.js",
    "pull.js",
    "placement.js",
    "server.js",
    "text.js",
)
PAGE = {"/": "index.html", **{f"/{name}": name for name in PAGE_FILES}}
DOCS_FILES = "/docs-files/"
# These pages hold no data, and ask for the key.
OPEN_PATHS = (
    "/health",
    "/v1/health",
    "/docs",
    "/openapi.json",
    *PAGE,
    f"{DOCS_FILES}swagger-ui-bundle.js",
    f"{DOCS_FILES}swagger-ui.css",
    f"{DOCS_FILES}favicon.png",
)
# Nobody on the internet can own a name under these, or one without a dot.
LOCAL_SUFFIXES = (".localhost", ".local", ".internal", ".home.arpa")
PROXY_HEADERS = {"forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-real-ip"}


@dataclass(frozen=True)
class Access:
    keys: Mapping[str, str]
    """Each key has an owner, whose prompt cache it uses."""
    host_names: Sequence[str]
    origins: Sequence[str] = ()
    """Whose pages may call from a browser."""
    admin_key: str | None = None
    """It may add and delete models from anywhere. If there are keys, it is among them."""

    def require_admin(self, request: Request) -> None:
        """Behind a proxy, or where several people have keys, loopback says nothing of who asks."""
        peer = ipaddress.ip_address(request.client.host) if request.client else None
        is_direct = request.scope["http_version"] != "1.0" and not PROXY_HEADERS & {*request.headers}
        host = (request.url.hostname or "").removesuffix(".")
        is_own_page = request.headers.get("origin", f"://{request.url.netloc}").endswith(
            f"://{request.url.netloc}"
        )
        is_local = bool(peer and peer.is_loopback) and is_direct and is_loopback(host) and is_own_page
        if self.admin_key:
            allowed = _offers(dict(request.scope["headers"]), self.admin_key)
        else:
            allowed = is_local and len(self.keys) <= 1
        if not allowed:
            raise ApiError(
                403, "Adding and deleting models needs the key that the server was given as --admin-key."
            )

    def owner(self, headers: dict[bytes, bytes]) -> str:
        """Raises the refusal of a request that may not be served."""
        if self.keys:
            return self._owner_of_key(headers)
        host, origin = (headers.get(name, b"").decode("latin-1").lower() for name in (b"host", b"origin"))
        if not self._is_ours(host):
            raise ApiError(
                403,
                "This server has no key, and does not know the host name that was used. "
                "Start it with --api-key or --allow-host NAME.",
            )
        if origin and origin.partition("://")[2] != host and origin not in self.origins:
            raise ApiError(
                403,
                "This server has no key, so it refuses pages from other origins. "
                "Start it with --allow-origin ORIGIN.",
            )
        return ANYONE

    def _owner_of_key(self, headers: dict[bytes, bytes]) -> str:
        for key, owner in self.keys.items():
            if _offers(headers, key):
                return owner
        raise ApiError(401, "The API key is missing or wrong.")

    def _is_ours(self, host: str) -> bool:
        """A page can point a name of its own at this machine, and is then of the same origin."""
        name = (host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]).removesuffix(
            "."
        )
        with suppress(ValueError):
            return bool(ipaddress.ip_address(name))
        return "." not in name or name.endswith(LOCAL_SUFFIXES) or name in self.host_names


def _offers(headers: dict[bytes, bytes], key: str) -> bool:
    """OpenAI clients send a bearer token, and Anthropic's send x-api-key."""
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    offered = (token if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b""))
    return any(hmac.compare_digest(each.strip(), key.encode()) for each in offered)


class Guard:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self.app, self.access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if scope["type"] == "http" and scope["path"] not in OPEN_PATHS:
                scope["state"] = {"owner": self.access.owner(dict(scope["headers"]))}
        except ApiError as refusal:
            await refusal.response(scope["path"])(scope, receive, send)
        else:
            await self.app(scope, receive, send)
