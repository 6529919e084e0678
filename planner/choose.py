"""Chooses a plan: enumerate placements, keep the first that fits, and confirm it with a dry run."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from planner import memory, settings
from planner.assemble import assemble
from planner.devices import Device, host_capacity, usable_devices
from planner.engine_facts import MAX_DEVICES
from planner.errors import HybridError
from planner.job import Correction, Job, Unfit
from planner.machine import Machine
from planner.model import Model
from planner.placement import Placement, Single, Strategy
from planner.plan import HOST, Candidate, Plan, Usage
from planner.request import Request
from planner.strategies import pipeline, single, tensor

DryRun = Callable[[Plan], Mapping[str, Usage]]
STRATEGIES: dict[Strategy, Callable[[Job, Sequence[Device]], Placement]] = {
    "single": single.place,
    "pp": pipeline.place,
    "tp": tensor.place,
}
MAX_DRY_RUNS = 6
SPARE_CACHE_SHARE = 0.25  # defaults grow only while the cache stays within this share of the devices
TRUSTED_CACHE_ERROR = 0.1


@dataclass(frozen=True)
class _Choice:
    job: Job
    placement: Placement
    candidates: tuple[Candidate, ...]


class NothingFits(HybridError):
    pass


def choose(machine: Machine, model: Model, request: Request, dry_run: DryRun | None = None) -> Plan:
    job = Job(
        model=model,
        settings=settings.first_settings(model, request),
        devices={device.id: device for device in usable_devices(machine, request)},
        host_bytes=host_capacity(machine),
        draft=request.draft,
        projector_bytes=request.projector.stat().st_size if request.projector else 0,
        split=request.split,
    )
    if dry_run is None:
        choice = _choose(job, request)
        return _plan(choice, request, memory.footprint(choice.placement, choice.job))
    return _confirmed(job, request, dry_run)


def _confirmed(job: Job, request: Request, dry_run: DryRun) -> Plan:
    """Plans again with what each dry run shows, until one fits."""
    for attempt in range(MAX_DRY_RUNS):
        try:
            choice, guessed = _choose(job, request), False
        except NothingFits:
            if attempt:
                raise
            # Headers overstate some caches, such as sliding windows. Ask the engine before refusing.
            choice, guessed = _Choice(job, Single(device=next(iter(job.devices))), ()), True
        estimate = memory.footprint(choice.placement, choice.job)
        usage = dry_run(_plan(choice, request, estimate))
        before, job = job.correction, replace(job, correction=_correction(choice, estimate, usage))
        try:
            memory.require_fit(usage, job)
        except Unfit as error:
            reason = error
            continue
        if not guessed and job.correction.cache_scale >= before.cache_scale * (1 - TRUSTED_CACHE_ERROR):
            return _plan(choice, request, usage)
        reason = Unfit("the engine's figures did not settle")
    raise _nothing_fits(job, request, str(reason))


def _correction(choice: _Choice, estimate: Mapping[str, Usage], usage: Mapping[str, Usage]) -> Correction:
    job = choice.job
    estimated, measured = (sum(part.context_bytes for part in parts.values()) for parts in (estimate, usage))
    scale = job.correction.cache_scale * (measured / estimated if estimated else 1)
    extra = dict(job.correction.extra_bytes)
    rescaled = memory.footprint(choice.placement, replace(job, correction=Correction(scale, extra)))
    for name in choice.placement.devices:
        missed = usage[name].total - rescaled[name].total
        # Once a device has overflowed its figure only grows, so that the search cannot go in circles.
        extra[name] = extra[name] + max(0, missed) if name in extra else missed
    return Correction(scale, extra)


def _plan(choice: _Choice, request: Request, usage: Mapping[str, Usage]) -> Plan:
    return assemble(choice.job, choice.placement, request, {HOST: Usage(), **usage}, choice.candidates)


def _choose(job: Job, request: Request) -> _Choice:
    for tried in (job.settings, *settings.smaller(job.settings, request)):
        job = replace(job, settings=tried)
        candidates: list[Candidate] = []
        for strategy, devices in _enumerate(job, request):
            names = tuple(device.id for device in devices)
            try:
                placement = _place(job, strategy, devices)
            except Unfit as reason:
                candidates.append(Candidate(strategy=strategy, devices=names, verdict=str(reason)))
                continue
            candidates.append(Candidate(strategy=strategy, devices=names, verdict="chosen"))
            return _grown(_Choice(job, placement, tuple(candidates)), devices, request)
    closest = max(candidates, key=lambda candidate: len(candidate.devices))
    raise _nothing_fits(job, request, closest.verdict)


def _place(job: Job, strategy: Strategy, devices: Sequence[Device]) -> Placement:
    if len(devices) > MAX_DEVICES:
        raise Unfit(f"one worker takes at most {MAX_DEVICES} devices")
    placement = STRATEGIES[strategy](job, devices)
    memory.require_fit(memory.footprint(placement, job), job)
    return placement


def _enumerate(job: Job, request: Request) -> Iterator[tuple[Strategy, list[Device]]]:
    """Best first: the fewest and largest cards, then cards with the CPU, then the CPU alone."""
    everything = list(job.devices.values())
    if request.devices and (request.strategy != "single" or len(everything) == 1):
        yield request.strategy or ("pp" if len(everything) > 1 else "single"), everything
        return
    by_size = sorted(everything, key=lambda device: -device.capacity_bytes)
    cards = [device for device in by_size if not device.in_host_memory]
    integrated = [device for device in by_size if device.in_host_memory and not device.is_cpu]
    cpus = [device for device in everything if device.is_cpu]
    if request.strategy == "single":
        yield from (("single", [device]) for device in (*cards, *integrated, *cpus))
    elif request.strategy:
        groups = [group for group in (cards, cpus + cards, cpus) if len(group) > 1] or [everything]
        yield from ((request.strategy, group) for group in groups)
    else:
        groups = [cards[:n] for n in range(1, len(cards) + 1)]
        groups += [cpus[:n] + cards for n in range(1, len(cpus) + 1) if cards]
        groups += [[device] for device in (*integrated, *cpus)] + [cpus[:n] for n in range(2, len(cpus) + 1)]
        yield from (("pp" if len(group) > 1 else "single", group) for group in groups)


def _grown(choice: _Choice, devices: Sequence[Device], request: Request) -> _Choice:
    """Spends spare memory on slots and context, unless that would move weights."""
    budget = SPARE_CACHE_SHARE * sum(device.capacity_bytes for device in devices)
    for step in settings.larger(choice.job.settings, choice.job.model, request):
        job = replace(choice.job, settings=step)
        try:
            usage = memory.footprint(choice.placement, job)
            memory.require_fit(usage, job)
        except Unfit:
            break
        if sum(part.context_bytes for part in usage.values()) > budget:
            break
        choice = replace(choice, job=job)
    return choice


def _nothing_fits(job: Job, request: Request, reason: str) -> NothingFits:
    how = f" as {request.strategy}" if request.strategy else ""
    remedy = "Try a smaller --ctx or --parallel, --kv-type q8_0, more devices, or a smaller quantisation."
    if len(job.devices) == 1 and request.strategy not in (None, "single"):
        remedy = "--cpu-domains N divides the CPU into N devices."
    return NothingFits(
        f"{job.model.name} cannot run{how} with {job.settings.context:,} tokens of context: {reason}.",
        remedy if "short)" in reason or "devices" in reason else "",
    )
