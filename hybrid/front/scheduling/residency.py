"""Which models are in memory. One task loads and unloads them, in the order in which requests came."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

from hybrid.front.apis.errors import ApiError
from hybrid.front.scheduling.dispatcher import STOPPING
from hybrid.front.scheduling.service import Service
from planner.plan.joint import Claim, fit_together

# Each try may cost other models their place, so a model that has failed to load rests for longer and longer.
FIRST_REST_S, LONGEST_REST_S = 5, 600


@dataclass(eq=False)
class Resident:
    service: Service
    keep_loaded: bool
    idle_s: float | None
    holds: int = 0
    """Requests that it has taken, and not finished."""
    used: float = 0
    draining: bool = False
    """It takes no new request, since it is to make way."""
    dismissed: bool = False
    waiters: list["asyncio.Future[None]"] = field(default_factory=list)
    rest_s: float = 0
    rests_until: float = 0
    failure: Exception | None = None
    keep_alive_s: float | None = None
    """What its latest request has asked for in place of `idle_s`."""
    on_gone: Callable[[], None] | None = None
    """It is set for one that leaves the server, and called when that has finished its work."""

    @property
    def stays_s(self) -> float | None:
        """After its last request. None is for ever."""
        seconds = self.idle_s or None if self.keep_alive_s is None else self.keep_alive_s
        return None if seconds == math.inf else seconds

    @property
    def claim(self) -> Claim:
        return self.service.edition.claim

    @property
    def loaded(self) -> bool:
        return self.service.state == "loaded"

    @property
    def expires(self) -> float | None:
        """By the monotonic clock."""
        if not self.loaded or self.keep_loaded or self.holds:
            return None
        if self.dismissed or self.on_gone:
            return self.used
        return None if self.stays_s is None else self.used + self.stays_s


class Residency:
    def __init__(self, residents: list[Resident], capacity: Claim) -> None:
        self._residents, self._capacity = residents, capacity
        self._wanted: list[Resident] = []
        """Those with waiters, by the first of them."""
        self._changed = asyncio.Event()
        self.closed = False
        self._returns: dict[Resident, asyncio.Task[None]] = {}

    def add(self, resident: Resident) -> None:
        self._residents.append(resident)
        resident.service.on_outdated = self._changed.set

    @asynccontextmanager
    async def holding(self, resident: Resident) -> AsyncIterator[None]:
        """The model is loaded for the length of the block."""
        admitted: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        resident.waiters.append(admitted)
        if resident not in self._residents:
            self._refuse(resident, f"{resident.service.name} has just been replaced or removed.")
        elif self.closed or time.monotonic() < resident.rests_until:
            self._refuse(resident)
        elif resident.loaded and not resident.draining and not resident.service.outdated:
            self._admit(resident)
        else:
            self._note_waiters(resident)
        try:
            await admitted
            yield
        finally:
            if admitted in resident.waiters:
                resident.waiters.remove(admitted)
                self._note_waiters(resident)
            elif not admitted.cancelled() and not admitted.exception():
                resident.holds, resident.used = resident.holds - 1, time.monotonic()
                self._changed.set()

    def dismiss(self, resident: Resident) -> None:
        """It is unloaded once it has no work, unless a request comes first."""
        resident.dismissed = True
        self._changed.set()

    def retire(self, resident: Resident, on_gone: Callable[[], None]) -> None:
        """It answers the requests that it has, and then leaves for good."""
        resident.on_gone, resident.keep_loaded = on_gone, False
        if returning := self._returns.pop(resident, None):
            returning.cancel()
        self._changed.set()

    def load_soon(self, resident: Resident) -> None:
        self._returns[resident] = asyncio.create_task(self._bring_back(resident))

    def close(self) -> None:
        self.closed = True
        for task in self._returns.values():
            task.cancel()
        for resident in self._residents:
            self._refuse(resident)

    async def run(self) -> None:
        while True:
            self._changed.clear()
            if not await self._step():
                deadlines = [each.expires for each in self._residents if each.expires]
                with suppress(TimeoutError):
                    async with asyncio.timeout(min(deadlines) - time.monotonic() if deadlines else None):
                        await self._changed.wait()

    async def _step(self) -> bool:
        """False if there is nothing to do for now."""
        for each in self._residents:
            if each.on_gone and not (each.loaded or each.waiters):
                self._residents.remove(each)
                await asyncio.to_thread(each.on_gone)
                return True
        loaded = [each for each in self._residents if each.loaded]
        if outdated := [each for each in loaded if each.service.outdated]:
            # Their requests end at once, and must have gone before another model takes their place.
            return not outdated[0].holds and await self._withdraw(outdated[0])
        first = self._wanted[0] if self._wanted else None
        if not first or first.loaded:  # whatever they were making way for has come, or has given up
            for each in loaded:
                each.draining = False
                self._admit(each)
            if first:
                return True
        for each in loaded:
            if each.expires and each.expires <= time.monotonic():
                why = "has left" if each.on_gone else "was asked to" if each.dismissed else "was idle"
                return await self._unload(each, f"since it {why}")
        if not first:
            return False
        if first.service.outdated:  # what it displaces depends on its new plan
            await self._tried(first, first.service.reread)
            return True
        leaving = self._in_the_way(first, loaded)
        for each in leaving:
            each.draining = True
        if not leaving:
            return await self._load(first)
        if not any(each.holds for each in leaving):
            return await self._unload(leaving[0], f"to make room for {first.service.name}")
        staying = [each for each in loaded if each not in leaving]
        for other in self._wanted[1:]:  # one that is in nobody's way need not wait for all this
            ready = not (other.loaded or other.service.outdated)
            if ready and self._fit(other, *loaded) and self._fit(other, first, *staying):
                return await self._load(other)
        return False

    def _fit(self, *residents: Resident) -> bool:
        return fit_together((each.claim for each in residents), self._capacity)

    def _in_the_way(self, wanted: Resident, loaded: Sequence[Resident]) -> list[Resident]:
        """Those without work go first, then those that are making way already, then by their last use."""
        movable = (each for each in loaded if not each.keep_loaded)
        kept = [each for each in self._residents if each.keep_loaded and each is not wanted]
        leaving = []
        for each in sorted(movable, key=lambda x: (x.holds > 0, not x.draining, x.used), reverse=True):
            if self._fit(wanted, each, *kept):
                kept.append(each)
            else:
                leaving.append(each)
        return leaving

    async def _unload(self, resident: Resident, why: str) -> bool:
        await resident.service.unload()
        resident.draining = resident.dismissed = False
        resident.service.journal.event(f"Unloaded, {why}.")
        return True

    async def _withdraw(self, resident: Resident) -> bool:
        """A model that is meant to stay loaded comes back without a request."""
        await self._unload(resident, f"since {resident.service.outdated}")
        if (resident.keep_loaded or len(self._residents) == 1) and not (self.closed or resident.on_gone):
            self.load_soon(resident)
        return True

    async def _bring_back(self, resident: Resident) -> None:
        while True:
            with suppress(ApiError):
                async with self.holding(resident):
                    return
            if not (resident.keep_loaded or len(self._residents) == 1):
                return
            await asyncio.sleep(resident.rests_until - time.monotonic())

    async def _tried(self, resident: Resident, step: Callable[[], Awaitable[None]]) -> bool:
        """Whether this step of loading has succeeded."""
        try:
            await step()
        except Exception as error:  # it is this model's alone
            resident.failure = error
            resident.rest_s = min(LONGEST_REST_S, max(FIRST_REST_S, 2 * resident.rest_s))
            resident.rests_until = time.monotonic() + resident.rest_s
            if len(self._residents) > 1 or resident.used:
                resident.service.journal.event(f"NOT LOADED: {resident.service.problem}")
            self._refuse(resident)
            return False
        return True

    async def _load(self, resident: Resident) -> bool:
        service, began, is_first = resident.service, time.monotonic(), not resident.used
        if not await self._tried(resident, service.load):
            return True
        resident.failure, resident.rest_s, resident.used = None, 0, time.monotonic()
        if len(self._residents) > 1 or not is_first:
            service.journal.event(f"Loaded in {resident.used - began:.2f} s.")
        if self._wanted[:1] == [resident]:
            for each in self._residents:
                each.draining = False
        for each in self._residents:
            if each.loaded and not each.draining:
                self._admit(each)
        return True

    def _admit(self, resident: Resident) -> None:
        for waiter in resident.waiters:
            if not waiter.done():
                waiter.set_result(None)
                resident.holds, resident.dismissed = resident.holds + 1, False
        self._forget_waiters(resident)

    def _refuse(self, resident: Resident, message: str = "") -> None:
        service, after_s = resident.service, max(1, round(resident.rests_until - time.monotonic()))
        message = (
            STOPPING if self.closed else message or f"{service.name} cannot be loaded. {service.problem}"
        )
        for waiter in resident.waiters:
            if not waiter.done():
                waiter.set_exception(ApiError(503, message, retry_after_s=after_s))
        self._forget_waiters(resident)

    def _forget_waiters(self, resident: Resident) -> None:
        resident.waiters.clear()
        if resident in self._wanted:
            self._note_waiters(resident)

    def _note_waiters(self, resident: Resident) -> None:
        resident.service.awaiting_load = len(resident.waiters)
        if resident.waiters and resident not in self._wanted:
            self._wanted.append(resident)
        elif not resident.waiters and resident in self._wanted:
            self._wanted.remove(resident)
        self._changed.set()
