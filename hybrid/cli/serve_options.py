"""The options of `hybrid serve` besides the placement: of the server, of a model, and of its requests."""

import json
import math
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from hybrid.cli import cache
from hybrid.cli.options import entries, option
from hybrid.cli.reading import Reading
from hybrid.front.conversation.defaults import Defaults
from hybrid.front.http.listen import origin
from planner.common.errors import HybridError
from planner.common.files import read_text
from planner.common.units import parse_duration

Models = Annotated[
    list[str] | None,
    typer.Argument(metavar="[MODEL]...", help="GGUF files, folders, or Hugging Face OWNER/NAME[:QUANT]."),
]
Config = Annotated[Path | None, option("Take models and options from this TOML file.", metavar="FILE")]
ModelsDir = Annotated[
    list[Path] | None,
    option("Add every GGUF model in a folder. Repeatable.", metavar="DIR"),
    Reading(form="path"),
]


def template_argument(given: str) -> tuple[str, Any]:
    """A value that is not JSON is a string."""
    name, equals, value = given.partition("=")
    if not (equals and name.strip().isidentifier()):
        raise HybridError(
            f"{given!r} is not NAME=VALUE.", "Write it like --template-arg preserve_thinking=true."
        )
    try:
        return name.strip(), json.loads(value)
    except ValueError:
        return name.strip(), value


def origins(given: list[str] | None) -> list[str]:
    return [origin(each) for listing in given or () for each in entries(listing)]


@dataclass(frozen=True)
class ServerOptions:
    host: Annotated[str, option("Address to listen on.", envvar="HYBRID_LISTEN_HOST")] = "127.0.0.1"
    port: Annotated[
        int, option("Port to listen on; 0 takes a free one.", min=0, max=65535, envvar="HYBRID_LISTEN_PORT")
    ] = 8080
    api_key: Annotated[str | None, option("Require this key.", envvar="HYBRID_API_KEY")] = None
    api_key_file: Annotated[
        Path | None, option("Require one of the keys in this file."), Reading(form="path")
    ] = None
    admin_key: Annotated[
        str | None, option("The one key that may add and delete models.", envvar="HYBRID_ADMIN_KEY")
    ] = None
    allow_unauthenticated: Annotated[
        bool, typer.Option("--allow-unauthenticated", help="Listen beyond loopback without a key.")
    ] = False
    allow_host: Annotated[
        list[str] | None, option("Without a key, also answer to this name. Repeatable.", metavar="NAME")
    ] = None
    allow_origin: Annotated[
        list[str] | None,
        option("Let this origin's pages call from a browser. Repeatable.", metavar="ORIGIN"),
        Reading(origins),
    ] = None
    default_model: Annotated[
        str | None, option("Of several models, the one for requests that name none of them.", metavar="NAME")
    ] = None
    downloads: Annotated[
        bool | None, option("Serve all that hybrid has downloaded. Default: if no other model is given.")
    ] = None
    exit_when_idle: Annotated[
        str | None,
        option(
            "End after this long without a request, unless `run` or `launch` is open.", metavar="DURATION"
        ),
        Reading(parse_duration),
    ] = None


@dataclass(frozen=True)
class ModelOptions:
    plan_file: Annotated[
        Path | None,
        typer.Option("--plan", help="Run a plan saved by `hybrid plan -o`."),
        Reading(form="path"),
    ] = None
    alias: Annotated[str | None, option("The model's name in the API.")] = None
    chat_template: Annotated[
        str | None, option("A Jinja template.", metavar="FILE|chatml"), Reading(form="name or path")
    ] = None
    idle_unload: Annotated[
        str | None,
        option("Free a model's memory after this long without a request.", metavar="DURATION"),
        Reading(parse_duration),
    ] = None
    keep_loaded: Annotated[
        bool, typer.Option("--keep-loaded", help="Never unload it, for another model or when idle.")
    ] = False
    max_queue: Annotated[int, option("Requests that may wait for a slot. More get 429.", min=0)] = 256
    exit_if_degraded: Annotated[
        bool, typer.Option("--exit-if-degraded", help="Exit when a device is lost, and do not plan again.")
    ] = False
    disk_cache: cache.Size = None
    disk_cache_dir: cache.Folder = None
    verbose: Annotated[bool, typer.Option("--verbose", help="Show the engine's log.")] = False

    def idle_s(self) -> float | None:
        return (parse_duration(self.idle_unload) or None) if self.idle_unload else None

    def template(self) -> str | None:
        given = self.chat_template
        if given is None or given.lower() == "chatml":
            return given and given.lower()
        template = read_text(Path(given).expanduser())
        if "{{" not in template:
            raise HybridError(f"{given} is not a Jinja chat template: it has no {{{{ expression }}}}.")
        return template


def _sampling(what: str, low: float, high: float | None = None) -> Any:
    return option(f"{what}, for requests that give none.", min=low, max=high)


@dataclass(frozen=True)
class RequestOptions:
    """The numbers have the engine's names."""

    temperature: Annotated[float | None, _sampling("The temperature", 0)] = None
    top_k: Annotated[int | None, _sampling("Top-k", 0)] = None
    top_p: Annotated[float | None, _sampling("Top-p", 0, 1)] = None
    min_p: Annotated[float | None, _sampling("Min-p", 0, 1)] = None
    repeat_penalty: Annotated[float | None, _sampling("The repetition penalty", 0)] = None
    presence_penalty: Annotated[float | None, _sampling("The presence penalty", -2, 2)] = None
    frequency_penalty: Annotated[float | None, _sampling("The frequency penalty", -2, 2)] = None
    seed: Annotated[int | None, _sampling("The seed", 0, 2**32 - 2)] = None
    thinking: Annotated[bool | None, option("Whether the model reasons, unless a request says.")] = None
    effort: Annotated[
        Literal["minimal", "low", "medium", "high", "xhigh", "max"] | None,
        option("How much it reasons, unless a request says."),
    ] = None
    template_arg: Annotated[
        list[str] | None,
        option("A variable for the chat template. Repeatable.", metavar="NAME=VALUE"),
        Reading(lambda given: dict(map(template_argument, given))),
    ] = None

    def defaults(self) -> Defaults:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        sampling = {name: value for name, value in values.items() if type(value) in (int, float)}
        if bad := [name for name, value in sampling.items() if not math.isfinite(value)]:
            raise HybridError(f"--{bad[0].replace('_', '-')} is not a finite number.")
        variables = dict(map(template_argument, self.template_arg or ()))
        thinking = variables.pop("enable_thinking", None) if self.thinking is None else self.thinking
        if not isinstance(thinking, bool | None):
            raise HybridError("enable_thinking is true or false.", "Use --thinking or --no-thinking.")
        return Defaults(sampling, variables, thinking, self.effort or variables.pop("reasoning_effort", None))
