"""`hybrid plan`"""

from collections.abc import Iterator
from dataclasses import replace
from json import dumps
from pathlib import Path
from typing import Annotated

import typer

from hybrid.cli.machine_option import OtherMachine, described_machine
from hybrid.cli.model_list import model_list_of, with_unread
from hybrid.cli.options import Json, PlacementOptions, with_option_groups
from hybrid.cli.serve_options import Config, Models, ModelsDir
from hybrid.models import lookup
from hybrid.models.address import Address, parse_address
from hybrid.models.found import Found
from hybrid.planning import report
from hybrid.planning.joint import estimate_jointly, plan_alone, plan_jointly
from hybrid.planning.tables import Table
from planner.common.console import say
from planner.common.errors import HybridError
from planner.common.files import write_whole
from planner.hardware.machine import Machine
from planner.plan.record import Plan
from planner.search.choose import Planner
from planner.search.replicas import best_plan


@with_option_groups
def plan(
    context: typer.Context,
    *,
    models: Models = None,
    config: Config = None,
    models_dir: ModelsDir = None,
    options: PlacementOptions,
    machine: OtherMachine = None,
    tune: Annotated[
        bool, typer.Option("--tune", help="Run the best few plans, and remember the winner.")
    ] = False,
    compare: Annotated[
        bool, typer.Option("--compare", help="Compare a repository's quantisations, even if one is here.")
    ] = False,
    json: Json = False,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Save the plan, for serve --plan.")
    ] = None,
) -> None:
    """Show how models would be placed, how fast they would be, and why."""
    listed = model_list_of(context, models or (), config, options)
    if not listed.entries:
        folders = " or ".join(map(str, listed.shared.get("models_dir", ())))
        cause = f"{folders} has no GGUF model." if folders else "MODEL is missing."
        raise HybridError(cause, "Give a GGUF file, a folder, or a Hugging Face OWNER/NAME[:QUANT].")
    if len(listed.entries) > 1 and (tune or output):
        raise HybridError("--tune and --output are for one model.")
    if machine and tune:
        raise HybridError("--tune runs plans, so it cannot be used with --machine.")
    if machine and any(entry.placement.workers for entry in listed.entries):
        raise HybridError("--machine gives all the devices, so it cannot be used with --workers.")
    if output and not output.absolute().parent.is_dir():
        raise HybridError(f"There is no folder {output.parent} to save the plan in.")
    if output and output.exists() and (not output.is_file() or output.suffix.lower() in (".gguf", ".toml")):
        raise HybridError(
            f"{output} is not a plan, and is left as it is.", "Give -o a name such as plan.json."
        )
    described = described_machine(machine)
    entry = listed.entries[0]
    if (
        len(listed.entries) == 1
        and entry.placement.model
        and not (entry.found or tune or output or entry.placement.needs_files)
    ):
        typed = entry.placement.model
        entry.placement.request()  # a mistake in the options should not have to wait for a conversion
        if isinstance(place := (compare and parse_address(typed.strip())) or lookup.find_here(typed), Found):
            listed = replace(listed, entries=[replace(entry, found=place)])
        elif _previewed(place, entry.placement, described, compare, json):
            return
    if compare:
        raise HybridError("--compare is for one repository of GGUF files, given as OWNER/NAME.")
    read, unread = listed.read()
    wanted = [each for _, each in read]
    if len(listed.entries) > 1:
        joint = (
            estimate_jointly(wanted, listed.caps, described)
            if described
            else plan_jointly(wanted, listed.caps, to_run=False)[0]
        )
        joint = with_unread(joint, unread)
        print(joint.model_dump_json(indent=2) if json else "\n".join(report.joint_lines(joint)))
        return
    if described:
        chosen = best_plan(Planner(described, wanted[0].model, wanted[0].request))
    else:
        chosen, _ = plan_alone(wanted[0], tune, to_run=False)
    if output:
        write_whole(output, f"{chosen.model_dump_json(indent=2)}\n")
    _show(chosen, json)


def _previewed(
    address: Address, options: PlacementOptions, described: Machine | None, compare: bool, json: bool
) -> bool:
    """False for a model that has to be converted first."""
    from hybrid.cli.before_download import Preview  # huggingface_hub is slow to import

    preview = Preview(address, options, described)
    if not (preview.offers.names or compare):
        say(f"{address} has no GGUF of that kind, so it is downloaded and converted to be planned.")
        return False
    if compare or (len(preview.offers.names) > 1 and not json):
        table = preview.table()
        print(dumps(table.record(), indent=2) if json else "\n".join((*table.lines(), *_advice(table))))
    else:
        _show(preview.plan(), json)
    return True


def _advice(table: Table) -> Iterator[str]:
    yield f"* is the best that fits: hybrid serve {table.best.name}" if table.best else "None fits in memory."
    if table.default and table.default is not table.best:
        yield f"With no quantisation named, `serve` and `pull` take {table.default.name}."


def _show(chosen: Plan, json: bool) -> None:
    lines = (*report.plan_lines(chosen), *report.reason_lines(chosen))
    print(chosen.model_dump_json(indent=2) if json else "\n".join(lines))
