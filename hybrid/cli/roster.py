"""Lets models join and leave a running server: as their list changes, and as clients pull and delete them."""

import asyncio
import threading
import time
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from backends.engine.runtime import Runtime
from hybrid.cli import background
from hybrid.cli.deployment import Deployment
from hybrid.cli.model_list import Entry, ModelList
from hybrid.front.apis.errors import ApiError
from hybrid.front.http.management import Report
from hybrid.front.scheduling.catalogue import PLAN_AGAIN_S, Catalogue, name_key
from hybrid.models import lookup, stored
from hybrid.models.address import Address, parse_address
from hybrid.planning import report, tables
from hybrid.planning.joint import Wanted, plan_late
from planner.common.console import say
from planner.common.errors import HybridError
from planner.common.units import parse_duration
from planner.model.facts import name_of, shards
from planner.plan.joint import Part

if TYPE_CHECKING:
    from hybrid.models.transfer import Source

LOOK_EVERY_S = 1
T = TypeVar("T")


@dataclass
class Member:
    entry: Entry
    """As it was listed."""
    name: str
    deployment: Deployment | None
    """None if it has no plan."""
    stamp: object = None
    tried: float = field(default_factory=time.monotonic)


class Roster:
    def __init__(
        self,
        catalogue: Catalogue,
        runtime: Runtime,
        members: Sequence[Member],
        listed: ModelList,
        list_again: Callable[[], ModelList],
        port: int,
    ) -> None:
        self._catalogue, self._runtime, self._port = catalogue, runtime, port
        self._listed, self._list_again = listed, list_again
        self._members = {
            each.entry.key: replace(each, stamp=_stamp(each.entry), tried=-PLAN_AGAIN_S) for each in members
        }
        self._open = {each.deployment for each in members if each.deployment}
        self._seen = _states(listed)
        self._pulled: set[str] = set()
        self._deleted: dict[str, object] = {}
        """The state that each had. It comes back when that changes."""
        self._joining: dict[str, asyncio.Task[None]] = {}
        self._planning = asyncio.Lock()
        self._complaint = ""
        catalogue.on_unplanned = self._try_again

    def stop(self) -> None:
        for deployment in list(self._open):
            deployment.stop()

    async def run(self) -> None:
        limit_s, last_busy = parse_duration(self._listed.server.exit_when_idle or "0"), time.monotonic()
        while not limit_s or time.monotonic() < last_busy + limit_s:
            await asyncio.sleep(LOOK_EVERY_S)
            if self._listed.may_change:
                await self._look()
            if limit_s and (self._joining or self._catalogue.working() or background.is_held(self._port)):
                last_busy = time.monotonic()
            last_busy = max([last_busy, *(each.used for each in self._catalogue.residents)])
        say("The server ends, since it has been idle.")

    async def _look(self) -> None:
        """A change counts once two looks agree, since a file may be half written."""
        try:
            listed = await asyncio.to_thread(self._list_again)
            states = await asyncio.to_thread(_states, listed)
        except (HybridError, OSError) as error:
            return self._complain(f"The models stay as they are. {error}")
        before, self._seen = self._seen, states
        first = self._listed.server
        if (
            replace(listed.server, default_model=first.default_model, downloads=first.downloads) != first
            or listed.caps != self._listed.caps
        ):
            self._complain("The server's own options have changed. They take effect when it is restarted.")
        else:
            self._complaint = ""
        if before.keys() == states.keys():
            self._listed = replace(listed, server=first, caps=self._listed.caps, may_change=True)
            self._catalogue.default = listed.server.default_model
        self._deleted = {key: state for key, state in self._deleted.items() if states.get(key) == state}
        for key in self._members.keys() - states.keys() - before.keys() - self._pulled - self._joining.keys():
            self._leave(key, "it is no longer listed")
        for entry in listed.entries:
            member, state = self._members.get(entry.key), states[entry.key]
            is_as_listed = (
                member
                and member.entry.wishes == entry.wishes
                and (member.deployment or member.stamp == state[1])
            )
            if not is_as_listed and before.get(entry.key) == state and entry.key not in self._deleted:
                self._begin(entry)
        return None

    def _complain(self, complaint: str) -> None:
        if complaint != self._complaint:
            say(complaint)
        self._complaint = complaint

    def _try_again(self, name: str) -> None:
        for member in self._members.values():
            if member.name == name and time.monotonic() > member.tried + PLAN_AGAIN_S:
                self._begin(member.entry)

    def _begin(self, entry: Entry) -> "asyncio.Task[None]":
        if entry.key not in self._joining:
            task = self._joining[entry.key] = asyncio.create_task(self._join(entry))
            task.add_done_callback(lambda _: self._joining.pop(entry.key))
            self._catalogue.expect(entry.first_name, task)
        return self._joining[entry.key]

    async def _join(self, listed: Entry) -> None:
        """It takes the place of the one with its key, which serves until then, and stays if this fails."""
        stamp, catalogue = _stamp(listed), self._catalogue
        try:
            Deployment.check(listed.serving)
            entry, wanted = await _in_thread(listed.read)
            async with self._planning:
                old = self._members.get(listed.key)
                self._require_free([wanted.name, *entry.aliases], old)
                part, deployment = await _in_thread(partial(self._deployed, entry, wanted, old))
                self._open.add(deployment)
                if old:
                    self._leave(listed.key, "")
                self._members[listed.key] = Member(listed, wanted.name, deployment, stamp)
                catalogue.add(part, deployment.registration())
                deployment.retime_unless(catalogue.working)
            assert part.plan
            turns = f", and takes turns with {', '.join(part.displaces)}" if part.displaces else ""
            say("\n".join([f"== {wanted.name} has joined{turns}.", *report.plan_lines(part.plan)]))
        except Exception as error:  # it is this model's alone
            self._fail(listed, stamp, str(error) if isinstance(error, HybridError | OSError) else repr(error))

    def _deployed(self, entry: Entry, wanted: Wanted, old: Member | None) -> tuple[Part, Deployment]:
        joint = self._catalogue.joint
        others = joint.but(models=tuple(part for part in joint.models if not old or part.name != old.name))
        part, share = plan_late(wanted, self._runtime, others)
        return part, Deployment(entry, wanted, part, share, among_others=True)

    def _require_free(self, names: Sequence[str], old: Member | None) -> None:
        for name in names:
            choice = self._catalogue.choices.get(name_key(name))
            if choice and not (old and choice.service.name == old.name):
                raise HybridError(
                    f"Two models are called {name}.", "Give them names of their own in --config."
                )

    def _fail(self, entry: Entry, stamp: object, problem: str) -> None:
        if (old := self._members.get(entry.key)) and old.deployment:
            old.entry = entry  # so that it is not tried again at every look
            return say(f"{old.name} stays as it was. {problem}")
        if old:
            self._leave(entry.key, "")
        taken = {
            name_key(part.name) for part in self._catalogue.joint.models
        } | self._catalogue.choices.keys()
        name = entry.placement.model if name_key(entry.first_name) in taken else entry.first_name
        self._members[entry.key] = Member(entry, name, None, stamp)
        self._catalogue.add(Part(name=name, problem=problem, resident=False), None)
        return say(f"{name} cannot be served. {problem}")

    def _leave(self, key: str, why: str) -> None:
        member = self._members.pop(key)

        def on_gone() -> None:
            if member.deployment:
                member.deployment.close()
                self._open.discard(member.deployment)

        self._catalogue.remove(member.name, on_gone)
        if why:
            say(f"{member.name} leaves, since {why}.")

    async def pull(self, address: Address, newest: bool, report: Report) -> str:
        stopped = threading.Event()

        def watch(source: "Source", done: int) -> None:
            if stopped.is_set():
                raise HybridError("The client has left.")
            report(source.name, done, source.size_bytes)

        pick = self._listed.entry_for(None, address, None).placement.pick
        try:
            here = None if newest else lookup.downloaded(address) or lookup.borrowed(str(address))
            found = here or await _in_thread(
                partial(lookup.pull, address, newest=newest, pick=pick, watch=watch)
            )
        finally:
            stopped.set()
        if served := [each.name for each in self._catalogue.services if each.file == found.file]:
            return served[0]
        earlier = (
            x.entry
            for x in self._members.values()
            if parse_address(x.entry.placement.model.strip()) == address
        )
        is_taken = name_key(name_of(found.file)) in self._catalogue.choices
        entry = next(earlier, None) or self._listed.entry_for(
            str(address) if is_taken else None, address, found
        )
        entry = replace(entry, found=found) if entry.found else entry
        self._deleted.pop(entry.key, None)
        will_be_listed = self._listed.has_downloads and lookup.downloaded(address)
        if entry.key not in self._members and not will_be_listed:
            self._pulled.add(entry.key)
        await asyncio.shield(self._begin(entry))
        member = self._members[entry.key]
        if not member.deployment:
            problem = next(part.problem for part in self._catalogue.joint.models if part.name == member.name)
            if entry.key in self._pulled:
                self._pulled.discard(entry.key)
                self._leave(entry.key, "")
            raise HybridError(f"{address} is downloaded, and cannot be served. {problem}")
        if self._catalogue.named(member.name).service.file != found.file:
            raise HybridError(
                f"{address} is downloaded, and {member.name} stays as it was. The server's log says why."
            )
        return member.name

    async def delete(self, name: str) -> None:
        """Only a file that hybrid has downloaded is deleted."""
        file: Path | None = None
        if not any(not x.deployment and name_key(x.name) == name_key(name) for x in self._members.values()):
            choice = self._catalogue.named(name)
            if choice.name != choice.service.name:
                raise ApiError(
                    400, f"{choice.name} is an alias of {choice.service.name}, which the configuration gives."
                )
            name, file = choice.name, choice.service.file
        key, member = next(x for x in self._members.items() if name_key(x[1].name) == name_key(name))
        file = file or (member.entry.found.file if member.entry.found else None)
        self._pulled.discard(key)
        self._deleted[key] = self._seen.get(key)
        self._leave(key, "a client has deleted it")
        is_shared = any(each.file == file for each in self._catalogue.services)
        if file and not is_shared and not await asyncio.to_thread(stored.remove_downloaded, file):
            say(f"{file} is not a download of hybrid's, and stays where it is.")

    async def compare(self, address: Address | None) -> dict[str, Any]:
        from hybrid.cli.before_download import Preview
        from hybrid.planning.recommending import recommended

        options = self._listed.entry_for(None, address or Address(""), None).placement

        def table() -> tables.Table:
            if not address:
                return recommended(self._runtime.machine, options.request())
            return Preview(address, options, self._runtime.machine).table()

        return (await _in_thread(table)).for_page()


def _stamp(entry: Entry) -> object:
    """Changes while its files are being written."""
    with suppress(OSError, ValueError):
        files = shards(entry.found.file if entry.found else Path(entry.placement.model))
        return [(status.st_size, status.st_mtime_ns) for status in map(Path.stat, files)]
    return None


def _states(listed: ModelList) -> dict[str, tuple[object, object]]:
    return {entry.key: (entry.wishes, _stamp(entry)) for entry in listed.entries}


def _in_thread(work: Callable[[], T]) -> Coroutine[None, None, T]:
    """The server's end does not wait for this thread, as it would for a pool's."""
    result: Future[T] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return asyncio.wait_for(asyncio.wrap_future(result), None)
