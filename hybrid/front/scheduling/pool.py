"""Gives each request a slot on one of the model's copies, or a place in the queue."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

from backends.supervision.supervisor import Down, Serving, Supervisor
from hybrid.front.apis.call import Call
from hybrid.front.apis.errors import ApiError
from hybrid.front.conversation.template import Template
from hybrid.front.scheduling.demand import Demand, Needs
from hybrid.front.scheduling.disk.cache import DiskCache
from hybrid.front.scheduling.disk.keeper import Keeper, Visit, is_eligible
from hybrid.front.scheduling.pooled_slots import PooledSlots
from hybrid.front.scheduling.slots import Seat, Slots

OUTAGE_LIMIT_S = 300  # how long a request waits while no copy is serving
EXIT_LIMIT_S = (
    7  # for the engines to save their slots. Docker kills a container 10 s after it asks it to stop.
)
STOPPING = "The server is stopping."


@dataclass(frozen=True)
class _Copy:
    serving: Serving
    slots: Slots
    keeper: Keeper | None
    running: "dict[_Waiter, Demand]" = field(default_factory=dict)
    """Those that have a slot."""


@dataclass
class Grant:
    serving: Serving
    seat: Seat | None
    """None for a call that needs no slot."""
    refused: bool = False
    """The engine did not start on it."""
    alone: bool = False
    """No other request runs on its engine."""


@dataclass(eq=False)
class _Waiter:
    call: Call
    needs: Needs | None
    """None if it takes no slot."""
    alone: bool
    granted: "asyncio.Future[Grant]"
    copy: _Copy | None = None
    visit: Visit | None = None


class Pool:
    def __init__(self, supervisors: Sequence[Supervisor], max_queue: int, disk: DiskCache | None) -> None:
        self.supervisors, self.max_queue, self.disk = supervisors, max_queue, disk
        self.closed = False
        self._queue: deque[_Waiter] = deque()
        self.template: Template | None = None
        """Set once every copy has loaded, and so before the first request."""
        self._copies: dict[Supervisor, _Copy] = {}
        self._under_way: set[asyncio.Timeout] = set()
        self._reserved: set[Serving] = set()
        """Each for a request that has to run alone."""
        self._request_s = 1.0
        self._outage: asyncio.TimerHandle | None = None

    @property
    def waiting(self) -> int:
        return len(self._queue)

    def serving(self) -> dict[Supervisor, Serving]:
        states = ((supervisor, supervisor.state) for supervisor in self.supervisors)
        return {
            k: s
            for k, s in states
            if isinstance(s, Serving) and not (s.doubted or s.fault or k.is_retiring(s))
        }

    def prefills(self) -> list[dict[str, int | None]]:
        """The prompts that are being read. A length is None until it has been counted."""
        found: list[dict[str, int | None]] = []
        for copy in self._copies.values():
            seats = {each: each.granted.result().seat for each in copy.running}
            sure = copy.slots.can_place
            by_slot = {seat.slot: each.needs for each, seat in seats.items() if seat and sure}
            for slot, read in copy.serving.watchdog.reading.items() if seats else ():
                if needs := by_slot.get(slot):
                    needs.count(copy.serving.engine.socket)
                if needs or not sure:
                    lengths = needs.lengths if needs else None
                    found.append({"read_tokens": read, "prompt_tokens": lengths[0] if lengths else None})
        return found

    def require_room(self) -> None:
        # With a pool, a slot may be free while requests wait for memory.
        free = not self._queue and any(s.requests < k.plan.slots for k, s in self.serving().items())
        if self.waiting >= self.max_queue and not free:
            slots = sum(supervisor.plan.slots for supervisor in self.supervisors)
            after_s = min(60, max(1, round(self._request_s / slots)))
            raise ApiError(
                429, f"The server is busy, and {self.waiting} requests are waiting.", "queue_full", after_s
            )

    @asynccontextmanager
    async def slot(self, call: Call, needs_slot: bool, again: bool, alone: bool) -> AsyncIterator[Grant]:
        """A request that is tried `again` keeps its turn."""
        if self.disk and self.template and call.outline and is_eligible(call.outline):
            await self.disk.look(next((each.engine for each in self.serving().values()), None), self.template)
        needs = Needs(call) if needs_slot else None
        if needs and any(each.plan.is_overbooked for each in self.supervisors):
            await needs.count(next((each.engine.socket for each in self.serving().values()), None))
        waiter = _Waiter(call, needs, alone, asyncio.get_running_loop().create_future())
        if needs_slot and not again:
            self.require_room()
        self._queue.appendleft(waiter) if again or not needs_slot else self._queue.append(waiter)
        self.dispatch()
        start = time.monotonic()
        try:
            grant = await waiter.granted
            start = time.monotonic()
            async with self._until_closed():
                if waiter.copy and waiter.copy.keeper and waiter.visit:
                    grant.seat = await waiter.copy.keeper.prepared(waiter.visit)
                yield grant
        finally:
            if waiter in self._queue:
                self._queue.remove(waiter)
            elif copy := waiter.copy:
                grant = waiter.granted.result()
                grant.serving.requests -= 1
                copy.running.pop(waiter, None)
                copy.serving.engine.set_crowded(len(copy.running) > 1)
                self._reserved -= {grant.serving} if grant.alone else set()
                if grant.seat:
                    copy.slots.release(grant.seat, grant.refused)
                if copy.keeper and waiter.visit:
                    copy.keeper.release(waiter.visit)
                self._request_s += (time.monotonic() - start - self._request_s) / 8
            self.dispatch()

    def share(self, grant: Grant) -> None:
        """Lets other requests join one that has run alone."""
        if grant.alone:
            grant.alone = False
            self._reserved.discard(grant.serving)
            self.dispatch()

    @asynccontextmanager
    async def _until_closed(self) -> AsyncIterator[None]:
        limit = asyncio.timeout(0 if self.closed else None)
        self._under_way.add(limit)
        try:
            async with limit:
                yield
        except TimeoutError:
            if not limit.expired():
                raise
            raise ApiError(503, STOPPING) from None
        finally:
            self._under_way.remove(limit)

    async def close(self) -> None:
        """Ends every request at once with an error, then has the engines save their slots, and stops them."""
        self.closed = True
        for supervisor in self.supervisors:
            supervisor.on_change = lambda: None
        self.dispatch()
        keepers = [copy.keeper for copy in self._copies.values() if copy.keeper]
        for keeper in keepers:
            keeper.stop()
        for limit in self._under_way:
            limit.reschedule(0)
        with suppress(TimeoutError):
            async with asyncio.timeout(EXIT_LIMIT_S):
                while self._under_way:
                    await asyncio.sleep(0.01)
                await asyncio.gather(*(keeper.save_all() for keeper in keepers))
        for supervisor in self.supervisors:
            supervisor.stop()
        await asyncio.gather(*(keeper.finish() for keeper in keepers))

    def dispatch(self) -> None:
        """Call whenever a supervisor's state changes. By shared prefix, then by load."""
        serving = self.serving()
        if self.closed or all(isinstance(k.state, Down) and not k.state.has_plan for k in self.supervisors):
            return self._refuse_all()
        if (serving or not self._queue) and self._outage:
            self._outage.cancel()
            self._outage = None
        elif not serving and self._queue and not self._outage:
            self._outage = asyncio.get_running_loop().call_later(OUTAGE_LIMIT_S, self._refuse_all)
        while self._queue:
            waiter = self._queue[0]
            if waiter.needs and (refusal := waiter.needs.refusal([each.plan for each in self.supervisors])):
                if not self._queue.popleft().granted.cancelled():
                    waiter.granted.set_exception(refusal)
                continue
            free = [k for k, state in serving.items() if self._can_take(waiter, k, state)]
            if not free:
                break
            if not self._queue.popleft().granted.cancelled():
                waiter.granted.set_result(self._grant(waiter, {k: serving[k] for k in free}))
        return None

    def _can_take(self, waiter: _Waiter, supervisor: Supervisor, serving: Serving) -> bool:
        plan = supervisor.plan
        if waiter.needs and (needed := waiter.needs.on(plan).most_tokens):
            promised = sum(each.most_tokens for each in self._copy(supervisor, serving).running.values())
            if promised + needed > plan.cache_tokens:
                return False
        if waiter.alone or serving in self._reserved:
            return not serving.requests
        return not waiter.needs or serving.requests < plan.slots

    def _grant(self, waiter: _Waiter, free: dict[Supervisor, Serving]) -> Grant:
        def merit(copy: _Copy) -> tuple[int, int, float]:
            return copy.slots.shared(waiter.call.outline), -copy.serving.requests, -copy.slots.used

        copies = {supervisor: self._copy(supervisor, state) for supervisor, state in free.items()}
        chosen = max(copies, key=lambda each: merit(copies[each])) if len(copies) > 1 else next(iter(copies))
        copy = waiter.copy = copies[chosen]
        copy.serving.requests += 1
        if waiter.alone:
            self._reserved.add(copy.serving)
        seat = None
        if waiter.needs:
            copy.running[waiter] = waiter.needs.on(chosen.plan)
            copy.serving.engine.set_crowded(len(copy.running) > 1)
            room = chosen.plan.cache_tokens - sum(each.prompt_tokens for each in copy.running.values())
            waiter.visit = copy.keeper.take(waiter.call, room) if copy.keeper else None
            seat = waiter.visit.seat if waiter.visit else copy.slots.take(waiter.call, room)
        return Grant(copy.serving, seat, alone=waiter.alone)

    def _copy(self, supervisor: Supervisor, state: Serving) -> _Copy:
        """Each engine process has its own."""
        assert self.template
        if not (known := self._copies.get(supervisor)) or known.serving is not state:
            if known and known.keeper:
                known.keeper.stop()
            plan = state.engine.launch.plan
            slots = (PooledSlots if plan.kv_pool and plan.slots > 1 else Slots)(plan, self.template)
            keeper = Keeper(self.disk, state, slots) if self.disk else None
            self._copies[supervisor] = _Copy(state, slots, keeper)
        return self._copies[supervisor]

    def _refuse_all(self) -> None:
        self._outage = None
        reasons = (
            supervisor.state.reason for supervisor in self.supervisors if isinstance(supervisor.state, Down)
        )
        message = STOPPING if self.closed else next(reasons, "The model is loading.").splitlines()[0]
        while self._queue:
            if not (granted := self._queue.popleft().granted).done():
                granted.set_exception(ApiError(503, message))
