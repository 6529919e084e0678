"""Machines and plans as a few lines of text."""

import math
from collections.abc import Iterable, Iterator, Sequence

from planner.common.units import SECONDS, format_duration, format_size
from planner.hardware.machine import Cpu, Gpu, Machine
from planner.plan.joint import JointPlan, Part
from planner.plan.record import Plan, PlannedDevice, Prediction
from planner.pricing.estimates import unpublished
from planner.search.words import device_words, settings_words

BAR_WIDTH = 20
NOTICEABLE_SHARE = 0.01  # of a model's size


def machine_lines(machine: Machine) -> Iterator[str]:
    for device in machine.devices:
        facts = _cpu_facts(device) if isinstance(device, Cpu) else _gpu_facts(device)
        if device.memory_bytes:
            free = "" if device.free_bytes is None else f"{format_size(device.free_bytes)} free of "
            facts.insert(1, free + format_size(device.memory_bytes))
        if rates := device.measured:
            facts.append(f"{rates.decode_gb_s:.3g} GB/s in decode, {rates.prefill_tops:.3g} TOPS in prefill")
        yield f"{device.id:<7} {device.name}: {', '.join(facts)}"
    if machine.drive:
        yield f"{'disk':<7} {machine.drive.read_gb_s:.3g} GB/s"
    processor = machine.processor
    limits = [f"{processor.cpu_quota:g} CPUs"] if processor.cpu_quota else []
    limits += [format_size(processor.memory_limit_bytes)] if processor.memory_limit_bytes else []
    if limits:
        yield f"The cgroup limits this process to {' and '.join(limits)}."


def _cpu_facts(cpu: Cpu) -> list[str]:
    efficient = f" ({cpu.efficiency_cores} efficiency)" if cpu.efficiency_cores else ""
    return [cpu.isa, f"{len(cpu.cpus)} of {cpu.cores} cores used{efficient}", f"NUMA node {cpu.numa_node}"]


def _gpu_facts(gpu: Gpu) -> list[str]:
    facts = [
        gpu.architecture or "unknown architecture",
        "integrated" if gpu.integrated else "",
        gpu.pci_address,
    ]
    facts += [f"PCIe {gpu.link.generation} x{gpu.link.lanes}"] if gpu.link and not gpu.integrated else []
    facts += [] if gpu.numa_node is None else [f"NUMA node {gpu.numa_node}"]
    facts += [f"{gpu.power_cap_w:.0f} W" if gpu.power_cap_w else "", gpu.driver or ""]
    return [fact for fact in facts if fact]


def problems(machine: Machine) -> Iterator[str]:
    for gpu in machine.gpus:
        if gpu.unusable:
            yield f"{gpu.id} ({gpu.name}) is not used: {gpu.unusable.cause}. {gpu.unusable.remedy}"


def plan_lines(plan: Plan) -> Iterator[str]:
    model, predicted = plan.model, plan.predicted
    facts = filter(None, (model.architecture, model.quantisation, format_size(model.size_bytes)))
    yield f"Model   {model.name} ({', '.join(facts)})"
    yield f"Plan    {', '.join(settings_words(plan))}"
    for number, copy in enumerate(plan.copies, start=1):
        if number > 1:
            yield f"Copy {number}  {', '.join(settings_words(copy))}"
        yield from _device_lines(copy)
    load = plan.workload
    copies = 1 + len(plan.replicas)
    prefill, decode, together, first_token = _speeds(predicted, copies)
    total = f" each, {together} over all users" if copies * load.users > 1 else ""
    yield f"Speed   prefill {prefill} tokens/s, decode {decode}{total}, first token after {first_token}"
    cached = f" ({load.cached_share:.0%} cached)" if load.cached_share else ""
    basis = "predicted from timed rates" if predicted.measured else "estimated from specifications"
    users = f", {load.users} users{' on each copy' if copies > 1 else ''}" if load.users > 1 else ""
    tokens = f"{load.prompt_tokens:,} in{cached}, {load.output_tokens:,} out"
    yield f"        {basis} for {load.name}: {tokens}{users}"
    if plan.predicted_full:
        _, decode, _, first_token = _speeds(plan.predicted_full, 1)
        yield f"        with the context full: decode {decode}, and {first_token} to read it all"
    if predicted.prefill_range_tps and (novel := unpublished(plan.placement, plan.context_devices)):
        yield f"        It may be outside these ranges: no published result behind them has {novel}."
    yield from plan.notes


def joint_lines(joint: JointPlan) -> Iterator[str]:
    for part in joint.models:
        if not part.plan:
            yield f"== {part.name}: cannot be served. {part.problem}"
            continue
        yield f"== {part.name}: {_residence(part)}"
        yield from plan_lines(part.plan)
    resident = [part for part in joint.models if part.resident]
    yield f"== Loaded together: {', '.join(part.name for part in resident) or 'nothing'}"
    for name, capacity in joint.capacity_bytes.items():
        if claimed := sum(part.claim_bytes.get(name, 0) for part in resident):
            yield f"  {name:<7} up to {format_size(claimed)} of {format_size(capacity)}, with caches"


def _residence(part: Part) -> str:
    if part.keep_loaded:
        return "always loaded"
    return (
        "loaded at the start"
        if part.resident
        else f"loaded on demand, in place of {', '.join(part.displaces)}"
    )


def format_range(ends: Iterable[float]) -> str:
    """In two digits, since an estimate has no more."""
    return " to ".join(f"{float(f'{end:.2g}'):,.10g}" for end in sorted(ends))


def duration_range(seconds: Sequence[float]) -> str:
    unit = format_duration(min(seconds)).split()[-1]
    return f"{format_range(end / SECONDS[unit[0]] for end in seconds)} {unit}"


def _speeds(predicted: Prediction, copies: int) -> tuple[str, str, str, str]:
    """Prefill, decode for each user and for all, and the time to the first token."""
    together = copies * predicted.total_decode_tps
    prefill, decode = predicted.prefill_range_tps, predicted.decode_range_tps
    if not prefill or not decode:
        return (
            f"{predicted.prefill_tps:,.0f}",
            f"{predicted.decode_tps:,.1f}",
            f"{together:,.0f}",
            format_duration(predicted.first_token_s),
        )
    return (
        format_range(prefill),
        format_range(decode),
        format_range(together * end / predicted.decode_tps for end in decode),
        duration_range([predicted.first_token_s * predicted.prefill_tps / end for end in prefill]),
    )


def _device_lines(plan: Plan) -> Iterator[str]:
    for device in plan.devices:
        held = device.bytes if device.held_bytes is None else device.held_bytes
        size = f"{format_size(held)} of {format_size(device.capacity_bytes)}"
        yield f"  {device.id:<7} [{_bar(device)}] {size}: {', '.join(device_words(plan, device))}"
    on_host, noticeable = plan.host.usage.weights_bytes, NOTICEABLE_SHARE * plan.model.size_bytes
    if on_host > noticeable:
        yield f"  {'host':<7} {format_size(on_host)} of weights in system memory: embedding tables"
    if lazy := plan.model.lazy_bytes:
        yield f"  {'file':<7} {format_size(lazy)} stays on the disk: look-up tables, read row by row"
    loaded = on_host + sum(device.usage.weights_bytes for device in plan.devices)
    if tier := plan.disk:
        kind, held = (
            "experts" if "_exps" in tier.tensors[0] else "matrices",
            min(tier.resident_bytes, tier.size_bytes),
        )
        yield (
            f"  {'disk':<7} {format_size(tier.size_bytes)} of {kind}, read at {tier.drive.read_gb_s:.2g} "
            f"GB/s as they are needed; {held / tier.size_bytes:.0%} are kept in memory"
        )
        loaded += tier.size_bytes - tier.resident_bytes
    if (unloaded := plan.model.size_bytes - lazy - loaded) > noticeable:
        yield f"  {'file':<7} {format_size(unloaded)} not loaded: unused layers, such as MTP's"


def reason_lines(plan: Plan) -> Iterator[str]:
    yield f"Limit   {plan.predicted.bottleneck}"
    for candidate in plan.candidates:
        if candidate.verdict != "chosen":
            yield f"Not     {candidate.strategy} on {', '.join(candidate.devices)}: {candidate.verdict}"
    yield "Bars    # weights, = context, + compute buffers"


def _bar(device: PlannedDevice) -> str:
    usage, bar, reached = device.usage, "", 0
    for mark, size in (("#", usage.weights_bytes), ("=", usage.context_bytes), ("+", usage.compute_bytes)):
        reached += size
        bar = bar.ljust(min(BAR_WIDTH, math.ceil(BAR_WIDTH * reached / device.capacity_bytes)), mark)
    return bar.ljust(BAR_WIDTH, ".")
