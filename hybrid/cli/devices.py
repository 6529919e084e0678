"""`hybrid devices`"""

from backends.calibration import with_measured
from backends.engine.select import select
from backends.remote.client import devices_at
from hybrid import report
from hybrid.cli.placement import Json, Workers, addresses
from planner.detect import detect


def devices(json: Json = False, workers: Workers = "") -> None:
    """List the CPUs and GPUs, and say why any card cannot be used."""
    selection = select(detect())
    machine = with_measured(selection)
    remote = (device for address in addresses(workers) for device in devices_at(address))
    machine = machine.but(devices=(*machine.devices, *remote))
    if json:
        print(machine.model_dump_json(indent=2))
    else:
        print(*report.machine_lines(machine), *report.problems(machine), *selection.notes, sep="\n")
