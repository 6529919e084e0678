"""A `hybrid serve` process under examination, and the checks that need to see its processes."""

import os
import re
import secrets
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from hybrid.evaluate.client import Client
from hybrid.evaluate.e2e.check import require
from planner.common import child
from planner.common.errors import HybridError
from planner.common.units import format_size
from planner.plan.record import Plan

IDLE_SHARE, IDLE_SETTLE_S, IDLE_WATCH_S = 0.05, 0.5, 1
EXIT_LIMIT_S = 30
HELD_SHARE = 0.9
IDLE_PROCESS_S = 0.1  # the engine's own CPU backend is known only by its process's time, which is never 0


class Server:
    def __init__(self, process: "subprocess.Popen[str]", key: str) -> None:
        self.process, said = process, ""
        for line in process.stdout or ():
            said += line
            if found := re.match(r"Serving .* at (http://\S+)", line):
                break
        else:
            raise HybridError(f"The server did not start:\n{child.last_lines(said)}")
        threading.Thread(target=list, args=(process.stdout,), daemon=True).start()
        self.client = Client(found[1], key)
        self.client.wait_until_ready()
        self.tree = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]

    def plan(self) -> Plan:
        return Plan.model_validate(self.client.call("/plan").json)

    def binaries(self, engine_home: Path) -> list[Path]:
        """The engine's and the plugin's files that its processes have really loaded."""
        paths = {Path(region.path) for process in self.tree for region in process.memory_maps()}
        return sorted({path.name: path for path in paths if path.is_relative_to(engine_home)}.values())

    def devices_hold_weights(self) -> str:
        devices = self.plan().devices
        for device in devices:
            enough = (device.held_bytes or 0) >= HELD_SHARE * device.usage.weights_bytes
            require(enough, f"{device.id} holds {device.held_bytes} bytes of {device.usage.weights_bytes}")
        return ", ".join(f"{device.id} {format_size(device.held_bytes or 0)}" for device in devices)

    def devices_did_work(self, before: Plan) -> str:
        """Since `before`, because loading is work too."""
        worked = []
        for earlier, device in zip(before.devices, self.plan().devices, strict=True):
            if not device.usage.weights_bytes:
                continue
            if device.id.is_cpu:
                busy_s = (device.busy_s or 0) - (earlier.busy_s or 0)
                enough, amount = busy_s > (0 if device.domain else IDLE_PROCESS_S), f"{busy_s:.1f} s"
            else:
                graphs = (device.graphs or 0) - (earlier.graphs or 0)
                enough, amount = graphs > 0, f"{graphs:,} graphs"
            require(enough, f"{device.id} has computed nothing since the model was loaded")
            worked.append(f"{device.id} {amount}")
        return ", ".join(worked)

    def never_restarted(self) -> None:
        """Streams resume on a new worker, so no client would have noticed."""
        status = self.client.call("/status").json
        events = " ".join(event["text"] for event in status["events"])
        require(not status["restarts"], f"its worker was replaced: {events}")

    def idle_cpu(self) -> str:
        time.sleep(IDLE_SETTLE_S)
        before = self._cpu_s()
        time.sleep(IDLE_WATCH_S)
        share = (self._cpu_s() - before) / IDLE_WATCH_S
        require(share <= IDLE_SHARE, f"with nothing to do it uses {share:.0%} of a core")
        return f"{share:.0%} of a core"

    def _cpu_s(self) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in self.tree)

    def clean_exit(self) -> None:
        """The kernel and the drivers free what a process held once it is gone."""
        self.process.terminate()
        _, left = psutil.wait_procs(self.tree, EXIT_LIMIT_S)
        require(not left, f"{len(left)} of its processes are still running")


@contextmanager
def serving(plan: Plan, folder: Path) -> Iterator[Server]:
    file, key = folder / "served.json", secrets.token_hex(16)
    file.write_text(plan.model_dump_json())
    command = [
        sys.executable,
        "-P",
        "-m",
        "hybrid",
        "serve",
        str(plan.model.files[0]),
        "--plan",
        str(file),
        "--port",
        "0",
        "--disk-cache",
        "0",
    ]
    with child.running(
        command, env={**os.environ, "HYBRID_API_KEY": key}, stderr=subprocess.STDOUT
    ) as process:
        yield Server(process, key)
