"""What the kernel benchmarks share: the engine with and without our kernels, and the machine's own limits."""

import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from backends.engine.build import Engine, build_tools
from backends.engine.runtime import prepare
from backends.launch import plugin
from backends.measure.calibration import choose_variant
from backends.measure.stopwatch import pools
from backends.vendors.detection import detect
from planner.plan.request import Request
from planner.search.devices import usable_devices


class Peaks(NamedTuple):
    read_bytes_s: float
    int8_operations_s: float
    float_operations_s: float


@dataclass(frozen=True)
class Testbed:
    engine: Engine
    cpus: tuple[int, ...]
    stock_env: Mapping[str, str]
    folder: Path
    kernel_lines: list[str]

    @property
    def threads(self) -> str:
        return str(len(self.cpus))

    def our_env(self, *lines: str) -> dict[str, str]:
        return {
            **self.stock_env,
            **plugin.configure(self.engine, self.folder, "ours", [*lines, *self.kernel_lines]),
        }

    def peaks(self) -> Peaks:
        return Peaks(*map(float, subprocess.check_output([self.folder / "peaks", self.threads]).split()))


@contextmanager
def testbed() -> Iterator[Testbed]:
    """Our kernels run in the variant that calibration chooses."""
    runtime = prepare(detect())
    cpu = next(each for each in usable_devices(runtime.machine, Request()) if each.is_cpu)
    choose_variant(runtime, cpu, pools(runtime, cpu).largest)
    view, cpus = runtime.view([]), tuple(cpu for node in runtime.machine.cpus for cpu in node.cpus)
    build_tools(view.engine, runtime.machine)
    lines = plugin.kernel_lines(runtime.selection)
    print(f"{runtime.machine.processor.name}, {len(cpus)} threads: {', '.join(lines)}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        source = Path(__file__).with_name("peaks.cpp")
        subprocess.check_call(["c++", "-O2", "-march=native", "-pthread", source, "-o", f"{folder}/peaks"])
        yield Testbed(view.engine, cpus, view.env, Path(folder), lines)
