"""A built engine and the cards that have passed its self-test."""

import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace

from backends.engine import probe
from backends.engine.build import Engine, build, build_module
from backends.engine.select import Failures, Selection, choose_cpu, select
from backends.engine.wheels import WheelModule
from backends.vendors.base import BackendName
from backends.vendors.detection import detect
from backends.vendors.registry import BACKENDS
from planner.common.errors import HybridError
from planner.hardware.device_id import DeviceId
from planner.hardware.machine import Cpu, Gpu, Machine
from planner.plan.record import Plan

# Inherited, these would change the engine's arguments behind the plan's back, or hide a planned card.
NOT_INHERITED = (
    "LLAMA_ARG_",
    "LLAMA_API_KEY",
    "HYBRID_API_KEY",
    "GGML_BACKEND_PATH",
    "LLAMA_SERVER_SCHEDULER",
    *(name for backend in BACKENDS.values() for name in backend.not_inherited),
)
HEAD_START_S = 1
CHECK_DRIVER = "Look for its errors in `dmesg`, and check its driver."


@dataclass(frozen=True)
class View:
    """What one engine process is shown: only the cards that it needs, and only their modules."""

    engine: Engine
    env: Mapping[str, str]
    devices: Mapping[str, probe.EngineDevice]
    """By card id."""


@dataclass(frozen=True)
class Runtime:
    selection: Selection
    clash: bool = False
    """The GPU backends work each alone, but not in one process."""
    views: dict[frozenset[str], View] = field(default_factory=dict)
    remote: tuple[Cpu | Gpu, ...] = ()
    """What other hosts offer."""

    @property
    def machine(self) -> Machine:
        own = self.selection.machine
        return own.but(devices=own.devices + self.remote)

    def on(self, machine: Machine) -> "Runtime":
        """With other figures for the same devices."""
        own = machine.but(devices=tuple(device for device in machine.devices if not device.id.worker))
        remote = tuple(device for device in machine.devices if device.id.worker)
        return replace(self, selection=replace(self.selection, machine=own), remote=remote)

    def isolating(self, plan: Plan) -> Plan:
        """Moves cards that cannot share a process with the plan's other cards to RPC servers of their own."""
        backends = self.selection.backends
        plan = plan.but(replicas=tuple(map(self.isolating, plan.replicas)))
        used = [
            backends[device.id] for device in plan.devices if device.id in backends and not device.isolated
        ]
        apart = set(used[1:]) - set(used[:1]) if self.clash else set()
        if not apart:
            return plan
        devices = tuple(d.but(isolated=True) if backends.get(d.id) in apart else d for d in plan.devices)
        note = (
            f"The GPU backends cannot share a process here, so {' and '.join(sorted(apart))} runs behind RPC."
        )
        return plan.but(devices=devices, notes=(*plan.notes, note))

    def view(self, ids: Sequence[str]) -> View:
        """A view of the cards among `ids`. A runtime takes memory on every card that it can see."""
        cards = [card for card in self.selection.machine.usable_gpus if card.id in ids]
        key = frozenset(card.id for card in cards)
        if key not in self.views:
            self.views[key] = _view(self.selection, cards)
        return self.views[key]


def prepare(machine: Machine) -> Runtime:
    """Builds what is missing and tests the cards.

    A card that fails tries its backend's workaround, then a module compiled here in place of a wheel's,
    and after that Vulkan.
    """
    failures: Failures = {}
    wheel_failures: Failures = {}
    while True:
        runtime = Runtime(select(machine, failures=failures, wheel_failures=wheel_failures))
        runtime.selection.engine.cpu.require_runs_on(machine.processor)
        build(replace(runtime.selection.engine, modules=()), machine)
        found = _build_modules(runtime.selection)
        if not found:
            runtime, found = _tested(runtime)
        if not found:
            return _with_engine_figures(runtime)
        brought = {each.backend for each in runtime.selection.engine.modules if isinstance(each, WheelModule)}
        wheel_failures = {**wheel_failures, **{key: found[key] for key in found if key[0] in brought}}
        failures = {**failures, **{key: found[key] for key in found if key[0] not in brought}}


@contextmanager
def compiling_meanwhile() -> Iterator[None]:
    """Compiles the CPU's engine beside a download or a conversion. `prepare` reports any failure."""

    def compile_it() -> None:
        with suppress(HybridError, OSError):
            machine = detect()
            build(Engine(choose_cpu(machine.processor)), machine)

    # A model that is here already is read before the timer ends.
    (thread := threading.Timer(HEAD_START_S, compile_it)).daemon = True
    thread.start()
    try:
        yield
    finally:
        thread.cancel()
    thread.join()


def _build_modules(selection: Selection) -> Failures:
    failures: dict[tuple[BackendName, str], HybridError] = {}
    for module in () if selection.engine.built else selection.engine.modules:
        try:
            build_module(module, selection.machine)
        except HybridError as error:
            failures |= {(module.backend, card.id): error for card in selection.cards(module.backend)}
    return failures


def _tested(runtime: Runtime) -> tuple[Runtime, Failures]:
    """With the workarounds that its cards need. The failures are those that remain."""
    if not _faults(runtime, runtime.machine.usable_gpus):
        return runtime, {}
    found = _test_apart(runtime)
    slower = runtime.selection.working_around(name for _, name in found)
    if slower.workarounds != runtime.selection.workarounds:
        return _tested(Runtime(slower))
    return replace(runtime, clash=not found), found


def _faults(runtime: Runtime, cards: Sequence[Gpu]) -> dict[str, str]:
    """What goes wrong with each of these cards in a process that sees them all."""
    try:
        seen = runtime.view([card.id for card in cards]).devices
    except HybridError as error:
        return {card.id: error.cause for card in cards}
    return {card.id: fault for card in cards if (fault := _fault(seen.get(card.id)))}


def _fault(device: probe.EngineDevice | None) -> str | None:
    if not device:
        return "Its driver does not list it."
    return None if device.computes_correctly else "It cannot allocate memory, or computes wrong results."


def _test_apart(runtime: Runtime) -> Failures:
    """Each backend alone, and then each of its cards: one that aborts the runtime takes the others along."""
    failures = {}
    for module in runtime.selection.engine.modules:
        cards = runtime.selection.cards(module.backend)
        faults, how = _faults(runtime, cards), ""
        if faults and len(cards) > 1:
            alone = {name: fault for card in cards for name, fault in _faults(runtime, [card]).items()}
            faults, how = (alone, "") if alone else (faults, " beside the other cards")
        for name, fault in faults.items():
            cause = f"it failed the {module.backend} backend's self-test{how} ({fault.rstrip('.')})"
            failures[module.backend, name] = HybridError(cause, f"{CHECK_DRIVER} {module.remedy}")
    return failures


def fault_of(runtime: Runtime, name: DeviceId, limit_s: float) -> str | None:
    """What is wrong with a device of this host now, if anything. A new child that sees it alone tests it."""
    try:
        view = runtime.view([name])
        listed = probe.devices(view.engine, view.env, limit_s)
    except HybridError as error:
        return error.cause
    if name.is_cpu:
        return _fault(next((device for device in listed if device.name == "CPU"), None))
    cards = [card for card in runtime.selection.machine.usable_gpus if card.id == name]
    return _fault(_matched(runtime.selection, cards, listed).get(name))


def _with_engine_figures(runtime: Runtime) -> Runtime:
    """Fills in memory that detection could not see, or that depends on the backend and the kernel."""
    seen = {name: device for view in runtime.views.values() for name, device in view.devices.items()}
    cards = []
    for card in runtime.machine.usable_gpus:
        device = seen[card.id]
        has_carve_out = card.carved_out and 2 * device.memory_bytes > (card.memory_bytes or 0)
        if card.free_bytes is None or (card.integrated and not has_carve_out):
            cards.append(
                card.but(memory_bytes=device.memory_bytes, free_bytes=device.free_bytes, carved_out=False)
            )
    return replace(runtime, selection=replace(runtime.selection, machine=runtime.machine.with_gpus(cards)))


def _view(selection: Selection, cards: Sequence[Gpu]) -> View:
    used = {selection.backends[card.id] for card in cards}
    modules = tuple(module for module in selection.engine.modules if module.backend in used)
    engine = build(replace(selection.engine, modules=modules), selection.machine)
    env = {name: value for name, value in os.environ.items() if not name.startswith(NOT_INHERITED)}
    env["GGML_NO_BACKTRACE"] = "1"  # or a crash starts gdb, and buries its cause
    for module in modules:
        own = [card for card in selection.cards(module.backend) if card in cards]
        env |= {**module.env, **BACKENDS[module.backend].visibility(own)}
    for workaround in (selection.workarounds[card.id] for card in cards if card.id in selection.workarounds):
        env |= workaround.env
    if paths := [module.env["LD_LIBRARY_PATH"] for module in modules if "LD_LIBRARY_PATH" in module.env]:
        env["LD_LIBRARY_PATH"] = ":".join(paths)
    return View(engine, env, _matched(selection, cards, probe.devices(engine, env) if cards else []))


def _matched(
    selection: Selection, cards: Sequence[Gpu], listed: Sequence[probe.EngineDevice]
) -> dict[str, probe.EngineDevice]:
    devices: dict[str, probe.EngineDevice] = {}
    for name, backend in BACKENDS.items():
        own = [card for card in cards if selection.backends[card.id] == name]
        devices |= match(own, [device for device in listed if device.backend == backend.registry])
    return devices


def match(cards: Sequence[Gpu], listed: Sequence[probe.EngineDevice]) -> dict[str, probe.EngineDevice]:
    """Pairs cards with one backend's devices by PCI address, never by index.

    SYCL gives no address and reorders unlike cards, so there they pair by name, like ones in bus order.
    That is exact because the process is shown these cards and no others.
    """
    left = list(listed)
    matched: dict[str, probe.EngineDevice] = {}
    for card in sorted(cards, key=lambda card: card.pci_address):
        for device in left:
            if device.pci_address == card.pci_address or (
                not device.pci_address and device.description == card.name
            ):
                matched[card.id] = device
                left.remove(device)
                break
    return matched
