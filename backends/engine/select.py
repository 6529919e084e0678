"""Chooses the engine for a machine: a backend for each card, or the reason that it has none."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache

from backends.engine import prebuilt, wheels
from backends.engine.build import Engine, covering
from backends.engine.cpu import CpuCode, cpu_code, nearest
from backends.vendors.architectures import Architectures
from backends.vendors.base import BackendName, Toolkit, Workaround
from backends.vendors.registry import BACKENDS
from planner.common.errors import HybridError
from planner.hardware.machine import Gpu, Isa, Machine, Processor

Failures = Mapping[tuple[BackendName, str], HybridError]
"""Why a backend does not work on a card, by the card's id."""


@dataclass(frozen=True)
class Selection:
    engine: Engine
    machine: Machine
    """With every card that got no backend ruled out."""
    backends: Mapping[str, BackendName]
    """By card id."""
    notes: tuple[str, ...] = ()
    workarounds: Mapping[str, Workaround] = field(default_factory=dict)
    """By card id."""

    def cards(self, backend: BackendName) -> list[Gpu]:
        return [card for card in self.machine.usable_gpus if self.backends[card.id] == backend]

    def working_around(self, ids: Iterable[str]) -> "Selection":
        """These cards run with their backend's workaround, if it has one."""
        added = {name: way for name in ids if (way := BACKENDS[self.backends[name]].workaround)}
        notes = (
            f"{name} runs without {way.feature}, because it fails the self-test otherwise. "
            "That slows prefill, so try a newer driver."
            for name, way in added.items()
        )
        return replace(self, notes=(*self.notes, *notes), workarounds={**self.workarounds, **added})


def select(
    machine: Machine,
    isa: Isa | None = None,
    wanted: Sequence[BackendName] | None = None,
    failures: Failures | None = None,
    env: Mapping[str, str] = os.environ,
    named: Architectures | None = None,
    wheel_failures: Failures | None = None,
) -> Selection:
    """`wanted` names the only backends to have, cards or no cards. `named` has their architectures.

    `wheel_failures` are those of modules from wheels, which a module that is compiled here may not share.
    """
    given = prebuilt.manifest(home) if (home := prebuilt.folder()) else None

    @cache
    def toolkit(backend: BackendName) -> Toolkit:
        if wanted is not None and backend not in wanted:
            raise HybridError(f"{backend} is not among the chosen backends", "Add it to --backends.")
        if given:
            return prebuilt.Toolkit.of(given, backend)
        if backend in (named or {}) or not (brought := wheels.module(backend, env)):
            return BACKENDS[backend].toolkit(env)
        failed = {card: error for (name, card), error in (wheel_failures or {}).items() if name == backend}
        cards = [card for card in machine.usable_gpus if backend in (card.kind, "vulkan")]
        return _wheel_or_compiler(wheels.Toolkit(brought, failed), cards, env)

    backends: dict[str, BackendName] = {}
    # A card that has failed still counts here, or its module would be compiled again without it.
    supported: dict[BackendName, list[Gpu]] = {backend: [] for backend in BACKENDS}
    notes, ruled_out = [], []
    for card in machine.usable_gpus:
        errors: list[HybridError] = []
        choices: tuple[BackendName, ...] = (card.kind, "vulkan")
        for backend in choices:
            try:
                toolkit(backend).require_supports(card)
                supported[backend].append(card)
                if failures and (backend, card.id) in failures:
                    raise failures[backend, card.id]
                backends[card.id] = backend
                break
            except HybridError as error:
                errors.append(error)
        if card.id not in backends:
            cause = ", and ".join(error.cause for error in errors)
            ruled_out.append(card.ruled_out(cause, " ".join(dict.fromkeys(error.remedy for error in errors))))
        elif errors and wanted is None:
            notes.append(f"{card.id} runs on Vulkan, because {errors[0].cause}. {errors[0].remedy}")
    modules = []
    for backend in (backend for backend in BACKENDS if backend in (wanted or backends.values())):
        names = (named or {}).get(backend, ())
        module = toolkit(backend).module(supported[backend], names)
        modules.append(
            module if names or given or isinstance(module, wheels.WheelModule) else covering(module)
        )
    engine = Engine(choose_cpu(machine.processor, isa), tuple(modules))
    return Selection(engine, machine.with_gpus(ruled_out), backends, tuple(notes))


def choose_cpu(processor: Processor, isa: Isa | None = None) -> CpuCode:
    """The best that is ready-made, or else what is to be compiled."""
    if home := prebuilt.folder():
        given = prebuilt.manifest(home)
        return nearest(given.variants, replace(given.cpu, features=processor.features)) or given.cpu
    wanted, wheel = cpu_code(processor, isa), wheels.core()
    return nearest(wheel.cpus if wheel else (), wanted) or wanted


def _wheel_or_compiler(wheel: wheels.Toolkit, cards: Sequence[Gpu], env: Mapping[str, str]) -> Toolkit:
    """A backend has one module, so it is compiled only if that serves more cards."""
    served = _count_supported(wheel, cards)
    if served < len(cards):
        with suppress(HybridError):
            local = BACKENDS[wheel.built.backend].toolkit(env)
            if _count_supported(local, cards) > served:
                return local
    return wheel


def _count_supported(toolkit: Toolkit, cards: Sequence[Gpu]) -> int:
    count = 0
    for card in cards:
        with suppress(HybridError):
            toolkit.require_supports(card)
            count += 1
    return count
