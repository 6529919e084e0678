"""`--machine`"""

from pathlib import Path
from typing import Annotated

import typer

from hybrid.planning import report
from planner.common.console import say
from planner.hardware.machine import Machine
from planner.hardware.machine_file import machine_from

OtherMachine = Annotated[
    str | None,
    typer.Option(
        metavar="FILE|WORDS", help="For another machine, such as 'rtx-3090 + ryzen 7950x + 128GiB'."
    ),
]


def described_machine(given: str | None) -> Machine | None:
    if not given:
        return None
    machine = machine_from(given)
    if not Path(given).expanduser().is_file():  # it may rest on assumptions
        say("\n".join(report.machine_lines(machine)))
    return machine
