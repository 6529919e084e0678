"""`hybrid serve`"""

from pathlib import Path
from typing import Annotated

import typer

from backends import worker
from backends.console import say
from backends.holdings import Holdings
from backends.site import open_site
from hybrid import listen, report
from hybrid.cli.placement import Wishes, with_wishes
from hybrid.planning import plan_from, plan_here
from planner.errors import HybridError
from planner.files import read_text


@with_wishes
def serve(
    wishes: Wishes,
    plan_file: Annotated[
        Path | None, typer.Option("--plan", help="Run a plan saved by `hybrid plan -o`.")
    ] = None,
    host: Annotated[str, typer.Option(help="Address to listen on.")] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="Port to listen on; 0 takes a free one.")
    ] = 8080,
    api_key: Annotated[str | None, typer.Option(envvar="HYBRID_API_KEY", help="Require this key.")] = None,
    api_key_file: Annotated[Path | None, typer.Option(help="Require one of the keys in this file.")] = None,
    allow_unauthenticated: Annotated[
        bool, typer.Option("--allow-unauthenticated", help="Listen beyond loopback without a key.")
    ] = False,
    alias: Annotated[str | None, typer.Option(help="The model's name in the API.")] = None,
    chat_template: Annotated[
        str | None, typer.Option(metavar="FILE|chatml", help="A Jinja template.")
    ] = None,
    verbose: Annotated[bool, typer.Option("--verbose", help="Show the engine's log.")] = False,
) -> None:
    """Serve a model over the OpenAI and Anthropic APIs."""
    if plan_file and wishes != Wishes(wishes.model):
        raise HybridError(
            "--plan gives the whole placement, so it takes neither --auto nor placement options."
        )
    keys = listen.read_keys(api_key, api_key_file)
    template = _template(chat_template)
    listener = listen.listen(host, port, may_be_public=bool(keys) or allow_unauthenticated)
    model, request = wishes.load()
    plan, runtime = plan_from(plan_file, model) if plan_file else plan_here(model, request)
    say("\n".join(report.machine_lines(runtime.machine)))
    if not (model.has_chat_template or model.embeds or template):
        say(f"{model.name} has no chat template, so chat routes assume ChatML. Pass --chat-template FILE.")
    options = worker.Options(alias or model.name, template, verbose)
    with open_site(plan, runtime) as site, worker.start(site, options) as running:
        # Imported only now, so that it happens while the model loads.
        from hybrid.front import server
        from hybrid.front.app import Service

        holdings = Holdings(running, runtime.machine)

        def announce() -> None:
            holdings.ask_drivers()
            say("\n".join(report.plan_lines(holdings.plan())))
            say(f"Serving {options.alias} at {listen.url(listener)}/v1")

        service = Service(
            options.alias, running.socket, holdings.plan, plan.context, not model.embeds, plan.embeddings
        )
        server.run(listener, running, service, keys, server.Hooks(announce, holdings.save_routing))


def _template(given: str | None) -> str | None:
    if given is None or given.lower() == "chatml":
        return given and given.lower()
    template = read_text(Path(given).expanduser())
    if "{{" not in template:
        raise HybridError(f"{given} is not a Jinja chat template: it has no {{{{ expression }}}}.")
    return template
