"""Reads a machine that is not here: TOML written by hand, or what `hybrid devices --json` printed."""

import os
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from planner.common.errors import HybridError
from planner.common.files import ANY_CASE, from_toml, read_text, validated
from planner.common.records import Record
from planner.common.units import GIB
from planner.hardware.description import described
from planner.hardware.device_id import DeviceId
from planner.hardware.machine import Cpu, Drive, Gpu, Isa, Machine, Processor, VendorName
from planner.hardware.processors import processor_named
from planner.hardware.specifications import card_named, known_cards

MAX_DEVICES = 256


Figure = Annotated[float, Field(gt=0, lt=1e6, strict=True)]


class _Entry(Record):
    kind: Annotated[Literal["cpu", VendorName], ANY_CASE]
    name: str = ""
    count: int = Field(default=1, ge=1, le=MAX_DEVICES)
    memory_gib: Figure | None = None
    bandwidth_gb_s: Figure | None = None
    int8_tops: Figure | None = None
    link_gb_s: Figure | None = None
    cores: int | None = Field(default=None, ge=1, le=1024)
    isa: Annotated[Isa, ANY_CASE] = "avx2"
    integrated: bool | None = None
    host: str | None = None


class _File(Record):
    schema_version: Literal[1] = Field(alias="schema")
    name: str = ""
    devices: tuple[_Entry, ...]
    drive: Drive | None = None


def read_machine(path: Path) -> Machine:
    text = read_text(path)
    machine = validated(Machine, text, path) if text.lstrip().startswith("{") else _from_toml(text, path)
    if not any(cpu.host is None for cpu in machine.cpus):
        raise HybridError(f"{path} has no CPU.", 'Add a device with kind = "cpu", memory_gib and cores.')
    for device in machine.devices:
        if device.id.kind != device.kind:
            raise HybridError(
                f"{path} has a {device.kind} device with the id {device.id[:40]!r}.",
                f"Its id is {device.kind}:N, with a number for N.",
            )
    return machine


def _from_toml(text: str, path: Path) -> Machine:
    return _machine(from_toml(_File, text, path), path)


def machine_from(given: str) -> Machine:
    """A file, or a short description."""
    if os.path.lexists(path := Path(given).expanduser()) or path.suffix.lower() in (".toml", ".json"):
        return read_machine(path)
    return _machine(validated(_File, {"schema": 1, "name": given, **described(given)}, path), path)


def _machine(file: _File, path: Path) -> Machine:
    if sum(entry.count for entry in file.devices) > MAX_DEVICES:
        raise HybridError(f"{path} has more than {MAX_DEVICES} devices.")
    file = file.but(devices=tuple(map(_completed, file.devices)))
    devices: list[Cpu | Gpu] = []
    numbers: Counter[str] = Counter()
    for position, entry in enumerate(file.devices, start=1):
        for _ in range(entry.count):
            make = _cpu if entry.kind == "cpu" else _card
            devices.append(make(entry, numbers[entry.kind], f"{path}: device {position}"))
            numbers[entry.kind] += 1
    isa: Isa = next((entry.isa for entry in file.devices if entry.kind == "cpu"), "avx2")
    processor = Processor(name=file.name, architecture="x86_64", isa=isa, features=(), sockets=numbers["cpu"])
    return Machine(processor=processor, devices=tuple(devices), drive=file.drive)


def _completed(entry: _Entry) -> _Entry:
    """A CPU that states no cores takes what it leaves out from its name."""
    if entry.kind != "cpu" or entry.cores or not (known := processor_named(entry.name)):
        return entry
    figures = {"cores": known.cores, "isa": known.isa, "bandwidth_gb_s": known.bandwidth_gb_s}
    return entry.but(**{name: value for name, value in figures.items() if name not in entry.model_fields_set})


def _shared(entry: _Entry, number: int, memory_gib: float) -> dict[str, Any]:
    size = int(memory_gib * GIB)
    figures = entry.model_dump(include={"kind", "bandwidth_gb_s", "int8_tops", "link_gb_s", "host"})
    name = " ".join(entry.name.split()) or entry.kind
    own_id = DeviceId.of(entry.kind, number)
    return figures | {"id": own_id, "name": name, "memory_bytes": size, "free_bytes": size}


def _cpu(entry: _Entry, number: int, where: str) -> Cpu:
    if not entry.memory_gib or not entry.cores:
        unknown = f", because {entry.name!r} is not a known processor" if entry.name else ""
        raise HybridError(
            f"{where} is a CPU, and needs {f'cores{unknown}' if entry.memory_gib else 'memory_gib'}."
        )
    cpus = tuple(range(number * entry.cores, (number + 1) * entry.cores))
    shared = _shared(entry, number, entry.memory_gib)
    return Cpu(
        **shared,
        isa=entry.isa,
        numa_node=number,
        socket=number,
        cores=entry.cores,
        efficiency_cores=0,
        cpus=cpus,
    )


def _card(entry: _Entry, number: int, where: str) -> Gpu:
    known = card_named(entry.name)
    if known and known.kind != entry.kind:
        raise HybridError(f'{where} has kind = "{entry.kind}", but {entry.name} is a {known.kind} card.')
    missing = [name for name in ("memory_gib", "bandwidth_gb_s", "int8_tops") if not getattr(entry, name)]
    if missing and not known:
        raise HybridError(
            f"{where} needs {', '.join(missing)}, because {entry.name!r} is not a known card.",
            f"The known cards are {', '.join(known_cards())}.",
        )
    integrated = bool(known and known.integrated) if entry.integrated is None else entry.integrated
    shared = _shared(entry, number, entry.memory_gib or (known.memory_gib if known else 0))
    return Gpu(
        **shared, pci_address="", integrated=integrated, architecture=known.architecture if known else None
    )
