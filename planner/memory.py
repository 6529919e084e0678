"""How much memory a placement takes on each device, estimated from the model's headers."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import assert_never

from planner.engine_facts import TENSOR_TYPES
from planner.job import Job, Unfit
from planner.model import Layer, Model
from planner.placement import Lead, Overlay, Pipeline, Placement, Single, TensorParallel, lead_of
from planner.plan import HOST, Usage
from planner.units import format_size

BYTES_PER_VALUE = {name.lower(): size / values for name, values, size in TENSOR_TYPES.values()}
CONTEXT_PADDING = 256
PIPELINE_COPIES = 4  # a pipeline keeps this many micro-batches' inputs in flight


def layer_bytes(job: Job, with_experts: bool = True) -> list[tuple[int, int]]:
    """Weights and cache of each layer. MTP layers are loaded only when they are used."""
    model = job.model
    used = len(model.layers) - (0 if job.settings.speculation == "mtp" else model.mtp_layers)
    sizes = [
        (layer.weights_bytes - (0 if with_experts else layer.expert_bytes), _cache_bytes(job, layer))
        for layer in model.layers[:used]
    ]
    return sizes + [(0, 0)] * (len(model.layers) - used)


def _cache_bytes(job: Job, layer: Layer) -> int:
    settings = job.settings
    tokens = -(-settings.context // CONTEXT_PADDING) * CONTEXT_PADDING
    # To take back a rejected draft, the engine keeps the recurrent state after each drafted token.
    states = 1 + (settings.draft_tokens if settings.speculation == "mtp" else 0)
    per_slot = layer.kv_values * tokens * BYTES_PER_VALUE[settings.kv_type] + layer.state_bytes * states
    return int(per_slot * settings.slots * job.correction.cache_scale)


def compute_bytes(job: Job, device: str, pipelined: bool = False) -> int:
    """A micro-batch's activations and attention mask, and whatever a dry run has added."""
    model, settings = job.model, job.settings
    widest = 3 * model.feed_forward + model.experts_used * model.hidden
    mask = settings.context * (2 if settings.flash_attention else 4 * model.hidden // max(1, model.head_size))
    per_token = 4 * (4 * model.hidden + widest) + mask * (PIPELINE_COPIES if pipelined else 1)
    return max(0, per_token * settings.micro_batch + job.correction.extra_bytes.get(device, 0))


def companions(job: Job) -> Usage:
    """The projector and the draft model, which go with the output head."""
    draft: Model | None = job.draft
    return Usage(
        weights_bytes=job.projector_bytes + (draft.size_bytes if draft else 0),
        context_bytes=sum(_cache_bytes(job, layer) for layer in draft.layers) if draft else 0,
    )


def host_device(placement: Placement, job: Job) -> str | None:
    """The CPU that the engine's own backend stands for.

    That backend maps the file instead of copying it, and lends its weights to a GPU for long prompts.
    It can only be a pipeline's first stage, and can take no part in what the plugin divides.
    """
    match placement:
        case Single() | Pipeline():
            first = placement.devices[0]
        case Overlay(form="layers") if not any(job.devices[name].is_cpu for name in placement.lead.devices):
            first = placement.children[-1]
        case _:
            return None
    return first if job.devices[first].whole_cpu else None


def footprint(placement: Placement, job: Job) -> dict[str, Usage]:
    """By device id, with `HOST` for what the engine keeps on the host unless a device stands for it."""
    lead = lead_of(placement)
    usage: defaultdict[str, Usage] = defaultdict(Usage, _lead_footprint(lead, job, lead is placement))
    usage[lead.devices[-1]] += companions(job)
    if isinstance(placement, Overlay):
        for name, size in expert_bytes(placement, job.model, job.settings.speculation == "mtp").items():
            usage[name] += Usage(weights_bytes=size)
        usage[lead.devices[0]] += Usage(compute_bytes=placement.cache_bytes)
    for name in placement.devices:
        usage[name] += Usage(compute_bytes=compute_bytes(job, name, isinstance(placement, Pipeline)))
    usage[host_device(placement, job) or HOST] += Usage(weights_bytes=job.model.input_bytes)
    return dict(usage)


def expert_bytes(overlay: Overlay, model: Model, with_mtp: bool) -> dict[str, int]:
    used = len(model.layers) - (0 if with_mtp else model.mtp_layers)
    layers = list(zip(model.layers, overlay.counts, strict=True))[:used]
    return {
        child: sum(layer.expert_bytes * counts[n] // model.experts for layer, counts in layers)
        for n, child in enumerate(overlay.children)
    }


def _lead_footprint(lead: Lead, job: Job, with_experts: bool) -> dict[str, Usage]:
    layers = layer_bytes(job, with_experts)

    def of(part: Sequence[tuple[int, int]], head_bytes: int, share: float = 1) -> Usage:
        weights, cache = sum(size for size, _ in part) + head_bytes, sum(size for _, size in part)
        return Usage(weights_bytes=int(weights * share), context_bytes=int(cache * share))

    match lead:
        case Single():
            return {lead.device: of(layers, job.model.head_bytes)}
        case TensorParallel():
            return {rank.device: of(layers, job.model.head_bytes, rank.share) for rank in lead.ranks}
        case Pipeline():
            usage, start = {}, 0
            for stage in lead.stages:
                head_bytes = job.model.head_bytes if stage is lead.stages[-1] else 0
                usage[stage.device] = of(layers[start : start + stage.layers], head_bytes)
                start += stage.layers
            return usage
    assert_never(lead)


def host_total(usage: Mapping[str, Usage], job: Job) -> int:
    return sum(part.total for name, part in usage.items() if name == HOST or job.devices[name].in_host_memory)


def require_fit(usage: Mapping[str, Usage], job: Job) -> None:
    pools = [
        (name, part.total, job.devices[name].capacity_bytes) for name, part in usage.items() if name != HOST
    ]
    for name, needed, capacity in (*pools, ("system memory", host_total(usage, job), job.host_bytes)):
        if needed > capacity:
            raise shortfall(name, needed, capacity)


def shortfall(name: str, needed: int, capacity: int) -> Unfit:
    return Unfit(
        f"{format_size(needed)} is needed and {name} can give {format_size(capacity)} "
        f"({format_size(needed - capacity)} short)"
    )
