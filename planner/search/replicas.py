"""Independent copies of a model, which serve many users without waiting for each other."""

import math
from collections.abc import Iterator, Sequence

from planner.common.errors import HybridError
from planner.hardware.device import Device, grouped
from planner.plan.record import Plan
from planner.search.choose import Planner

MANY_USERS = 4
WORTHWHILE_GAIN = 0.1  # copies share no prompt cache


def best_plan(planner: Planner) -> Plan:
    request = planner.job.request
    if (request.replicas or 1) > 1:
        return _copies(_planners(planner, request.replicas or 1))
    plan = planner.best()
    plan = plan.but(notes=(*plan.notes, cost)) if (cost := planner.cost_of_options(plan)) else plan
    placed_by_hand = request.strategy or request.devices or request.lead or request.split
    divided = (request.context_parallel or 1) > 1
    if request.replicas or placed_by_hand or divided or request.workload.users < MANY_USERS:
        return plan
    counts = {n for alike in _alike(planner) for n in range(2, len(alike) + 1) if len(alike) % n == 0}
    options = [_planners(planner, count) for count in sorted(counts) if count <= request.workload.users]
    seconds, planners = min(_priced(options, plan), key=lambda pair: pair[0], default=(math.inf, []))
    if seconds > plan.predicted.workload_s * (1 - WORTHWHILE_GAIN):
        return plan
    try:
        copies = _copies(planners)
    except HybridError:  # a dry run has shown that they do not fit
        return plan
    ratio = plan.predicted.workload_s / copies.predicted.workload_s
    return copies.but(
        notes=(*copies.notes, f"One copy, as {plan.strategy}, would take {ratio:.2f} times as long.")
    )


def _priced(options: Sequence[list[Planner]], whole: Plan) -> Iterator[tuple[float, list[Planner]]]:
    """Copies are no reason to give up context or precision."""
    for planners in options:
        for choice in planners[0].search().choices[:1]:
            settings = choice.job.settings
            if (
                settings.context >= min(whole.context, planners[0].job.settings.context)
                and settings.kv_type == whole.kv_type
            ):
                yield choice.price.seconds, planners


def _alike(planner: Planner) -> list[list[Device]]:
    return grouped(planner.job.devices.values(), lambda device: device.product)


def _planners(planner: Planner, count: int) -> list[Planner]:
    """Each copy gets as many of each sort of device."""
    shares = [
        [
            device
            for alike in _alike(planner)
            for device in alike[n * (len(alike) // count) :][: len(alike) // count]
        ]
        for n in range(count)
    ]
    if not shares[0]:
        raise HybridError(
            f"--replicas {count} needs {count} devices of one sort.",
            "--cpu-domains N divides the CPU into N devices.",
        )
    busy = {device.id: device for device in planner.job.rates.at_once([d for share in shares for d in share])}
    return [planner.for_copy([busy[device.id] for device in share], count) for share in shares]


def _copies(planners: Sequence[Planner]) -> Plan:
    first, *others = (planner.best() for planner in planners)
    return first.but(replicas=tuple(others))
