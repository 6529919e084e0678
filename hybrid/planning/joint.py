"""From several models and their requests to a joint plan."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from backends.engine.runtime import Runtime
from backends.measure import calibration
from backends.measure.dry_run import dry_run
from backends.vendors.detection import detect
from hybrid.planning import saved_plan
from hybrid.planning.learnt import planner_with_history
from hybrid.planning.steps import plan_here, prepared
from hybrid.planning.vetting import Vetting
from planner.common.errors import HybridError
from planner.hardware.device import Device, Sort
from planner.hardware.machine import Machine
from planner.model.facts import Model
from planner.plan.joint import Claim, JointPlan, Part, fit_together, left_by
from planner.plan.record import Plan
from planner.plan.request import Request
from planner.pricing.rates import Rates
from planner.search import claims
from planner.search.choose import Planner
from planner.search.joint import JointPlanner, Member, is_as_good
from planner.search.replicas import best_plan


@dataclass(frozen=True)
class Wanted:
    name: str
    model: Model
    request: Request
    keep_loaded: bool = False
    saved: tuple[Path, Plan] | None = None
    """A plan to run as it is, and its file."""

    @property
    def workers(self) -> Sequence[str]:
        return saved_plan.workers_of(self.saved[1]) if self.saved else self.request.workers


def plan_alone(wanted: Wanted, tune: bool = False, to_run: bool = True) -> tuple[Plan, Runtime]:
    if not wanted.saved:
        return plan_here(wanted.model, wanted.request, tune, to_run)
    runtime = prepared(detect(), wanted.workers)
    return Vetting(runtime, wanted.model, to_run).required(
        saved_plan.confirm(*wanted.saved, runtime)
    ), runtime


def plan_jointly(
    wanted: Sequence[Wanted], caps: Mapping[str, int], to_run: bool = True
) -> tuple[JointPlan, Runtime, dict[str, Runtime]]:
    """With this machine, and by name the part of it that each model may use."""
    runtime = prepared(detect(), [worker for each in wanted for worker in each.workers])
    members = [
        Member(each.name, each.model, each.keep_loaded, _Planning(runtime, each, to_run)) for each in wanted
    ]
    planner = JointPlanner(runtime.machine, members, caps)
    joint = planner.plan()
    shares = {
        each.name: runtime.on(_offered(claims.with_only(runtime.machine, planner.rooms[each.name]), each))
        for each in wanted
        if each.name in planner.rooms
    }
    return joint, runtime, shares


def plan_within(wanted: Wanted, share: Runtime) -> tuple[Plan, Claim]:
    """For a model that takes another's place among several, on that one's part of the machine."""
    plan = _Planning(share, wanted)(share.machine, True)
    return plan, claims.claim_of(plan, wanted.model, share.machine, claims.capacity(share.machine, {}))


def joint_of_one(wanted: Wanted, plan: Plan, runtime: Runtime, caps: Mapping[str, int]) -> JointPlan:
    capacity = claims.capacity(runtime.machine, caps)
    claim = claims.claim_of(plan, wanted.model, runtime.machine, capacity)
    part = Part(name=wanted.name, plan=plan, claim_bytes=claim, keep_loaded=wanted.keep_loaded)
    return JointPlan(capacity_bytes=capacity, models=(part,))


def plan_late(wanted: Wanted, runtime: Runtime, others: JointPlan) -> tuple[Part, Runtime]:
    """For a model that joins running ones, whose plans stand. Where room is short, they take turns."""
    if unknown := set(wanted.workers) - {device.id.worker for device in runtime.machine.devices}:
        raise HybridError(f"The server did not start with the worker {min(unknown)}.", "Restart it.")
    planning, capacity = _Planning(runtime, wanted), others.capacity_bytes

    def within(room: Claim, grow: bool) -> tuple[Plan, Claim]:
        plan = planning(claims.with_only(runtime.machine, room), grow)
        return plan, claims.claim_of(plan, wanted.model, runtime.machine, room)

    def left_beside(parts: Iterable[Part]) -> dict[str, int]:
        return {
            name: max(0, size) for name, size in left_by((x.claim_bytes for x in parts), capacity).items()
        }

    pinned = [x for x in others.models if x.keep_loaded]
    movable = sorted(
        (x for x in others.models if x.plan and not x.keep_loaded), key=lambda x: sum(x.claim_bytes.values())
    )
    resident = [x for x in movable if x.resident]
    room, leaving = left_beside(pinned), resident
    alone = within(room, False)[0]
    for count in range(len(resident), 0, -1):  # beside as many of the small ones as it can spare
        with suppress(HybridError):
            lean, needed = within(spare := left_beside([*pinned, *resident[:count]]), False)
            if fit_together([needed], spare) and is_as_good(lean, alone):
                room = {
                    name: (size + needed.get(name, 0)) // 2 for name, size in spare.items()
                }  # more may come
                leaving = resident[count:]
                break
    plan, claim = within(room, True)
    kept = [claim, *(x.claim_bytes for x in pinned)]
    if wanted.keep_loaded and not all(fit_together([x.claim_bytes, *kept], capacity) for x in movable):
        raise HybridError(
            "Kept loaded, it would leave another model no room.", "Restart the server, to plan them together."
        )
    part = Part(
        name=wanted.name,
        plan=plan,
        claim_bytes=dict(claim),
        keep_loaded=wanted.keep_loaded,
        resident=not leaving or wanted.keep_loaded,
        displaces=tuple(x.name for x in leaving),
    )
    return part, runtime.on(_offered(claims.with_only(runtime.machine, room), wanted))


def estimate_jointly(wanted: Sequence[Wanted], caps: Mapping[str, int], machine: Machine) -> JointPlan:
    def plan(each: Wanted, room: Machine, grow: bool) -> Plan:
        return best_plan(Planner(room, each.model, replace(each.request, grow=grow)))

    members = [Member(each.name, each.model, each.keep_loaded, partial(plan, each)) for each in wanted]
    return JointPlanner(machine, members, caps).plan()


def _offered(machine: Machine, wanted: Wanted) -> Machine:
    """Without the workers that only other models were given."""
    return machine.but(devices=tuple(x for x in machine.devices if x.id.worker in ("", *wanted.workers)))


class _Planning:
    """One model is planned several times, and its devices are timed once."""

    def __init__(self, runtime: Runtime, wanted: Wanted, to_run: bool = True) -> None:
        self.runtime, self.wanted, self.vetting = runtime, wanted, Vetting(runtime, wanted.model, to_run)
        self._rates: dict[bool, dict[Sort, Rates]] = {True: {}, False: {}}  # with our kernels, and without

    def __call__(self, room: Machine, grow: bool) -> Plan:
        if saved := self.wanted.saved:
            return self.vetting.required(saved_plan.confirm(*saved, self.runtime.on(room)))
        return self.vetting.planned(replace(self.wanted.request, grow=grow), partial(self._best, room))

    def _best(self, room: Machine, request: Request) -> Plan:
        runtime, wanted = self.runtime, self.wanted
        measure = partial(self._measure, request.kernels)
        planner = planner_with_history(
            runtime, _offered(room, wanted), wanted.model, request, partial(dry_run, runtime), measure
        )
        return runtime.isolating(best_plan(planner))

    def _measure(self, kernels: bool, devices: Sequence[Device]) -> Mapping[Sort, Rates]:
        rates = self._rates[kernels]
        if any(device.sort not in rates for device in devices):
            rates |= calibration.measure(self.runtime, self.wanted.model, kernels, devices)
        return rates
