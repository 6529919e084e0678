"""Chooses a plan: search, give things up until something fits, and confirm it with a dry run."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache

from planner.common.errors import HybridError
from planner.hardware.device import Device, Sort
from planner.hardware.machine import ASSUMED_DRIVE, Drive, Machine
from planner.model.facts import Model
from planner.plan.placement import Placement, Single, lead_of
from planner.plan.record import Plan, Prediction, Usage
from planner.plan.request import Request
from planner.pricing import disk, memory
from planner.pricing.acceptance import Acceptance
from planner.pricing.job import Correction, Job
from planner.pricing.rate_table import RateTable
from planner.pricing.rates import Rates
from planner.pricing.routing import Popularity
from planner.search import explain, settings, trade
from planner.search.assemble import assemble
from planner.search.candidates import Choice, Outcome, search, surely_faster
from planner.search.devices import alternatives, host_capacity, usable_devices
from planner.search.experience import Recall, as_served, corrected, reranked
from planner.search.growth import grown
from planner.strategies.registry import strategy_of

DryRun = Callable[[Plan], Mapping[str, Usage]]
Measure = Callable[[Sequence[Device]], Mapping[Sort, Rates]]
"""Times one device of each sort, and gives the rates by sort."""

MAX_DRY_RUNS = 6
TRUSTED_CACHE_ERROR = 0.1
WORTH_A_RESTART = 0.05


class Planner:
    """Without `measure`, rates come from specifications. Without `dry_run`, memory comes from headers."""

    def __init__(
        self,
        machine: Machine,
        model: Model,
        request: Request,
        dry_run: DryRun | None = None,
        measure: Measure | None = None,
        acceptance: Acceptance | None = None,
        recall: Recall = lambda job, placement: None,
        popularity: Popularity | None = None,
        time_drive: Callable[[], Drive] | None = None,
    ) -> None:
        devices = usable_devices(machine, request)
        others = alternatives(machine, request)
        everything = [*devices, *(device for other in others for device in other)]
        everything += [device.node for device in everything if device.node]
        self.dry_run, self.recall = dry_run, recall
        self.timed = everything
        """The devices whose rates it needs."""
        self.other_devices: list[Mapping[str, Device]] = [
            {device.id: device for device in other} for other in others
        ]
        self.job = Job(
            model=model,
            request=request,
            settings=settings.first_settings(model, request),
            devices={device.id: device for device in devices},
            rates=RateTable(model, everything, measure(everything) if measure else {}),
            host_bytes=host_capacity(machine),
            projector_bytes=(request.projector_bytes or request.projector.stat().st_size)
            if request.projector
            else 0,
            learned=acceptance,
            popularity=popularity or Popularity(),
            drive=cache(time_drive or (lambda: machine.drive or ASSUMED_DRIVE)),
        )
        has_kernels = request.kernels and machine.processor.isa != "native"
        self._may_use_disk = request.from_disk is None and has_kernels
        if request.from_disk and not has_kernels:
            raise HybridError("--from-disk needs hybrid's CPU kernels, which need AVX2.")

    def best(self) -> Plan:
        """Plans again with what each dry run shows, until one fits."""
        for attempt in range(MAX_DRY_RUNS):
            outcome = self.search()
            if not outcome.choices and (attempt or not self.dry_run):
                raise explain.nothing_fits(self.job, outcome, self._fits)
            # Headers overstate some caches. Where nothing seems to fit, ask the engine before refusing.
            job, placement = self.job, self._any_placement()
            if outcome.choices:
                job, placement = grown(outcome.choices[0])
            usage = self._usage(job, placement)
            before, self.job = (
                job.correction,
                replace(self.job, correction=_correction(job, placement, usage)),
            )
            settled = self.job.correction.cache_scale >= before.cache_scale * (1 - TRUSTED_CACHE_ERROR)
            placement, usage = strategy_of(placement).filled(job, placement, usage)
            if outcome.choices and settled and memory.fits(usage, job):
                if job.settings.from_disk:  # the tier gets what the dry run has really left
                    job = replace(job, correction=self.job.correction)
                plan = assemble(
                    job, placement, usage, explain.candidates(outcome), trade.note(outcome, job.settings)
                )
                return corrected(plan, job, self.recall)
        raise HybridError(
            f"No plan for {self.job.model.name} still fitted after the engine's dry run.",
            "Leave more room: a smaller --ctx or --micro-batch, or more devices.",
        )

    def runners_up(self) -> Iterator[Plan]:
        """The other plans that fit, best first. The fastest of each strategy comes before any second one."""
        choices = self.search().choices
        firsts = {choice.placement.strategy: choice for choice in reversed(choices)}
        for choice in sorted(choices[1:], key=lambda each: firsts[each.placement.strategy] is not each):
            job, placement = grown(choice)
            placement, usage = strategy_of(placement).filled(job, placement, self._usage(job, placement))
            if memory.fits(usage, job):
                yield assemble(job, placement, usage)

    def for_copy(self, devices: Sequence[Device], copies: int) -> "Planner":
        """A planner for one of so many copies, with these devices and its share of the users and the host."""
        job, part, load = self.job, copy.copy(self), self.job.request.workload
        request = replace(job.request, devices=(), workload=load.but(users=math.ceil(load.users / copies)))
        part.other_devices = []
        part.job = replace(
            job,
            request=request,
            settings=settings.first_settings(job.model, request),
            devices={device.id: device for device in devices},
            host_bytes=job.host_bytes // copies,
            correction=Correction(job.correction.cache_scale),
        )
        return part

    def predict(self, plan: Plan) -> Prediction:
        """For this planner's workload, with a plan that was made from the same options for another."""
        job = self.job_for(plan)
        assert job, "the same options give the same devices"
        return (
            strategy_of(plan.placement)
            .price(replace(job, request=self.job.request), plan.placement)
            .prediction
        )

    def job_for(self, plan: Plan) -> Job | None:
        """With the plan's settings and workload. None if its devices are not among this planner's."""
        for devices in (self.job.devices, *self.other_devices):
            if all(each.id in devices and devices[each.id].cpus == each.cpus for each in plan.devices):
                request = replace(self.job.request, workload=plan.workload)
                return replace(self.job, request=request, settings=plan, devices=devices)
        return None

    def better_than(self, plan: Plan) -> tuple[Choice, float] | None:
        """What would be chosen now, and its share of the time of a running plan, if it is surely less.

        The plan's own memory stands in for a dry run, for which a card may have no room. Speculation is left
        out of both, since it is chosen after the placement.
        """
        if not (job := self.job_for(plan)):
            return None
        other = copy.copy(self)
        usage = disk.with_least_resident(plan, {str(device.id): device.usage for device in plan.devices})
        other.job = replace(self.job, request=job.request, correction=_correction(job, plan.placement, usage))
        if not (choices := other.search().choices):
            return None
        best, own = (
            as_served(replace(each, settings=each.settings.but(speculation="off")), placement, self.recall)
            for each, placement in ((choices[0].job, choices[0].placement), (job, plan.placement))
        )
        ratio = best.price.seconds / own.price.seconds
        return (best, ratio) if ratio <= 1 - WORTH_A_RESTART and surely_faster(best, own) else None

    def cost_of_options(self, plan: Plan) -> str | None:
        """What a placement by hand loses against the best one on the same devices."""
        request, free = self.job.request, copy.copy(self)
        free.job, free.other_devices = replace(self.job, request=request.unplaced()), []
        if request == free.job.request or not (found := free.better_than(plan)):
            return None
        placement, lead = found[0].placement, lead_of(found[0].placement)
        led = "" if lead is placement else f", led by {', '.join(lead.devices)}"
        led += explain.context_change(plan, found[0].job)
        return (
            f"The placement options cost time: this takes {1 / found[1]:.2f} times as long as "
            f"{placement.strategy} on {', '.join(placement.devices)}{led}."
        )

    def search(self) -> Outcome:
        """The disk comes last, when nothing that may be given up makes the model fit."""
        if self.job.settings.from_disk:
            return self._search(self._on_disk())
        outcome = self._search(self.job)
        if outcome.choices or not (self._may_use_disk and outcome.is_short):
            return outcome
        from_disk = self._search(self._on_disk())
        return from_disk if from_disk.choices else outcome

    def _on_disk(self) -> Job:
        """Several NUMA nodes become one device."""
        ways = (self.job.devices, *self.other_devices)
        devices = next((way for way in ways if any(each.whole_cpu for each in way.values())), ways[0])
        return replace(self.job, devices=devices, settings=self.job.settings.but(from_disk=True))

    def _search(self, job: Job) -> Outcome:
        first = outcome = search(job, self.other_devices)
        for smaller in settings.smaller(job.settings, job.model, job.request) if first.is_short else ():
            if outcome.choices:
                break
            outcome = search(job := replace(job, settings=smaller), self.other_devices)
        outcome = trade.traded(outcome, job, lambda leaner: search(leaner, self.other_devices))
        outcome.choices = reranked(outcome.choices, self.recall)
        return outcome if outcome.choices else first

    def _fits(self, context: int) -> bool:
        return bool(search(replace(self.job, settings=self.job.settings.but(context=context))).choices)

    def _any_placement(self) -> Placement:
        return Single(device=next(iter(self.job.devices.values())).id)

    def _usage(self, job: Job, placement: Placement) -> Mapping[str, Usage]:
        estimate = _footprint(placement, job)
        if not self.dry_run:
            return estimate
        plan = assemble(job, placement, estimate)
        return disk.with_least_resident(plan, self.dry_run(plan))


def _footprint(placement: Placement, job: Job) -> dict[str, Usage]:
    return strategy_of(placement).footprint(job, placement)


def _correction(job: Job, placement: Placement, usage: Mapping[str, Usage]) -> Correction:
    estimate = _footprint(placement, job)
    estimated, measured = (sum(part.context_bytes for part in parts.values()) for parts in (estimate, usage))
    scale = job.correction.cache_scale * (measured / estimated if estimated else 1)
    extra = dict(job.correction.extra_bytes)
    rescaled = _footprint(placement, replace(job, correction=Correction(scale, extra)))
    for name in placement.devices:
        missed = usage[name].total - rescaled[name].total
        # Once a device has a figure it only grows, so that the search cannot go in circles.
        extra[name] = extra[name] + max(0, missed) if name in extra else missed
    return Correction(scale, extra)
