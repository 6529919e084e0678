"""`hybrid launch`"""

import os
import shlex
import shutil
import signal
from contextlib import suppress
from typing import Annotated

import typer

from hybrid.agents import AGENTS, KEY_VARIABLE, NO_KEY, Settings, Target
from hybrid.cli.server_link import USUAL_URL, Key, Link, Url
from hybrid.evaluate.client import Client
from planner.common.console import say
from planner.common.errors import HybridError


def launch(
    name: Annotated[str, typer.Argument(metavar="|".join(AGENTS), help="The agent.")],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[-- ARGS]", help="For the agent itself.")
    ] = None,
    url: Url = USUAL_URL,
    api_key: Key = None,
    model: Annotated[
        str | None, typer.Option(help="A served model's name, or any MODEL. Default: the first that chats.")
    ] = None,
    show: Annotated[bool, typer.Option("--print", help="Show the settings, and start nothing.")] = False,
) -> None:
    """Start a coding agent against a server. With --model, it starts that too if none is running."""
    if not (agent := AGENTS.get(name := name.lower())):
        raise HybridError(f"There is no agent {name!r}.", f"Choose one of {', '.join(AGENTS)}.")
    if not (program := shutil.which(name) or show * name):
        raise HybridError(f"{name} is not on the PATH.", f"Install it: npm install --global {agent.package}")
    link = Link(url, api_key)
    if show:
        link.require_running()
    target = _target(link, model if show else link.serving(model))
    if _lacks_tools(link, target.model):
        say(f"The chat template of {target.model} has no tools, so {name} cannot read, edit or run anything.")
    if target.context < agent.smallest_context:
        say(
            f"The server's context of {target.context:,} tokens is small for {name}, which will compact its "
            f"history often. Serve with --ctx {agent.smallest_context} or more."
        )
    settings = agent.settings(target, os.environ)
    command = [name, *settings.arguments, *(arguments or ())]
    if show:
        print(_as_shell(settings, command, bool(target.key)))
        return
    _announce(target, name)
    inherited = {variable: value for variable, value in os.environ.items() if variable not in settings.unset}
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the agent's commands would too
    os.execve(program, command, {**inherited, **settings.env, settings.key_variable: target.key or NO_KEY})


def _target(link: Link, model: str | None) -> Target:
    client = Client(link.url, link.key, model)
    if not client.context:
        raise HybridError(f"{client.url} does not state its context.", "Give the address of a hybrid server.")
    listed = link.get("/v1/models")["data"]
    chatting = {
        each["id"]: each["max_model_len"] for each in listed if "generation" in each.get("abilities", ())
    }
    return Target(client.url, client.model, client.context, link.key, chatting)


def _lacks_tools(link: Link, model: str) -> bool:
    reply = link.ask("/api/show", {"model": model})
    return reply.status == 200 and "tools" not in reply.json.get("capabilities", ["tools"])


def _announce(target: Target, name: str) -> None:
    """The server then reads the agent's instructions, while its user types."""
    with suppress(HybridError):  # the agent's own first request will say what is wrong
        Client(target.url, target.key, target.model).call("/expect", {"agent": name})


def _as_shell(settings: Settings, command: list[str], has_key: bool) -> str:
    """One command that does the same. It names the key's variable, and does not show the key."""
    key = f'"${KEY_VARIABLE}"' if has_key else NO_KEY
    lines = [
        shlex.join(["env", *(word for variable in settings.unset for word in ("-u", variable))]),
        *(f"{variable}={shlex.quote(value)}" for variable, value in settings.env.items()),
        f"{settings.key_variable}={key}",
        shlex.join(command),
    ]
    return " \\\n  ".join(lines)
