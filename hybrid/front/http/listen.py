"""Where the server listens."""

import errno
import ipaddress
import re
import socket
from contextlib import suppress

from planner.common.errors import HybridError

BACKLOG = 1024


def listen(host: str, port: int, if_public: HybridError | None, family: int = 0) -> socket.socket:
    """Raises `if_public` for an address beyond loopback."""
    try:
        family, *_, address = socket.getaddrinfo(host.strip("[]"), port, family, socket.SOCK_STREAM)[0]
        if if_public and not ipaddress.ip_address(address[0]).is_loopback:
            raise if_public
        return socket.create_server(address, family=family, backlog=BACKLOG)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise HybridError(
                f"Port {port} is in use on {host}.",
                "Stop what uses it, or pass --port. `hybrid stop` ends a server that `run` has started.",
            ) from error
        raise HybridError(f"Cannot listen on {host}:{port}: {error.strerror}.") from error


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    return host.lower() == "localhost"


def url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def origin(given: str) -> str:
    """As a browser spells it in the Origin header."""
    text = given.strip().lower().removesuffix("/")
    if not (parts := re.fullmatch(r"([a-z][a-z0-9+.-]*)://(\[[0-9a-f:.]+\]|[a-z0-9._-]+)(:\d+)?", text)):
        raise HybridError(
            f"{given!r} is not an origin.",
            "--allow-origin takes a scheme and a host, with no path or wildcard, such as http://localhost:3000.",
        )
    is_default = (parts[1], parts[3]) in (("http", ":80"), ("https", ":443"))
    return text.removesuffix(parts[3]) if is_default else text
