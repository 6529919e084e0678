"""The whole model on one device."""

from collections.abc import Iterator, Sequence

from planner.devices import Device
from planner.job import Job, Unfit
from planner.placement import Single


def propose(job: Job, devices: Sequence[Device], with_experts: bool = True) -> Iterator[Single]:
    if len(devices) != 1:
        raise Unfit(f"single takes one device, not {len(devices)}")
    yield Single(device=devices[0].id)
