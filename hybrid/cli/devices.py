"""`hybrid devices`"""

from backends.calibration import with_measured
from backends.engine.select import select
from hybrid import report
from hybrid.cli.placement import Json
from planner.detect import detect


def devices(json: Json = False) -> None:
    """List the CPUs and GPUs, and say why any card cannot be used."""
    selection = select(detect())
    machine = with_measured(selection)
    if json:
        print(machine.model_dump_json(indent=2))
    else:
        print(*report.machine_lines(machine), *report.problems(machine), *selection.notes, sep="\n")
