"""Sets the stage for an engine program to run a plan: its folder, environment and device names."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from backends import arguments, probe
from backends.engine.build import Engine
from backends.runtime import Runtime
from planner.plan import HOST, Plan, Usage


@dataclass(frozen=True)
class Site:
    plan: Plan
    engine: Engine
    folder: Path
    """Private to this user. Run programs in it, since the engine loads modules from its working folder."""
    env: Mapping[str, str]
    names: Mapping[str, str]
    placement_arguments: list[str]

    @property
    def server_arguments(self) -> list[str]:
        return self.placement_arguments + arguments.server_arguments(self.plan, self.names)


@contextmanager
def open_site(plan: Plan, runtime: Runtime) -> Iterator[Site]:
    with tempfile.TemporaryDirectory(prefix="hybrid-") as name:
        view = runtime.view([device.id for device in plan.devices])
        names = {card: device.name for card, device in view.devices.items()}
        yield Site(plan, view.engine, Path(name), view.env, names, arguments.placement_arguments(plan, names))


def dry_run(runtime: Runtime, plan: Plan) -> dict[str, Usage]:
    """What the worker would allocate, by device id."""
    with open_site(plan, runtime) as site:
        measured = probe.memory(site.engine, site.env, site.server_arguments)
    usage = {device.id: measured.get(site.names.get(device.id, HOST), Usage()) for device in plan.devices}
    return usage if plan.host_device else usage | {HOST: measured.get(HOST, Usage())}
