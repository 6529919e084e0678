"""Divides work among unlike devices."""

from collections.abc import Sequence

from planner.devices import Device
from planner.job import Job, Unfit

# Memory bandwidth in GB/s, to the nearest order of magnitude.
CORE_SPEED, CPU_SPEED, CARD_SPEED = 10, 100, 800


def speeds(job: Job, devices: Sequence[Device]) -> list[float]:
    """How much of the work each device should get: `--split`, or else in proportion to its speed."""
    if not job.split:
        return [
            min(CPU_SPEED, CORE_SPEED * len(device.cpus) or CPU_SPEED)
            if device.in_host_memory
            else CARD_SPEED
            for device in devices
        ]
    if len(job.split) != len(devices):
        raise Unfit(f"--split has {len(job.split)} shares for {len(devices)} devices")
    return list(job.split)


def fill(total: float, weights: Sequence[float], limits: Sequence[float]) -> list[float]:
    """Parts of `total` in proportion to `weights`; what a part's limit turns away goes to the others."""
    parts = [0.0] * len(weights)
    waiting = sorted((n for n in range(len(weights)) if weights[n] > 0), key=lambda n: limits[n] / weights[n])
    for position, n in enumerate(waiting):
        parts[n] = max(0, min(limits[n], total * weights[n] / sum(weights[m] for m in waiting[position:])))
        total -= parts[n]
    return parts


def whole(parts: Sequence[float], total: int) -> list[int]:
    """Whole numbers that add up to `total`, as near as can be to the proportions of `parts`."""
    exact = [part * total / sum(parts) for part in parts]
    counts = [int(value) for value in exact]
    for n in sorted(range(len(parts)), key=lambda n: counts[n] - exact[n])[: total - sum(counts)]:
        counts[n] += 1
    return counts
