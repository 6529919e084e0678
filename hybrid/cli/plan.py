"""`hybrid plan`"""

from pathlib import Path
from typing import Annotated

import typer

from hybrid import report
from hybrid.cli.placement import Json, Wishes, with_wishes
from hybrid.planning import plan_here
from planner.choose import Planner
from planner.errors import HybridError
from planner.files import write_whole
from planner.machine_file import read_machine
from planner.replicas import best_plan


@with_wishes
def plan(
    wishes: Wishes,
    machine: Annotated[Path | None, typer.Option(help="Plan for the machine in this file.")] = None,
    tune: Annotated[
        bool, typer.Option("--tune", help="Run the best few plans, and remember the winner.")
    ] = False,
    json: Json = False,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Save the plan, for serve --plan.")
    ] = None,
) -> None:
    """Show how a model would be placed, how fast it would be, and why."""
    if machine and tune:
        raise HybridError("--tune runs plans, so it cannot be used with --machine.")
    if machine and wishes.workers:
        raise HybridError("--machine gives all the devices, so it cannot be used with --workers.")
    if output and not output.absolute().parent.is_dir():
        raise HybridError(f"There is no folder {output.parent} to save the plan in.")
    if output and output.exists() and (not output.is_file() or output.suffix.lower() in (".gguf", ".toml")):
        raise HybridError(
            f"{output} is not a plan, and is left as it is.", "Give -o a name such as plan.json."
        )
    if machine:
        chosen = best_plan(Planner(read_machine(machine), *wishes.load()))
    else:
        chosen, _ = plan_here(*wishes.load(), tune)
    record = chosen.model_dump_json(indent=2)
    if output:
        write_whole(output, f"{record}\n")
    print(record if json else "\n".join((*report.plan_lines(chosen), *report.reason_lines(chosen))))
