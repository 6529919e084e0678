"""Keeps one engine's long prompts on disk, and brings them back for the requests that can use them."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakSet

from backends.launch.slot_state import state_bytes
from backends.supervision.supervisor import Serving
from hybrid.front.apis.call import Call
from hybrid.front.conversation.outline import Outline
from hybrid.front.scheduling import upstream
from hybrid.front.scheduling.disk.cache import DISK_LIMIT_S, MIN_GAIN_TOKENS, MIN_TOKENS, DiskCache
from hybrid.front.scheduling.disk.checkpoints import USUALLY_KEPT
from hybrid.front.scheduling.disk.entry import Entry, Label
from hybrid.front.scheduling.disk.pacing import Pacing
from hybrid.front.scheduling.disk.store import NoRoom
from hybrid.front.scheduling.disk.transfer import Declined, Transferred, transfer
from hybrid.front.scheduling.slots import CHARACTERS_PER_TOKEN, Cached, Seat, Slots

GROWTH = 1 / 8  # a save writes the whole conversation again, so it waits until this much of it is new
AGAIN_S = 1
T = TypeVar("T")


@dataclass(eq=False)
class Visit:
    """A request's time in the engine."""

    seat: Seat
    at_hand: int | None = None
    """If it is to start from the disk: how many of its characters the engine has in memory."""
    restored: tuple[Entry, int] | None = None
    """An entry, and the characters that are expected of it."""


@dataclass(frozen=True)
class Save:
    slot: int
    held: Cached
    label: Label
    size_bytes: int
    outdated: tuple[Path, ...]


class Keeper:
    def __init__(self, cache: DiskCache, serving: Serving, slots: Slots) -> None:
        self._cache, self._serving, self._slots = cache, serving, slots
        self._engine, self._plan = serving.engine, serving.engine.launch.plan
        self._pacing = Pacing(time.monotonic())
        self._settled = WeakSet[Cached]()
        """Those that need no save while they stay in their slots."""
        self._written = WeakSet[Cached]()
        self._turn: asyncio.Task[Any] | None = None
        self._saves: set[asyncio.Task[None]] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._stopped = False
        self._tokens_per_character = 1 / CHARACTERS_PER_TOKEN
        """For a prompt that was broken off, and so never counted."""

    def take(self, call: Call, room_tokens: int) -> Visit:
        """Chooses its slot, and saves what has to make way for it."""
        idle, at_hand = self._slots.idle(), self._beaten_by_disk(call.outline)
        seat = self._slots.take(call, room_tokens, emptied=at_hand is not None)
        for held in idle.keys() - self._slots.idle().keys() - {seat.continued}:
            save = self._needed(idle[held], held, last_chance=not self._slots.fits(held))
            if save and self._is_affordable(save):
                self._start(save)
        visit = Visit(seat, at_hand)
        self._pacing.begin(visit, time.monotonic())
        return visit

    async def prepared(self, visit: Visit) -> Seat:
        """Waits until its slot may be used."""
        if self._turn and not self._turn.done():
            await asyncio.wait([self._turn])
        seat, slot = visit.seat, visit.seat.slot
        if visit.at_hand is None or slot is None or not seat.cached:
            return seat
        outline = seat.cached.outline
        with suppress(OSError):  # the request itself will find that the engine has ended
            while found := self._cache.best(self._engine, outline, visit.at_hand):
                entry, began = found[0], time.monotonic()
                if not await self._cache.is_sound(entry):
                    continue
                restore = partial(self._restore, slot, entry, read_s=time.monotonic() - began)
                for path, body in seat.preparations:
                    await upstream.post(self._engine.socket, path, body)
                seat = replace(seat, preparations=())
                if await asyncio.shield(self._in_turn(restore)):
                    visit.restored = found
                    return replace(seat, named=True)
                if self._plan.is_overbooked:
                    break
        return seat

    def release(self, visit: Visit) -> None:
        """Call once its slot is free."""
        self._pacing.end(visit)
        if (
            (cached := visit.seat.cached)
            and cached.prompt_tokens >= MIN_TOKENS
            and is_eligible(cached.outline)
        ):
            self._tokens_per_character = cached.prompt_tokens / cached.outline.length
        if visit.restored and cached and cached.reused_tokens is not None:
            entry, characters = visit.restored
            if cached.reused_tokens < entry.label.tokens_in(characters) / 2:
                self._cache.disappointed[entry] = characters
        self._save_one()

    def stop(self) -> None:
        self._stopped = True

    async def save_all(self) -> None:
        """For the exit. Returns once the engine has written them."""
        await self.finish()
        for held, slot in sorted(self._slots.idle().items(), key=lambda each: -each[0].used):
            if save := self._needed(slot, held, last_chance=True):
                await asyncio.wait([self._start(save)])

    async def finish(self) -> None:
        """Waits until what the engine has written is entries."""
        if self._saves:
            await asyncio.wait(self._saves)

    def _beaten_by_disk(self, outline: Outline | None) -> int | None:
        """How many characters the engine has in memory, if the disk has something better."""
        if not outline or not is_eligible(outline) or not self._slots.can_place:
            return None
        at_hand = max((self._cache.reusable(outline, x) for x in self._slots.at_hand(outline)), default=0)
        return at_hand if self._cache.best(self._engine, outline, at_hand) else None

    def _in_turn(self, work: Callable[[], Awaitable[T]]) -> "asyncio.Task[T]":
        """Each call to the engine has a connection of its own, so only waiting keeps them in order."""
        previous = self._turn

        async def run() -> T:
            if previous:
                await asyncio.wait([previous])
            return await work()

        self._turn = task = asyncio.create_task(run())
        return task

    async def _restore(self, slot: int, entry: Entry, read_s: float) -> bool:
        try:
            done = await transfer(self._serving, "restore", slot, entry.path, entry.state_bytes)
        except Declined:
            if not self._plan.is_overbooked:  # where it may only have lacked room
                await self._cache.drop(entry.path, "the worker could not load")
            return False
        except ConnectionResetError:  # kept, it might stop every worker after this one too
            if not self._stopped:
                await self._cache.drop(entry.path, "the worker was loading when it stopped")
            raise
        self._cache.restoring.learn(entry.state_bytes, read_s + done.seconds)
        self._cache.counts["restored"] += 1
        return True

    def _save_one(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._stopped or self._saves:
            return
        for held, slot in self._slots.idle().items():
            if held in self._settled:
                continue
            if not (save := self._needed(slot, held, last_chance=False)):
                self._settled.add(held)
            elif self._is_affordable(save):
                self._start(save)
                return
        if any(held not in self._settled for held in self._slots.idle()):
            self._timer = asyncio.get_running_loop().call_later(AGAIN_S, self._save_one)

    def _is_affordable(self, save: Save) -> bool:
        return self._pacing.allows(self._cache.saving.seconds(save.size_bytes), time.monotonic())

    def _needed(self, slot: int, held: Cached, last_chance: bool) -> Save | None:
        outline, cache = held.outline, self._cache
        tokens = held.prompt_tokens or int(outline.length * self._tokens_per_character)
        if not held.is_in_its_slot or not is_eligible(outline) or tokens < MIN_TOKENS:
            return None
        if held in self._written or self._serving.doubted or self._serving.fault:
            return None
        matches = cache.matches(self._engine, outline)
        stored = tokens * max(matches.values(), default=0) / outline.length
        if tokens - stored < max(MIN_GAIN_TOKENS, 0 if last_chance else GROWTH * tokens):
            return None
        size_with = partial(state_bytes, cache.model, self._plan, tokens + held.output_tokens)
        checkpoints = 1 + 2 * len(outline.turns)  # a turn leaves two near the end of its prompt
        if cache.gain_s(self._plan, tokens, size_with(min(checkpoints, USUALLY_KEPT))) <= 0:
            return None
        first = stored < MIN_TOKENS and held.prompt_tokens > 0
        binding = cache.binding(self._engine, outline)
        label = Label(binding=binding, outline=outline, prompt_tokens=tokens, tokens=0, first=first)
        outdated = tuple(
            entry.path
            for entry in matches
            if outline.shared(entry.label.outline) == entry.label.outline.length
            and (not entry.label.first or not matches[entry])
        )
        return Save(slot, held, label, size_with(checkpoints), outdated if held.prompt_tokens else ())

    def _start(self, save: Save) -> "asyncio.Task[tuple[Path, Transferred] | None]":
        """The task ends when the engine has done its part."""
        self._settled.add(save.held)
        self._written.add(save.held)
        writing = self._in_turn(partial(self._write, save))
        self._saves.add(sealing := asyncio.create_task(self._seal(save, writing)))
        sealing.add_done_callback(self._saves.remove)
        sealing.add_done_callback(lambda _: self._save_one())
        return writing

    async def _write(self, save: Save) -> tuple[Path, Transferred] | None:
        part = None
        try:
            async with asyncio.timeout(DISK_LIMIT_S):
                reserve = self._cache.store.reserve
                part = await asyncio.to_thread(reserve, save.size_bytes, save.outdated, self._stopped)
            return part, await transfer(self._serving, "save", save.slot, part, save.size_bytes)
        except (NoRoom, Declined, OSError) as error:
            await self._give_up(save, part, error)
            return None

    async def _seal(self, save: Save, writing: Awaitable[tuple[Path, Transferred] | None]) -> None:
        if not (written := await writing):
            return None
        (part, done), began = written, time.monotonic()
        label = save.label.but(tokens=done.tokens)
        try:
            if done.tokens < max(MIN_TOKENS, save.held.prompt_tokens):
                return await self._give_up(save, part, None)
            await self._cache.add(part, label, done.size_bytes, save.size_bytes, save.outdated)
        except OSError as error:
            await self._give_up(save, part, error)
        finally:
            # Where every core decodes, the checksums hold the streams up as much as the engine's part does.
            took_s = done.seconds + time.monotonic() - began
            self._pacing.charge(took_s, time.monotonic())
        self._cache.saving.learn(done.size_bytes, took_s)
        return None

    async def _give_up(self, save: Save, part: Path | None, error: Exception | None) -> None:
        self._written.discard(save.held)
        if part:
            with suppress(OSError):
                await asyncio.to_thread(self._cache.store.abandon, part, save.size_bytes)
        if error and not isinstance(error, ConnectionError):
            self._cache.complain(error)
        self._cache.counts["not_saved"] += 1


def is_eligible(outline: Outline) -> bool:
    return not outline.transient and outline.length >= MIN_TOKENS
