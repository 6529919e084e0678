"""Sets the stage for an engine program to run a plan: its folder, environment and device names."""

import itertools
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from backends import arguments, plugin, probe, rpc
from backends.engine.build import Engine
from backends.remote import client
from backends.routing import Seating
from backends.runtime import Runtime
from planner.placement import Overlay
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
    seating: Seating | None
    helpers: tuple[rpc.Server | client.Loan, ...]
    """The processes and hosts behind its RPC endpoints."""

    @property
    def server_arguments(self) -> list[str]:
        return self.placement_arguments + arguments.server_arguments(self.plan, self.names)


@contextmanager
def open_site(plan: Plan, runtime: Runtime) -> Iterator[Site]:
    """Starts the RPC workers that the plan needs, for the length of the block."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="hybrid-")))
        local = [device for device in plan.devices if not device.isolated]
        view = runtime.view([device.id for device in local])
        names = {card: device.name for card, device in view.devices.items()}
        names |= {device.id: device.id for device in local if device.domain}
        helpers: list[rpc.Server | client.Loan] = []
        remote, buffers = itertools.count(), dict(names)
        for group in rpc.groups(plan, runtime):
            if group[0].worker:
                helpers.append(stack.enter_context(client.borrowed(plan, group)))
            else:
                ids = [device.id for device in group]
                helpers.append(
                    stack.enter_context(rpc.serving(runtime, ids, plugin.cpu_lines(plan, group), folder))
                )
            names |= {device.id: f"RPC{next(remote)}" for device in group}
            buffers |= {device.id: f"RPC{n}[{helpers[-1].endpoint}]" for n, device in enumerate(group)}
        lines, seating = plugin.cpu_lines(plan, local), None
        if isinstance(plan.placement, Overlay) and plan.placement.form == "spread":
            seating = Seating(plan.model, plan.placement)
            lines += plugin.overlay_lines(plan.placement, names, seating.seats)
        env = {**view.env, **plugin.configure(view.engine, folder, "worker", lines)}
        if any(device.worker for device in plan.devices):
            env["GGML_RPC_NO_COMM"] = "1"  # or the hosts would connect to each other, on further ports
        placed = arguments.placement_arguments(plan, names, buffers, [helper.endpoint for helper in helpers])
        yield Site(plan, view.engine, folder, env, names, placed, seating, tuple(helpers))


def dry_run(runtime: Runtime, plan: Plan) -> dict[str, Usage]:
    """What the worker would allocate, by device id."""
    with open_site(runtime.isolating(plan), runtime) as site:
        measured = probe.memory(site.engine, site.env, site.server_arguments)
    usage = {device.id: measured.get(site.names.get(device.id, HOST), Usage()) for device in plan.devices}
    if site.seating:
        # The engine sees the experts as one device's. The plan says exactly whose they are.
        overlay, experts = site.seating.overlay, measured.get("overlay", Usage())
        for child, size, workspace in zip(
            overlay.children, overlay.expert_bytes, overlay.workspace_bytes, strict=True
        ):
            usage[child] += Usage(weights_bytes=size, compute_bytes=workspace)
        measured[HOST] = measured.get(HOST, Usage()) + Usage(compute_bytes=experts.compute_bytes)
    return usage if plan.host_device else usage | {HOST: measured.get(HOST, Usage())}
