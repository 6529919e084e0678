"""The `hybrid` command."""

import importlib.metadata
import shlex
import signal
import sys
from typing import Annotated

import typer

from hybrid.cli import (
    accuracy,
    cache,
    cert,
    devices,
    doctor,
    engine,
    examine,
    image,
    launch,
    models,
    plan,
    ps,
    run,
    serve,
    service,
    worker,
)
from planner.common.console import say
from planner.common.errors import HybridError

KEY_OPTIONS = ("--api-key", "--admin-key")

app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)
for command in (
    serve.serve,
    run.run,
    launch.launch,
    ps.ps,
    ps.stop,
    plan.plan,
    devices.devices,
    doctor.doctor,
    worker.worker,
    examine.e2e,
    examine.bench,
    cert.certify,
):
    app.command()(command)
app.command("eval")(accuracy.evaluate)
app.add_typer(models.app, name="models")
app.add_typer(cert.app, name="cert")
app.add_typer(image.app, name="image")
app.add_typer(engine.app, name="engine")
app.add_typer(cache.app, name="cache")
app.add_typer(service.app, name="service")


def _point_from(name: str, ours: str) -> None:
    """For a command of Ollama's."""

    @app.command(
        name, hidden=True, context_settings={"allow_extra_args": True, "ignore_unknown_options": True}
    )
    def pointer(context: typer.Context) -> None:
        raise HybridError(
            f"There is no `hybrid {name}`.", f"Run `{shlex.join(['hybrid', *ours.split(), *context.args])}`."
        )


for theirs, ours in {
    "pull": "models pull",
    "list": "models list",
    "ls": "models list",
    "rm": "models rm",
}.items():
    _point_from(theirs, ours)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(importlib.metadata.version("hybrid"))
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Serve a GGUF model on any mix of CPUs and NVIDIA, AMD and Intel GPUs."""


def _hide_key() -> None:
    """Every user of the machine can read a process's arguments."""
    words = sys.orig_argv
    hidden = [
        "***" if before in KEY_OPTIONS else f"{option}=***" if equals and option in KEY_OPTIONS else word
        for before, word in zip(["", *words], words, strict=False)
        for option, equals, _ in [word.partition("=")]
    ]
    if hidden != words:
        from setproctitle import setproctitle

        setproctitle(" ".join(hidden))


def main() -> None:
    _hide_key()
    # Leaving by an exception stops the children and removes the scratch folders on the way out.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        app(prog_name="hybrid")
    except HybridError as error:
        say(f"error: {error}")
        sys.exit(1)
    except OSError as error:  # a full disk, a read-only cache, a file that may not be read
        say(f"error: {error.strerror}: {error.filename}" if error.filename else f"error: {error}")
        sys.exit(1)
