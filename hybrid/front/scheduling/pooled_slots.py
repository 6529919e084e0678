"""Chooses a request's slot in an engine whose slots share one KV pool.

There the first rule in `slots` does not hold: an idle slot is not copied, since the engine would then empty
it. So a prompt cannot be started from a copy of another slot. When the pool is full, the engine drops idle
slots without saving them.
"""

from collections import deque
from dataclasses import replace

from hybrid.front.conversation.outline import Outline
from hybrid.front.conversation.template import Template
from hybrid.front.scheduling.slots import MAX_PARKED, NEGLIGIBLE, Cached, Seat, Slots, swaps, worth
from planner.plan.record import Plan


class PooledSlots(Slots):
    def __init__(self, plan: Plan, template: Template) -> None:
        super().__init__(plan, template)
        self._overwritten: deque[Cached] = deque(maxlen=MAX_PARKED)
        """Those whose ends were lost to a prompt that began as they did."""

    def at_hand(self, outline: Outline) -> list[Outline]:
        usable = [each for each in self.idle() if self._may_overwrite(each, outline)]
        parked = [x for x in self._parked if self.fits(x) and not swaps(x, outline.shared(x.outline))]
        return [each.outline for each in (*usable, *parked)]

    def _place(self, outline: Outline, shared: dict[Cached, int]) -> Seat:
        idle, spare = self.idle(), self._spares()[0]
        usable = [each for each in idle if self._may_overwrite(each, outline)]
        held = max(usable, key=lambda each: (shared[each], -each.lost(shared[each])), default=None)
        loadable = (each for each in self._parked if self.fits(each) and not swaps(each, shared[each]))
        parked = max(loadable, key=lambda each: (shared[each], each.used), default=None)
        if parked and shared[parked] > NEGLIGIBLE + (shared[held] if held else 0):
            return self._load(spare, parked, shared[parked])
        if held and held.lost(shared[held]) <= min(NEGLIGIBLE, shared[held]):
            return Seat(idle[held], named=True, continued=held)
        if held and shared[held] > NEGLIGIBLE:
            if not swaps(held, shared[held]):  # so it does not reach the prompt cache
                self._overwritten.append(held)
                self._held[idle[held]] = None
            return Seat(idle[held], named=True)
        there = self._held[spare]
        unsaved = there and not swaps(there, shared[there]) and there.lost(shared[there]) > NEGLIGIBLE
        return Seat(spare, named=True, preparations=(self._fill(spare),) if unsaved else ())

    def _may_overwrite(self, held: Cached, outline: Outline) -> bool:
        """Most prompts that differ near the end replace the earlier one. Two that take turns are parted."""
        shared = outline.shared(held.outline)
        if held.lost(shared) <= NEGLIGIBLE:
            return True
        returns = any(outline.shared(each.outline) > shared + NEGLIGIBLE for each in self._overwritten)
        return not returns and (held.lost(shared) <= shared or (swaps(held, shared) and self.fits(held)))

    def _within(self, seat: Seat, room_tokens: int) -> Seat:
        """Fillers move idle slots to the prompt cache, before the engine would drop them."""
        steps = []
        while (idle := self.idle()) and sum(each.tokens for each in idle) > room_tokens:
            slot = idle[min(idle, key=worth)]
            self._park(slot)
            steps.append(self._fill(slot))
        return replace(seat, preparations=(*steps, *seat.preparations))
