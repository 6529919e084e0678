"""How commands reach the user's server, start one, and have it serve a model."""

import json
import os
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

import typer
import urllib3

from hybrid.agents import KEY_VARIABLE
from hybrid.cli import background
from hybrid.cli.options import PlacementOptions
from hybrid.evaluate.client import Client, Reply, lines
from hybrid.front.http.listen import is_loopback
from hybrid.models import lookup
from hybrid.models.address import Address, parse_address
from planner.common.cache import cache_dir, exclusive
from planner.common.console import progress, say
from planner.common.errors import HybridError
from planner.model.facts import name_of, read_model, shards

USUAL_URL = "http://127.0.0.1:8080"
HEALTH_LIMIT_S, POLL_S, JOIN_LIMIT_S = 4, 0.2, 900
Url = Annotated[str, typer.Option(envvar="HYBRID_URL", help="The server.")]
Key = Annotated[str | None, typer.Option(envvar=KEY_VARIABLE, help="The server's key.")]


class Link:
    def __init__(self, url: str, key: str | None) -> None:
        self.client = Client(url, (key and key.strip()) or None)
        self.url, self.key = self.client.url, self.client.key
        try:
            place = urllib3.util.parse_url(self.url)
        except urllib3.exceptions.LocationParseError as error:
            raise HybridError(f"{url!r} is not a server's address.", f"Write it like {USUAL_URL}.") from error
        self._host, self.port = place.host or "", place.port or 80
        self.is_local = is_loopback(self._host) and place.scheme == "http" and not place.path

    def health(self) -> str | None:
        """None if nothing answers there as hybrid does."""
        try:
            answer = urllib3.request("GET", f"{self.url}/health", timeout=HEALTH_LIMIT_S, retries=False)
            return str(answer.json()["status"])
        except urllib3.exceptions.ReadTimeoutError:  # a server takes its port before it plans
            return "loading"
        except (urllib3.exceptions.HTTPError, ValueError, LookupError, TypeError):
            return None

    def require_running(self, remedy: str = "Run `hybrid serve MODEL`, or pass --url.") -> None:
        if not (health := self.health()):
            raise HybridError(f"No server answers at {self.url}.", remedy)
        if health == "loading":
            say(f"Waiting for {self.url} to load its model.")
            self.client.wait_until_ready()

    def ask(self, path: str, body: dict[str, Any] | None = None) -> Reply:
        reply = self.client.call(path, None if body is None else json.dumps(body).encode())
        if reply.status == 401:
            raise HybridError(f"{self.url} refused the key.", f"Pass --api-key, or set {KEY_VARIABLE}.")
        return reply

    def get(self, path: str) -> Any:
        if (reply := self.ask(path)).status != 200:
            raise refusal(reply.status, reply.body)
        return reply.json

    def serving(self, typed: str | None) -> str | None:
        """Gives the name that the model is served under, once it is. None stands for whatever is served."""
        if self.is_local and background.process_at(self.port):
            background.hold(self.port)
        if self.is_local and typed and not self.health():
            self._start(typed)
        self.require_running(
            "Run `hybrid serve MODEL`, or pass --model to have one started."
            if self.is_local
            else "Check --url."
        )
        return typed and (self._name_for(typed) or self._added(typed))

    def _start(self, typed: str) -> None:
        model = _found_here(typed)
        background.hold(self.port)
        with exclusive(cache_dir() / "background" / str(self.port), "starting a server"):
            if not self.health():
                background.add_model(self.port, *model, afresh=True)
                background.start(
                    self._host, self.port, self.key, lambda: self.health() not in (None, "loading")
                )
                say(f"It ends {background.IDLE} after its last use, or with `hybrid stop`.")

    def _name_for(self, typed: str) -> str | None:
        if not (path := Path(typed).expanduser().absolute()).is_file() or not self.is_local:
            reply = self.ask(f"/v1/models/{quote(typed.strip(), safe='')}")
            return str(reply.json["id"]) if reply.status == 200 else None
        for name in self._names():
            if (
                Path(self.get(f"/plan?model={quote(name, safe='')}")["model"]["files"][0]).resolve()
                == shards(path)[0].resolve()
            ):
                return name
        return None

    def _names(self) -> list[str]:
        return [model["id"] for model in self.get("/v1/models")["data"]]

    def _added(self, typed: str) -> str:
        if self.is_local and background.process_at(self.port):
            return self._added_to_ours(typed)
        if not Path(typed).expanduser().exists() and (address := parse_address(typed.strip())):
            return self.pull(address)
        names = ", ".join(self._names()) or "no models"
        raise HybridError(
            f"The server at {self.url} does not have {typed}. It has {names}.",
            "Add it to that server's --models-dir or --config, or give --url a free port for another server.",
        )

    def _added_to_ours(self, typed: str) -> str:
        name, source = _found_here(typed)
        file = lookup.find(source).file
        if served := self._name_for(str(file)):
            return served
        name = source if name.lower() in map(str.lower, self._names()) else name
        background.add_model(self.port, name, source)
        say(f"Waiting for {self.url} to plan {name}.")
        deadline = time.monotonic() + JOIN_LIMIT_S
        while (
            reply := self.ask(f"/v1/models/{quote(name, safe='')}")
        ).status == 404 and time.monotonic() < deadline:
            time.sleep(POLL_S)
        if reply.status != 200:
            raise refusal(reply.status, reply.body)
        return name

    def pull(self, address: Address) -> str:
        """The server takes what it has of that model, and downloads the rest."""
        client = Client(self.url, os.environ.get("HYBRID_ADMIN_KEY", "").strip() or self.key)
        answer = client.open("/api/pull", json.dumps({"model": str(address), "update": False}).encode())
        if answer.status != 200:
            raise refusal(answer.status, answer.read())
        with ExitStack() as bar:
            title = None
            for event in (json.loads(line) for line in lines(answer) if line.strip()):
                if "error" in event:
                    raise HybridError(event["error"])
                if event["status"] == "success":
                    return str(event["model"])
                if event.get("total"):
                    if title != event["status"]:
                        bar.close()
                        update = bar.enter_context(progress(title := event["status"]))
                    update(event["completed"] / event["total"])
        raise HybridError(f"{self.url} has ended before {address} was served.")


def _found_here(typed: str) -> tuple[str, str]:
    """Its name, and a MODEL that means it in any folder. It is downloaded here, where the progress shows."""
    file = lookup.find(typed, pick=PlacementOptions().pick).file
    read_model(file)
    place = Path(typed.strip()).expanduser()
    is_path = place.exists() or place.with_name(place.name.partition(":")[0] or place.name).exists()
    return name_of(file), str(place.absolute()) if is_path else typed.strip()


def refusal(status: int, body: bytes) -> HybridError:
    with suppress(ValueError, LookupError, TypeError):
        error = json.loads(body)["error"]
        return HybridError(error if isinstance(error, str) else error["message"])
    return HybridError(f"The server has answered with status {status}.")
