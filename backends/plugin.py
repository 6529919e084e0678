"""Talks to the native plugin: writes its configuration, and reads the counters that it publishes."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path

from backends.engine.build import Engine
from planner.plan import PlannedDevice


@dataclass(frozen=True)
class DomainCounters:
    """In the order of the struct of this name in native/domain/domain.h."""

    held_bytes: int
    first_touch: int
    graphs: int
    busy_ns: int
    expert_ns: int
    reductions: int
    reduction_ns: int


def configure(engine: Engine, folder: Path, process: str, lines: Sequence[str]) -> dict[str, str]:
    """The environment that gives one engine process the plugin. native/plugin/config.h has the format."""
    if not lines:
        return {}
    file = folder / f"{process}.conf"
    file.write_text("".join(f"{line}\n" for line in (f"folder {folder}", *lines)))
    return {"GGML_BACKEND_PATH": str(engine.plugin), "HYBRID_PLUGIN_CONFIG": str(file)}


def domain_lines(devices: Sequence[PlannedDevice]) -> list[str]:
    return [
        f"domain {device.id} {-1 if device.numa_node is None else device.numa_node} "
        f"{device.capacity_bytes} {' '.join(map(str, device.cpus))}"
        for device in devices
        if device.domain
    ]


def read_counters(folder: Path, name: str) -> list[int]:
    return array("Q", (folder / f"{name}.counters").read_bytes()).tolist()


def domain_counters(folder: Path, device: str) -> DomainCounters:
    return DomainCounters(*read_counters(folder, device)[: len(fields(DomainCounters))])
