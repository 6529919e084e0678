"""Devices in processes of their own, which the worker reaches through ggml RPC on loopback."""

import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from backends import child, plugin, probe
from backends.runtime import Runtime
from planner.errors import HybridError
from planner.plan import Plan, PlannedDevice

LOOPBACK = "127.0.0.1"


def groups(plan: Plan, runtime: Runtime) -> list[list[PlannedDevice]]:
    """One process for each vendor's cards, and one for each CPU domain."""
    found: dict[str, list[PlannedDevice]] = {}
    for device in plan.devices:
        if device.isolated:
            found.setdefault(runtime.selection.backends.get(device.id, device.id), []).append(device)
    return list(found.values())


@contextmanager
def serving(plan: Plan, devices: Sequence[PlannedDevice], runtime: Runtime, folder: Path) -> Iterator[str]:
    """Yields the endpoint of a process that offers `devices`, in that order."""
    view, first = runtime.view([device.id for device in devices]), devices[0].id
    names = [device.id if device.domain else view.devices[device.id].name for device in devices]
    env = {**view.env, **plugin.configure(view.engine, folder, first, plugin.cpu_lines(plan, devices))}
    with socket.create_server((LOOPBACK, 0)) as free:
        port = free.getsockname()[1]
    command = [str(view.engine.bin / "ggml-rpc-server"), "--host", LOOPBACK, "--port", str(port)]
    log = folder / f"{first}.log"
    with (
        log.open("w") as output,
        child.running(
            [*command, "--device", ",".join(names)],
            env=env,
            cwd=folder,
            stdout=output,
            stderr=subprocess.STDOUT,
        ) as process,
    ):
        deadline = time.monotonic() + probe.LIMIT_S
        while not _listens(port):
            if process.poll() is not None or time.monotonic() > deadline:
                raise HybridError(
                    f"The RPC worker for {first} did not start:\n{child.last_lines(log.read_text())}"
                )
            time.sleep(0.01)
        yield f"{LOOPBACK}:{port}"


def _listens(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex((LOOPBACK, port)) == 0
