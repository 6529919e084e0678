"""The server's models by their names."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from hybrid.front.apis.call import Ability, Served
from hybrid.front.apis.errors import ApiError
from hybrid.front.conversation.defaults import Defaults
from hybrid.front.journal import Journal
from hybrid.front.scheduling.residency import Residency, Resident
from hybrid.front.scheduling.service import Service
from hybrid.front.sessions.ahead import Ahead
from hybrid.models import downloads
from hybrid.models.address import parse_address
from planner.common.errors import HybridError
from planner.plan.joint import JointPlan, Part

NOT_FOUND = "model_not_found"
PLAN_AGAIN_S = 60


@dataclass(frozen=True)
class Registration:
    service: Service
    aliases: Mapping[str, Defaults]
    idle_s: float | None


@dataclass(frozen=True)
class Choice:
    """What a name stands for."""

    name: str
    resident: Resident
    own_defaults: Defaults

    @property
    def defaults(self) -> Defaults:
        return self.own_defaults.over(self.service.edition.defaults)

    @property
    def service(self) -> Service:
        return self.resident.service

    @property
    def served(self) -> Served:
        return replace(self.service.served, defaults=self.defaults)


def name_key(name: str) -> str:
    """Ollama's clients add a tag to a name that has none."""
    return name.strip().lower().removesuffix(":latest")


class Catalogue:
    def __init__(self, joint: JointPlan, registrations: Sequence[Registration], default: str | None) -> None:
        self.joint, self.started, self.default = joint, False, default
        self._first_alone = joint.models[0].name if len(joint.models) == 1 else None
        self.residents: list[Resident] = []
        """Those that are leaving too."""
        self.choices: dict[str, Choice] = {}
        self.residency = Residency(self.residents, joint.capacity_bytes)
        self.on_fatal: Callable[[BaseException], None] = lambda error: None
        self.on_unplanned: Callable[[str], None] = lambda name: None
        """A request has come for a model without a plan."""
        self._arrivals: dict[str, asyncio.Task[None]] = {}
        self._gone: set[str] = set()
        for each in registrations:
            self._register(each)
        self._own_journal = Journal()
        self.ahead = Ahead(self._has_requests)

    @property
    def services(self) -> list[Service]:
        return [each.service for each in self.residents if not each.on_gone]

    @property
    def lone(self) -> Service | None:
        """The model of a server that has begun with one. It keeps that role when others join."""
        return next((each for each in self.services if each.name == self._first_alone), None)

    @property
    def journal(self) -> Journal:
        """For requests that reach no model."""
        return self.lone.journal if self.lone else self._own_journal

    def _part(self, name: str) -> Part:
        return next(part for part in self.joint.models if part.name == name)

    def _register(self, each: Registration) -> Resident:
        part = self._part(each.service.name)
        each.service.on_fatal = lambda error: self.on_fatal(error)
        self.residency.add(resident := Resident(each.service, part.keep_loaded, each.idle_s))
        for name, own in {part.name: Defaults(), **each.aliases}.items():
            self.choices.setdefault(name_key(name), Choice(name, resident, own))
        return resident

    def add(self, part: Part, registration: Registration | None) -> None:
        """A part without a plan has no registration."""
        self.joint = self.joint.but(models=(*self.joint.models, part))
        if registration:
            resident = self._register(registration)
            if part.resident:
                self.residency.load_soon(resident)

    def remove(self, name: str, on_gone: Callable[[], None]) -> None:
        self.joint = self.joint.but(models=tuple(part for part in self.joint.models if part.name != name))
        own = {key: choice for key, choice in self.choices.items() if choice.service.name == name}
        self.choices = {key: choice for key, choice in self.choices.items() if key not in own}
        self._gone |= own.keys()
        for resident in {choice.resident for choice in own.values()}:
            self.residency.retire(resident, on_gone)

    def expect(self, name: str, arrival: "asyncio.Task[None]") -> None:
        """Until that has ended, requests for a name that is not served yet wait."""
        self._arrivals[name_key(name)] = arrival
        arrival.add_done_callback(lambda _: self._arrivals.pop(name_key(name), None))

    async def await_plan(self, name: Any) -> None:
        """A model that has no plan is tried again, since the cause may have passed."""
        if (key := name_key(str(name))) in self.choices:
            return
        for part in self.joint.models:
            if name_key(part.name) == key:
                self.on_unplanned(part.name)
        if arrival := self._arrivals.get(key):
            await asyncio.wait([arrival])

    async def start(self) -> None:
        """Loads the models that fit together. It fails only if no model is left to serve."""
        for resident in list(self.residents):
            if not resident.on_gone and self._part(resident.service.name).resident:
                with suppress(ApiError):
                    async with self.residency.holding(resident):
                        resident.service.journal.events.append((time.time(), "Started."))
        if (failures := [resident.failure for resident in self.residents]) and all(failures):
            raise (self.lone and failures[0]) or HybridError("No model has loaded.")
        self.started = True

    async def close(self) -> None:
        self.ahead.give_way()
        self.residency.close()
        await asyncio.gather(*(each.service.dispatcher.close() for each in self.residents))

    def require_ready(self) -> None:
        """Among several, a request waits for its model."""
        if self.lone and not self.started:
            raise ApiError(503, "The model is loading.")

    def require_room(self) -> None:
        """While every model's queue is full, a request need not send its body to be told so."""
        refusals = []
        for service in self.services:
            try:
                return service.require_room()
            except ApiError as refusal:
                refusals.append(refusal)
        if refusals:
            raise refusals[0]
        return None

    def find(self, name: str) -> Choice | None:
        """A downloaded model also answers to the address that it was downloaded from."""
        if choice := self.choices.get(name_key(name)):
            return choice
        address = parse_address(name.strip())
        file = downloads.target_of(downloads.link_of(address)) if address else None
        return next((x for x in self.choices.values() if file and x.service.file == file), None)

    def named(self, name: str) -> Choice:
        if choice := self.find(name):
            return choice
        self._require_planned(name)
        names = ", ".join(choice.name for choice in self.choices.values()) or "no models"
        which = f"There is no model {name[:200]!r}" if name else "The request names no model"
        raise ApiError(404, f"{which}. This server has {names}.", NOT_FOUND)

    def choose(self, name: Any, ability: Ability | None = None) -> Choice:
        """The default model answers to any name. With no name, so does the only one that can do the work."""
        default = self.default or (self.lone.name if self.lone else None)
        if not isinstance(name, str | None) and not default:
            raise ApiError(400, "'model' must be a string.")
        name = name if isinstance(name, str) else ""
        if self.find(name) or name_key(name) in self._gone:
            return self.named(name)
        self._require_planned(name)
        able = [each.name for each in self.services if ability in each.abilities]
        if not name and len(able) == 1 and not self.default:
            return self.named(able[0])
        return self.named(default or name)

    def _require_planned(self, name: str) -> None:
        for part in self.joint.models:
            if not part.plan and name_key(part.name) == name_key(name):
                raise ApiError(
                    503, f"{part.name} cannot be served. {part.problem}", retry_after_s=PLAN_AGAIN_S
                )

    def working(self) -> bool:
        return self.ahead.working or self._has_requests()

    def _has_requests(self) -> bool:
        return any(each.service.working() for each in self.residents)

    async def health(self) -> str:
        return self.overall(await asyncio.gather(*(service.health() for service in self.services)))

    def overall(self, states: Sequence[str]) -> str:
        if not self.started:
            return "loading"
        if set(states) in ({"unavailable"}, {"loading"}):
            return states[0]
        unwell = len(states) < len(self.joint.models) or any(
            state in ("degraded", "unavailable") for state in states
        )
        return "degraded" if unwell else "ok"
