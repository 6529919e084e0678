"""Where the KV cache can be divided by position, and among which devices."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from planner.hardware.device import Device
from planner.model.engine_facts import SPARSE_ATTENTION, WITHOUT_CONTEXT_PARALLEL
from planner.pricing import cost
from planner.pricing.job import Infeasible, Job
from planner.pricing.work import attention_s


def divided(job: Job, devices: Sequence[Device], count: int) -> Job:
    """Among the so many of these devices that attend fastest."""
    if len(devices) < count:
        raise Infeasible(f"--context-parallel {count} takes {count} devices, and this has {len(devices)}")
    chosen = sorted(devices, key=lambda device: _attention_s(job, device))[:count]
    names = tuple(device.id for device in devices if device in chosen)
    return job.once(
        ("divided", names), lambda: replace(job, settings=job.settings.but(context_devices=names))
    )


def options(job: Job, devices: Sequence[Device]) -> Iterator[Job]:
    """If the user has left it open: among all the devices of the sort that attends fastest."""
    if job.request.context_parallel or job.settings.context_devices:
        return
    fastest = min(devices, key=lambda device: _attention_s(job, device))
    count = sum(device.name == fastest.name for device in devices)
    if count > 1:
        yield divided(job, devices, count)


def can_be_faster(job: Job) -> bool:
    """Not where a card reads only the keys that an indexer has chosen, which the cost model does not know."""
    return job.model.architecture not in SPARSE_ATTENTION


def require_supported(job: Job, devices: Sequence[Device], max_devices: int) -> None:
    model, settings = job.model, job.settings
    if model.architecture in WITHOUT_CONTEXT_PARALLEL:
        raise Infeasible(f"context parallelism cannot compute the attention of {model.architecture}")
    if model.embeds or not any(job.divides(layer) for layer, _ in job.kinds):
        raise Infeasible("context parallelism needs a layer with a KV cache of the whole context")
    if not settings.flash_attention or settings.kv_type == "f32":
        raise Infeasible("context parallelism needs flash attention, and a KV cache that is not f32")
    if not {*settings.context_devices} <= {device.id for device in devices}:
        raise Infeasible("it leaves out a device that has a part of the context")
    if len(devices) >= max_devices:  # the engine counts the divided cache as a device
        raise Infeasible(f"with context parallelism it takes at most {max_devices - 1} devices")


def _attention_s(job: Job, device: Device) -> float:
    if not any(layer.kv_values for layer, _ in job.kinds):
        return 0
    decode = cost.passes(job)[1]
    return attention_s(job, job.rates(device), decode, decode.depth)
