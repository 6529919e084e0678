"""`hybrid ps` and `hybrid stop`"""

from json import dumps
from typing import Any
from urllib.parse import quote

from hybrid.cli import background
from hybrid.cli.options import Json
from hybrid.cli.server_link import USUAL_URL, Key, Link, Url
from hybrid.planning.tables import aligned
from planner.common.errors import HybridError
from planner.common.units import format_size
from planner.plan.record import Plan
from planner.search.words import placement_words

COLUMNS = ("Model", "State", "Memory", "Placement", "Context", "Running", "Waiting")


def ps(url: Url = USUAL_URL, api_key: Key = None, json: Json = False) -> None:
    """Show a running server's models: which are loaded, and how busy."""
    link = Link(url, api_key)
    link.require_running()
    status, states = (
        link.get("/status"),
        {each["id"]: each["state"] for each in link.get("/v1/models")["data"]},
    )
    models = [
        _facts(link, each, states[each["model"]])
        for each in status.get("models", [status])
        if each["model"] in states
    ]
    absent = status.get("not_served", [])
    if json:
        return print(dumps({"schema": 1, "models": models, "not_served": absent}, indent=2))
    rows = [
        [x["model"], x["state"], format_size(x["memory_bytes"]) if x["memory_bytes"] else "", x["placement"]]
        + [f"{x[name]:,}" for name in ("context", "running", "waiting")]
        for x in models
    ]
    rows += [[each["model"], f"not served: {each['reason'].splitlines()[0]}"] for each in absent]
    return print(*aligned([COLUMNS, *rows], to_the_right=(2, 4, 5, 6)), sep="\n")


def _facts(link: Link, status: dict[str, Any], state: str) -> dict[str, Any]:
    plan = Plan.model_validate(link.get(f"/plan?model={quote(status['model'], safe='')}"))
    memory = sum(device.held_bytes or device.bytes for copy in plan.copies for device in copy.devices)
    return {
        "model": status["model"],
        "state": state,
        "memory_bytes": memory if state == "loaded" else 0,
        "placement": placement_words(plan),
        "context": plan.context,
        "running": status["running"],
        "waiting": status["waiting"],
    }


def stop(url: Url = USUAL_URL) -> None:
    """End the server that `run` or `launch` has started."""
    link = Link(url, None)
    if not (link.is_local and background.stop(link.port)):
        raise HybridError(
            f"`run` and `launch` have no server at {link.url}.", "End any other where it was started."
        )
    print(f"The server at {link.url} has ended.")
