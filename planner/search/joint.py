"""Plans several models for one machine: which are loaded together, and how much each may take."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from planner.common.errors import HybridError
from planner.hardware.machine import Machine
from planner.model.facts import Model
from planner.plan.joint import Claim, JointPlan, Part, fit_together, left_by
from planner.plan.record import Plan
from planner.search import claims

TOLERATED_SLOWDOWN = 1.15  # a model that would lose more by making room for others takes turns with them


@dataclass(frozen=True, eq=False)
class Member:
    name: str
    model: Model
    keep_loaded: bool
    plan: Callable[[Machine, bool], Plan]
    """Its best plan on a machine. If the flag is set, spare memory goes to slots, context and caches."""


@dataclass(frozen=True)
class _Placed:
    plan: Plan
    claim: Claim


class JointPlanner:
    def __init__(self, machine: Machine, members: Sequence[Member], caps: Mapping[str, int]) -> None:
        self.machine, self.members, self.capacity = machine, members, claims.capacity(machine, caps)
        self.rooms: dict[str, Claim] = {}
        """What each model was planned within, by name."""
        self._alone: dict[Member, Plan] = {}
        self._lean: dict[Member, _Placed] = {}
        self._problems: dict[Member, str] = {}

    def plan(self) -> JointPlan:
        """Small models come first: they cost a large one little, and swapping it out for them costs much."""
        resident: list[Member] = []
        companions: dict[Member, list[Member]] = {}
        for member in sorted(self.members, key=lambda each: (not each.keep_loaded, each.model.size_bytes)):
            try:
                self._alone[member] = member.plan(claims.with_only(self.machine, self.capacity), False)
                beside = self._place(member, resident)
            except HybridError as error:
                self._problems[member] = str(error)
                continue
            if beside == resident:
                resident.append(member)
            else:
                companions[member] = beside
        groups = [resident, *([*beside, member] for member, beside in companions.items())]
        parts = (self._part(member, groups, companions.get(member)) for member in self.members)
        return JointPlan(capacity_bytes=self.capacity, models=tuple(parts))

    def _place(self, member: Member, resident: Sequence[Member]) -> list[Member]:
        """Finds its smallest good plan, beside as many of the resident models as can stay. Returns those."""
        kept = sum(each.keep_loaded for each in resident)
        for count in range(len(resident), kept, -1):
            with suppress(HybridError):
                placed = self._beside(member, resident[:count])
                if is_as_good(placed.plan, self._alone[member]):
                    self._lean[member] = placed
                    return list(resident[:count])
        try:
            self._lean[member] = self._beside(member, resident[:kept])
        except HybridError as error:
            names = ", ".join(each.name for each in resident[:kept]) or "nothing"
            raise HybridError(f"Beside {names}, which stays loaded: {error.cause}", error.remedy) from error
        return list(resident[:kept])

    def _beside(self, member: Member, others: Sequence[Member]) -> _Placed:
        room = left_by((self._lean[each].claim for each in others), self.capacity)
        with suppress(HybridError):
            return self._within(member, self._alone[member], room)
        return self._within(member, member.plan(claims.with_only(self.machine, room), False), room)

    def _within(self, member: Member, plan: Plan, room: Claim) -> _Placed:
        claim = claims.claim_of(plan, member.model, self.machine, room)
        if not fit_together([claim], room):
            raise HybridError(f"{member.name} does not fit.")
        return _Placed(plan, claim)

    def _part(self, member: Member, groups: Sequence[list[Member]], beside: list[Member] | None) -> Part:
        if member in self._problems:
            return Part(name=member.name, problem=self._problems[member], resident=False)
        shares = [dict(self._share(member, group)) for group in groups if member in group]
        room = self.rooms[member.name] = {name: min(each[name] for each in shares) for name in self.capacity}
        placed = self._lean[member]
        with suppress(HybridError):
            grown = self._within(member, member.plan(claims.with_only(self.machine, room), True), room)
            placed = grown if grown.plan.context >= placed.plan.context else placed
        return Part(
            name=member.name,
            plan=placed.plan,
            claim_bytes=dict(placed.claim),
            keep_loaded=member.keep_loaded,
            resident=beside is None,
            displaces=() if beside is None else tuple(x.name for x in groups[0] if x not in beside),
        )

    def _share(self, member: Member, group: Sequence[Member]) -> Iterator[tuple[str, int]]:
        """Each device is divided among a group by what each of them needs of it."""
        for name, size in self.capacity.items():
            needed = sum(self._lean[each].claim.get(name, 0) for each in group)
            yield name, size * self._lean[member].claim.get(name, 0) // max(1, needed)


def is_as_good(plan: Plan, alone: Plan) -> bool:
    whole = plan.context >= alone.context and plan.slots >= alone.slots and plan.kv_type == alone.kv_type
    return whole and plan.predicted.workload_s <= TOLERATED_SLOWDOWN * alone.predicted.workload_s
