"""Plans models that are not here yet, and chooses among a model's quantisations."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from pydantic import computed_field

from backends.engine.runtime import Runtime
from backends.engine.select import Selection, select
from backends.measure import calibration
from backends.vendors.detection import detect
from planner.common.console import say
from planner.common.errors import HybridError
from planner.common.records import Record
from planner.common.units import GIB, format_size
from planner.hardware.machine import Cpu, Gpu, Machine
from planner.model.facts import Model
from planner.plan.record import Plan
from planner.plan.request import Request
from planner.search.choose import Planner
from planner.search.replicas import best_plan

if TYPE_CHECKING:
    from hybrid.models.offers import Offers

SYSTEM_BYTES, SYSTEM_SHARE = 2 * GIB, 0.05  # of system memory, for all that is not a model
DISPLAY_BYTES = GIB
USUAL_BITS = (3, 9)  # for each weight: from the 3-bit mixes to Q8_0
TOLERATED_SLOWDOWN = 1.5


class Option(Record):
    """A file that could be downloaded."""

    name: str
    """As MODEL takes it."""
    quantisation: str = ""
    size_bytes: int = 0
    parameters: int = 0
    plan: Plan | None = None
    problem: str | None = None
    is_cramped: bool = False
    """Its context is too short for the workload."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def fits(self) -> bool:
        return bool(self.plan and not self.plan.from_disk and not self.is_cramped)

    @property
    def bits(self) -> float:
        return 8 * self.size_bytes / self.parameters

    @property
    def turn_s(self) -> float:
        return self.plan.predicted.workload_s if self.plan and not self.is_cramped else float("inf")


def this_machine() -> Selection:
    """Nothing is compiled or timed."""
    selection = select(detect())
    return replace(selection, machine=calibration.with_measured(selection))


def when_idle(machine: Machine) -> Machine:
    """A download lasts, so it is not chosen by what other programs hold at this moment."""
    limit, total = machine.processor.memory_limit_bytes, sum(cpu.memory_bytes for cpu in machine.cpus)
    room = min(limit or total, total) * (1 - SYSTEM_SHARE) - SYSTEM_BYTES

    def idle(device: Cpu | Gpu) -> Cpu | Gpu:
        if not (size := device.memory_bytes) or device.free_bytes is None:
            return device
        usual = int(room * size / total) if isinstance(device, Cpu) else size - DISPLAY_BYTES
        return device.but(free_bytes=max(device.free_bytes, usual))

    return machine.but(devices=tuple(map(idle, machine.devices)))


def plan_from_headers(
    machine: Machine, model: Model, request: Request, here: Selection | None = None
) -> Plan:
    """With the rates that have been timed `here`, if the model needs no others."""
    if here:
        planner = Planner(
            machine, model, request, measure=partial(calibration.kept, Runtime(here), model, request.kernels)
        )
        if (plan := best_plan(planner)).predicted.measured:
            return plan
    return best_plan(Planner(machine, model, request))


def option_of(name: str, model: Model | HybridError, machine: Machine, request: Request) -> Option:
    if isinstance(model, HybridError):
        return Option(name=name, problem=model.cause)
    known = Option(
        name=name, quantisation=model.quantisation, size_bytes=model.size_bytes, parameters=model.parameters
    )
    try:
        plan = plan_from_headers(machine, model, request)
    except HybridError as error:
        return known.but(problem=error.cause)
    needed = request.context or request.workload.prompt_tokens + request.workload.output_tokens
    return known.but(plan=plan, is_cramped=plan.context < min(needed, model.trained_context))


def with_projector(request: Request, offers: "Offers", vision: bool) -> Request:
    if not (vision and offers.projector):
        return request
    return replace(request, projector=offers.projector[0], projector_bytes=offers.projector[1])


def options_of(offers: "Offers", names: Sequence[str], machine: Machine, request: Request) -> list[Option]:
    return [
        option_of(str(offers.address_of(name)), model, machine, request)
        for name, model in zip(names, offers.models(names), strict=True)
    ]


def best_of(options: Sequence[Option]) -> Option | None:
    """The largest that fits, unless its size costs much time. Very coarse and unquantised files come last."""
    fitting = [each for each in options if each.fits]
    usual = [each for each in fitting if USUAL_BITS[0] <= each.bits <= USUAL_BITS[1]]
    if not usual:
        return min(
            fitting,
            key=lambda each: (each.bits < USUAL_BITS[0], abs(each.bits - USUAL_BITS[0])),
            default=None,
        )
    limit_s = TOLERATED_SLOWDOWN * min(each.turn_s for each in usual)
    return max((each for each in usual if each.turn_s <= limit_s), key=lambda each: each.size_bytes)


def to_fetch(options: Sequence[Option], has_default: bool) -> Option:
    """The default comes first, if there is one. Where nothing fits, a file has to be read from the disk."""
    if has_default and options[0].fits:
        return options[0]
    running = [each for each in options if each.plan]
    if chosen := best_of(options):
        return chosen
    if not running:
        raise HybridError(
            options[0].problem or "", "`hybrid plan` with the same name shows every quantisation."
        )
    return running[0] if has_default and options[0].plan else min(running, key=lambda each: each.size_bytes)


def pick(offers: "Offers", request: Request, machine: Machine) -> str:
    """The file that `serve` and `pull` fetch for a name without a quantisation."""
    if offers.default and (request.workers or request.from_disk):
        return offers.default
    machine, names = when_idle(machine), offers.names
    if offers.default and options_of(offers, names[:1], machine, request)[0].fits:
        return offers.default
    options = options_of(offers, names, machine, request)
    chosen, usual = to_fetch(options, bool(offers.default)), options[0]
    why = f"{usual.name} does not fit in this machine's memory" if usual.size_bytes else usual.problem or ""
    why = why.rstrip(".") if offers.default else "No quantisation was named"
    how = "the best that fits" if chosen.fits else "which will be read from the disk, since none fits"
    say(f"{why}. Taking {chosen.name} ({format_size(chosen.size_bytes)}), {how}.")
    return names[options.index(chosen)]
