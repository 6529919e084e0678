"""Context parallelism: what it costs to divide the KV cache by position, in memory and in time."""

import math

from planner.common.units import MIB
from planner.hardware.device import Device
from planner.model.engine_facts import BYTES_PER_VALUE, SPARSE_ATTENTION
from planner.plan.record import Settings, Usage, padded
from planner.pricing import cost
from planner.pricing.cost import Parts
from planner.pricing.job import Job
from planner.pricing.work import Pass, attention_s

# As in native/context/graph.cpp, where plain ops find the log-sum-exp: how many scores exist at once, the
# ops for each such group, and how often they pass over every score.
MOST_SCORES, LSE_OPS, SCORE_PASSES = 16 * 2**20, 9, 4
RESCORING_SHARE = 0.5  # of attention's work is in the keys
HOST_COPY_S_PER_BYTE = 1e-10  # on the engine's one thread
SPARE_BYTES = MIB


def part_cells(settings: Settings) -> int:
    """The cells on each device, as native/context/stripes.h pads them."""
    streams = 1 if settings.kv_pool else settings.slots
    return streams * padded(math.ceil(settings.cache_tokens / streams / len(settings.context_devices)))


def workspace_bytes(settings: Settings, heads: int, head_size: int, is_ours: bool) -> int:
    """A part's queries, results and mask, and its scores unless our kernels compute there."""
    pairs = part_cells(settings) // (1 if settings.kv_pool else settings.slots) * settings.micro_batch
    scores = 0 if is_ours else max(pairs, min(MOST_SCORES, pairs * heads))
    return 8 * heads * head_size * settings.micro_batch + 2 * pairs + 8 * scores + SPARE_BYTES


def usage(job: Job) -> dict[str, Usage]:
    settings, model = job.settings, job.model
    if not settings.context_devices:
        return {}
    values = sum(layer.kv_values * count for layer, count in job.kinds if job.divides(layer))
    cache_bytes = values * part_cells(settings) * BYTES_PER_VALUE[settings.kv_type.upper()]
    return {
        name: Usage(
            context_bytes=int(cache_bytes * job.correction.cache_scale),
            compute_bytes=workspace_bytes(
                settings, model.heads, model.head_size, _is_ours(job, job.devices[name])
            ),
        )
        for name in settings.context_devices
    }


def parts(job: Job, lead: Device, work: Pass) -> Parts:
    """A layer's queries go from the lead through the host to every part, and the slowest part decides."""
    if not job.settings.context_devices:
        return {}
    devices = job.rates.at_once([job.devices[name] for name in job.settings.context_devices])
    layers = sum(count for layer, count in job.kinds if job.divides(layer))
    own = work._replace(depth=math.ceil(work.depth / len(devices)))
    query_bytes = 4 * job.model.heads * job.model.head_size * work.tokens
    mask_bytes, is_sparse = 2 * own.depth * work.tokens, job.model.architecture in SPARSE_ATTENTION
    # One mask serves all the layers, unless each layer chooses its own keys.
    sent_bytes = 2 * query_bytes + mask_bytes / (1 if is_sparse else layers)
    lead_bytes = query_bytes + (mask_bytes * len(devices) if is_sparse else 0)
    links_s = cost.link_s(job, lead, lead_bytes) + cost.link_s(job, lead, query_bytes) + cost.wake_s(lead)
    links_s += max(cost.link_s(job, device, sent_bytes) + cost.wake_s(device) for device in devices)
    links_s += sent_bytes * HOST_COPY_S_PER_BYTE * sum(not device.is_local_cpu for device in devices)
    return {
        "the slowest part of the context": layers * max(_part_s(job, device, own) for device in devices),
        "gathering the context's parts": layers * links_s,
    }


def _is_ours(job: Job, device: Device) -> bool:
    return job.settings.kernels and device.is_local_cpu and not device.isolated


def _part_s(job: Job, device: Device, work: Pass) -> float:
    rates = job.rates(device)
    fused_s = attention_s(job, rates, work, work.depth)
    if _is_ours(job, device):
        return fused_s
    scores = job.model.heads * work.tokens * work.depth
    ops = LSE_OPS * min(job.model.heads, math.ceil(scores / MOST_SCORES))
    plain_s = ops * rates.seconds["op"] + SCORE_PASSES * scores * rates.seconds["value"]
    return (1 + RESCORING_SHARE) * fused_s + plain_s
