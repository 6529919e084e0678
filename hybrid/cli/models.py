"""`hybrid models`"""

from json import dumps
from typing import Annotated

import typer

from hybrid.cli.machine_option import OtherMachine, described_machine
from hybrid.cli.options import Json, PlacementOptions, option
from hybrid.cli.server_link import USUAL_URL, Key, Link, Url
from hybrid.models import lookup, stored
from hybrid.models.address import parse_address
from hybrid.planning import choosing
from hybrid.planning.recommending import recommended
from hybrid.planning.steps import prepared
from planner.common.console import say
from planner.common.errors import HybridError
from planner.common.units import format_size
from planner.model.facts import read_model

app = typer.Typer(
    help="Choose, download, list and delete models.", no_args_is_help=True, rich_markup_mode=None
)
Names = Annotated[list[str], typer.Argument(metavar="OWNER/NAME[:QUANT]...", help="Models on Hugging Face.")]


@app.command("list")
def list_models(json: Json = False) -> None:
    """Show the models in hybrid's cache, and those that other programs have downloaded."""
    found, total = list(stored.listing()), stored.cache_bytes()
    if json:
        models = [each.model_dump(mode="json") for each in found]
        return print(dumps({"schema": 1, "models": models, "cache_bytes": total}, indent=2))
    for each in found:
        name = each.name if each.whole else f"{each.name} (in part)"
        print(f"{format_size(each.size_bytes):>10}  {each.program:<12}  {name}")
    return print(f"hybrid's cache has {format_size(total)} of models, with projectors and unconverted files.")


@app.command()
def recommend(
    workload: Annotated[
        str, option("What to be fastest at.", metavar="agent|chat|batch|PROMPT,OUTPUT,USERS")
    ] = "agent",
    machine: OtherMachine = None,
    json: Json = False,
) -> None:
    """Rank current open models by whether they fit, and by how long a turn would take."""
    request = PlacementOptions(workload=workload).request()
    if described := described_machine(machine):
        table = recommended(described, request)
    else:
        here = choosing.this_machine()
        table = recommended(here.machine, request, prepared(here.machine, ()) if here.engine.built else None)
        if not here.engine.built:
            say("After `hybrid engine build`, this machine is timed for these figures.")
    if json:
        return print(dumps(table.record(), indent=2))
    print(*table.lines(), "The order says nothing of how good their answers are.", sep="\n")
    return print(
        "`hybrid plan OWNER/NAME` compares all of a model's quantisations, and `hybrid run` starts one."
    )


@app.command()
def pull(names: Names, url: Url = USUAL_URL, api_key: Key = None) -> None:
    """Download a model, or the newest revision of one that is here. It joins a running server."""
    addresses = {name: parse_address(name.strip()) for name in names}
    if unknown := [name for name, address in addresses.items() if not address]:
        raise HybridError(f"{unknown[0]!r} is not a model on Hugging Face.", "Give OWNER/NAME[:QUANT].")
    link = Link(url, api_key)
    for address in filter(None, addresses.values()):
        found = lookup.pull(address, newest=True, pick=PlacementOptions().pick)
        found.own_projector(model := read_model(found.file))
        print(f"{address} ({format_size(model.size_bytes)}) is in {found.file}", flush=True)
        if link.is_local and link.health() not in (None, "loading"):
            try:
                say(f"{link.url} serves it as {link.pull(address)}.")
            except HybridError as error:
                say(f"It has not joined the server at {link.url}. {error}")


@app.command()
def rm(names: Names) -> None:
    """Delete a model from hybrid's cache. Without a :QUANT, all of that repository goes."""
    for name in names:
        print(f"Deleted {name}, which frees {format_size(stored.remove(name))}.")
