"""A plan's settings and its devices' parts in words, for the terminal and the page alike."""

from collections.abc import Iterator

from planner.common.units import format_size
from planner.plan.record import Plan, PlannedDevice
from planner.strategies.registry import strategy_of


def settings_words(plan: Plan) -> list[str]:
    on_cpu = any(device.id.is_cpu for device in plan.devices)
    facts = [plan.strategy, f"{plan.slots} slot{'s' if plan.slots > 1 else ''} of {plan.context:,} tokens"]
    facts += [f"a pool of {plan.cache_tokens:,}" if plan.kv_pool else ""]
    facts += [f"the context in {len(plan.context_devices)} parts" if plan.context_devices else ""]
    facts += [f"micro-batch {plan.micro_batch}", "" if plan.flash_attention else "no flash attention"]
    facts += [
        "plain weights" if on_cpu and not plan.packs else "",
        "the engine's CPU kernels" if on_cpu and not plan.kernels else "AMX" if plan.amx else "",
        "streamed weights" if plan.stream_weights else "",
    ]
    lookup = " and ngram" if plan.draft_length and plan.lookup_length else ""
    facts += ["" if plan.speculation == "off" else f"{plan.speculation}{lookup} speculation"]
    facts += [f"{format_size(plan.model.adapter_bytes)} of LoRA" if plan.model.adapters else ""]
    facts += ["a projector" if plan.model.projector else ""]
    return [fact for fact in facts if fact]


def device_words(plan: Plan, device: PlannedDevice) -> Iterator[str]:
    yield from strategy_of(plan.placement).describe(plan.placement, device.id)
    if device.id in plan.context_devices:
        yield f"1/{len(plan.context_devices)} of the context"
    if device.threads:
        yield f"{device.threads} thread{'s' if device.threads > 1 else ''}"
    if device.isolated and not device.id.worker:
        yield "in a process of its own"


def placement_words(plan: Plan) -> str:
    devices = [device.id for copy in plan.copies for device in copy.devices]
    where = ", ".join(devices) if len(devices) <= 3 else f"{len(devices)} devices"
    return f"{plan.strategy} on {where}{' and the disk' if plan.from_disk else ''}"
