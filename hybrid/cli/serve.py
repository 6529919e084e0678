"""`hybrid serve`"""

import shlex
import socket
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from backends.engine.runtime import Runtime, compiling_meanwhile
from hybrid.cli.deployment import Deployment
from hybrid.cli.model_list import Entry, ModelList, model_list_of, with_unread
from hybrid.cli.options import PlacementOptions, entries, with_option_groups
from hybrid.cli.serve_options import (
    Config,
    ModelOptions,
    Models,
    ModelsDir,
    RequestOptions,
    ServerOptions,
    origins,
)
from hybrid.front.http import listen
from hybrid.front.http.keys import read_keys
from hybrid.planning import report
from hybrid.planning.joint import joint_of_one, plan_alone, plan_jointly
from planner.common.console import say
from planner.common.errors import HybridError
from planner.common.units import parse_duration
from planner.plan.joint import JointPlan


@with_option_groups
def serve(
    context: typer.Context,
    *,
    models: Models = None,
    config: Config = None,
    models_dir: ModelsDir = None,
    placement: PlacementOptions,
    server: ServerOptions,
    serving: ModelOptions,
    requests: RequestOptions,
    as_elsewhere: Annotated[str | None, typer.Option("-m", "--model", "-hf", hidden=True)] = None,
) -> None:
    """Serve models over the OpenAI, Anthropic and Ollama APIs."""
    if as_elsewhere:
        raise HybridError(
            "The model takes no option here.", f"Run `hybrid serve {shlex.quote(as_elsewhere)}`."
        )
    groups = (placement, server, serving, requests)
    list_again = partial(model_list_of, context, models or (), config, *groups)
    server = (listed := list_again(by_default=True)).server
    list_again = partial(list_again, by_default=listed.has_downloads)  # not once the last table is deleted
    admins, keys = read_keys(server.admin_key, None), read_keys(server.api_key, server.api_key_file)
    parse_duration(server.exit_when_idle or "0")
    allowed_origins = origins(server.allow_origin)
    for entry in listed.entries:  # a mistake in these should not have to wait for a download
        Deployment.check(entry.serving)
    exposure = HybridError(
        f"On {server.host}, anyone who can reach this machine could use the model.",
        "Set --api-key or HYBRID_API_KEY, or pass --allow-unauthenticated if the network is trusted.",
    )
    listener = listen.listen(
        server.host, server.port, None if keys or server.allow_unauthenticated else exposure
    )
    joint, runtime, members = _planned(listed)
    deployments = [deployment for *_, deployment in members if deployment]
    with ExitStack() as stack:
        for deployment in deployments:
            stack.callback(deployment.stop)
        if len(joint.models) == 1:
            deployments[0].start_early()
        # Imported only now, so that it happens while the only model loads.
        from hybrid.cli.roster import Member, Roster
        from hybrid.front.http.access import Access
        from hybrid.front.http.server import run
        from hybrid.front.http.views import Views
        from hybrid.front.scheduling.catalogue import Catalogue

        catalogue = Catalogue(joint, [each.registration() for each in deployments], server.default_model)
        port = listener.getsockname()[1]
        roster = Roster(catalogue, runtime, [Member(*each) for each in members], listed, list_again, port)
        stack.callback(roster.stop)
        for deployment in deployments:
            deployment.retime_unless(catalogue.working)

        def announce() -> None:
            plan, url = Views(catalogue).plan(), listen.url(listener)
            lines = report.joint_lines(plan) if isinstance(plan, JointPlan) else report.plan_lines(plan)
            say("\n".join(lines) if members else f"Add a model at {url}, or with `hybrid models pull`.")
            say(
                f"Serving {', '.join(each.name for each in catalogue.services) or 'no model yet'} at {url}/v1"
            )

        names = entries(",".join([server.host, socket.gethostname(), *(server.allow_host or ())]))
        access = Access(admins | keys if keys else {}, names, allowed_origins, next(iter(admins), None))
        run(listener, catalogue, access, roster, announce)


def _planned(listed: ModelList) -> tuple[JointPlan, Runtime, list[tuple[Entry, str, Deployment | None]]]:
    """With each listed model's name, and what serves it."""
    is_here = all(each.found or Path(each.placement.model).expanduser().is_file() for each in listed.entries)
    with nullcontext() if is_here else compiling_meanwhile():
        read, unread = listed.read()
    several = len(listed.entries) != 1
    if several:
        joint, runtime, shares = plan_jointly([wanted for _, wanted in read], listed.caps)
        joint = with_unread(joint, unread)
    else:
        ((_, wanted),) = read
        plan, runtime = plan_alone(wanted)
        joint, shares = joint_of_one(wanted, plan, runtime, listed.caps), {wanted.name: runtime}
    say("\n".join(report.machine_lines(runtime.machine)))
    parts, failed, opened = {part.name: part for part in joint.models}, {x.name for x in unread}, iter(read)
    members: list[tuple[Entry, str, Deployment | None]] = []
    for each in listed.entries:
        if each.first_name in failed:
            members.append((each, each.first_name, None))
            continue
        entry, wanted = next(opened)
        part = parts[wanted.name]
        deployment = Deployment(entry, wanted, part, shares[part.name], several) if part.plan else None
        members.append((each, part.name, deployment))
    return joint, runtime, members
