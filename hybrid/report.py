"""Machines and plans as a few lines of text."""

from collections.abc import Iterator

from planner.machine import Cpu, Gpu, Machine
from planner.placement import Pipeline, TensorParallel, lead_of
from planner.plan import Plan, PlannedDevice
from planner.units import format_size


def machine_lines(machine: Machine) -> Iterator[str]:
    for device in machine.devices:
        facts = _cpu_facts(device) if isinstance(device, Cpu) else _gpu_facts(device)
        if device.memory_bytes:
            free = "" if device.free_bytes is None else f"{format_size(device.free_bytes)} free of "
            facts.insert(1, free + format_size(device.memory_bytes))
        yield f"{device.id:<7} {device.name}: {', '.join(facts)}"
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
    model = plan.model
    yield f"Model   {model.name} ({model.architecture}, {format_size(model.size_bytes)})"
    speculation = "" if plan.speculation == "off" else f", {plan.speculation} speculation"
    slots = f"{plan.slots} slot{'s' if plan.slots > 1 else ''} of {plan.context:,} tokens"
    yield f"Plan    {plan.strategy}, {slots}{speculation}"
    for device in plan.devices:
        yield f"  {device.id:<7} {_part(plan, device)}{_holding(device)}"
    yield from plan.notes


def _part(plan: Plan, device: PlannedDevice) -> str:
    lead = lead_of(plan.placement)
    if isinstance(lead, Pipeline):
        return "".join(f"{stage.layers} layers, " for stage in lead.stages if stage.device == device.id)
    if isinstance(lead, TensorParallel):
        return "".join(f"{rank.share:.0%} of each layer, " for rank in lead.ranks if rank.device == device.id)
    return ""


def _holding(device: PlannedDevice) -> str:
    usage = device.usage
    size = format_size(device.bytes if device.held_bytes is None else device.held_bytes)
    parts = f"weights {format_size(usage.weights_bytes)}, context {format_size(usage.context_bytes)}"
    return f"{size} of {format_size(device.capacity_bytes)} ({parts})"
