"""Turns a placement that fits into a whole plan, and gives what memory is left to the host's caches."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from planner.common.units import GIB, MIB
from planner.model.engine_facts import EVEN_MICRO_BATCHES
from planner.model.facts import Model
from planner.plan.placement import Overlay, Placement
from planner.plan.record import (
    HOST,
    Candidate,
    DiskTier,
    Host,
    ModelFiles,
    Plan,
    PlannedDevice,
    Prediction,
    Usage,
)
from planner.plan.request import Request
from planner.pricing import acceptance, cost, memory
from planner.pricing.estimates import with_ranges
from planner.pricing.job import Job
from planner.pricing.work import Pass
from planner.search import settings
from planner.search.explain import disk_notes
from planner.strategies.registry import strategy_of

# The engine's defaults, which it takes whatever memory there is. Here they are the upper limits.
MAX_PROMPT_CACHE_BYTES = 8 * GIB
MAX_CHECKPOINTS = 32
HOST_CACHE_SHARE = 0.5
DISK_HOST_CACHE_SHARE = 0.8  # the disk tier has left the memory for them
NEARLY_FULL_SPEED = 0.7


def assemble(
    job: Job,
    placement: Placement,
    usage: Mapping[str, Usage],
    candidates: tuple[Candidate, ...] = (),
    trade: Sequence[str] = (),
) -> Plan:
    job, placement = _evened(job, placement)
    request, usage = job.request, {HOST: Usage(), **usage}
    model, strategy = job.model, strategy_of(placement)
    on_host = strategy.host_device(job, placement)
    tier = _disk_tier(job, placement, usage)
    if tier and on_host:
        usage[on_host] += Usage(weights_bytes=tier.resident_bytes - tier.least_bytes)
    spare = job.host_bytes - memory.host_total(usage, job)
    if on_host:  # a cap on that device is a cap on the engine process
        spare = min(spare, job.devices[on_host].capacity_bytes - usage[on_host].total)
    placement = strategy.completed(job, placement)
    devices = [job.devices[name] for name in placement.devices]
    return Plan(
        **dict(job.settings),
        model=ModelFiles(
            name=model.name,
            identity=model.identity,
            architecture=model.architecture,
            size_bytes=model.size_bytes,
            files=model.files,
            has_pooling=model.has_pooling,
            projector=request.projector,
            draft=request.draft.files[0] if request.draft and job.settings.has_draft_file else None,
            adapters=tuple(adapter.file for adapter in request.adapters),
            adapter_bytes=job.adapter_bytes,
            lazy_bytes=model.lazy_bytes,
            quantisation=model.quantisation,
            reranks=model.scoring is not None,
        ),
        strategy=placement.strategy,
        placement=placement,
        workload=request.workload.within(job.settings.context),
        predicted=with_ranges(strategy.price(job, placement).prediction),
        predicted_full=_with_full_context(job, placement),
        ceiling=strategy.ceiling(job, placement),
        devices=tuple(
            PlannedDevice(
                id=device.id,
                name=device.name,
                bytes=usage[device.id].total,
                capacity_bytes=device.capacity_bytes,
                usage=usage[device.id],
                pci_address=device.pci_address,
                threads=len(device.cpus) or None,
                cpus=device.cpus,
                numa_node=device.numa_node,
                domain=device.is_cpu and device.id != on_host,
                isolated=device.isolated,
            )
            for device in devices
        ),
        host=_host(job, usage, max(0, spare) if request.grow else 0),
        disk=tier,
        candidates=tuple(c.but(predicted=c.predicted and with_ranges(c.predicted)) for c in candidates),
        notes=(
            *_notes(job, request, bool(trade)),
            *trade,
            *strategy.notes(job, placement),
            *disk_notes(job, placement, tier),
        ),
        streamed_tokens=_streamed_tokens(job, placement),
    )


def _disk_tier(job: Job, placement: Placement, usage: Mapping[str, Usage]) -> DiskTier | None:
    strategy = strategy_of(placement)
    left, host = strategy.on_disk(job, placement), strategy.host_device(job, placement)
    return left.tier(job, left.resident_bytes(job, host, usage)) if left and host else None


def _evened(job: Job, placement: Placement) -> tuple[Job, Placement]:
    if job.model.architecture not in EVEN_MICRO_BATCHES:
        return job, placement
    own = job.settings
    size = own.micro_batch + -own.micro_batch % own.slots
    if isinstance(placement, Overlay):
        placement = placement.but(long_micro_batch=placement.long_micro_batch // own.slots * own.slots)
    return replace(job, settings=own.but(micro_batch=size, batch=max(own.batch, size))), placement


def _streamed_tokens(job: Job, placement: Placement) -> int:
    strategy, most = strategy_of(placement), job.settings.micro_batch
    if not ((job.settings.stream_weights or job.settings.from_disk) and strategy.host_device(job, placement)):
        return 0

    def token_s(tokens: int) -> float:
        return sum(strategy.all_parts(job, placement, Pass(tokens, 1, tokens, 1)).values()) / tokens

    tokens = cost.STREAMED_FROM_TOKENS
    while tokens < most and token_s(tokens) * NEARLY_FULL_SPEED > token_s(most):
        tokens *= 2
    return min(tokens, most)


def _with_full_context(job: Job, placement: Placement) -> Prediction | None:
    load, context = job.request.workload, job.settings.context
    if job.model.embeds or context < 2 * (load.prompt_tokens + load.output_tokens):
        return None
    full = load.but(prompt_tokens=context, users=1, cached_share=0).within(context)
    deep = replace(job, request=replace(job.request, workload=full))
    return with_ranges(strategy_of(placement).price(deep, placement).prediction)


def _host(job: Job, usage: Mapping[str, Usage], spare_bytes: int) -> Host:
    budget = int(spare_bytes * (DISK_HOST_CACHE_SHARE if job.settings.from_disk else HOST_CACHE_SHARE))
    each = checkpoints_bytes(job.model, job.settings.slots, usage.values())
    count = min(MAX_CHECKPOINTS, budget // 2 // each) if each else MAX_CHECKPOINTS
    cache = min(MAX_PROMPT_CACHE_BYTES, budget - count * each) // MIB * MIB
    return Host(usage=usage[HOST], prompt_cache_bytes=cache, checkpoints=count)


def checkpoints_bytes(model: Model, slots: int, usage: Iterable[Usage]) -> int:
    """Of one for each slot. It copies what cannot be rewound: recurrent state or a sliding window."""
    if model.sliding_window:  # no more than the slot's whole cache
        return sum(part.context_bytes for part in usage) // slots * slots
    return slots * sum(layer.state_bytes for layer in model.layers)


def _notes(job: Job, request: Request, traded: bool) -> Iterator[str]:
    wanted = settings.first_settings(job.model, request).context
    if job.settings.context < wanted and not traded:
        yield f"The context is {job.settings.context:,} tokens, because {wanted:,} do not fit."
    asked = request.workload
    if asked.name == "custom" and (load := asked.within(job.settings.context)) != asked:
        limit = (
            "the model was trained for"
            if job.settings.context == job.model.trained_context
            else "the context is"
        )
        yield (
            f"The workload is cut to {load.prompt_tokens:,} in and {load.output_tokens:,} out, from "
            f"{asked.prompt_tokens:,} and {asked.output_tokens:,}, because {limit} "
            f"{job.settings.context:,} tokens."
        )
    if yarn := job.settings.yarn:
        yield (
            f"YaRN scales positions by {yarn.scale:g}, to go beyond the {job.model.trained_context:,} tokens "
            "that the model was trained for. It changes answers to short prompts too, and can worsen them."
        )
    if settings.needs_single_tokens(job.model, request):
        yield (
            f"For {job.model.architecture} the engine gets an answer's first token wrong unless it reads the "
            "prompt a token at a time, with a micro-batch of 1."
        )
    if job.settings.is_overbooked:
        yield (
            f"The slots share {job.settings.cache_tokens:,} tokens. A request waits until its prompt and "
            "its max_tokens fit; one with no max_tokens needs a whole context."
        )
    if job.settings.kv_type.startswith("q"):
        yield f"The KV cache is quantised to {job.settings.kv_type}, which can change answers."
    if job.settings.longest_draft:
        text = job.expected
        share = acceptance.steps(job.settings, text).counts.accepted
        basis = f"Judging by {text.learned_tokens:,} tokens served here" if job.learned else "By assumption"
        yield f"{basis}, accepted drafts give {share:.0%} of an answer's tokens."
