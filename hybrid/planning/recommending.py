"""Ranks the current models for a machine."""

from collections.abc import Sequence
from functools import partial

from backends.engine.runtime import Runtime
from backends.measure import calibration
from hybrid.models.current import current_models
from hybrid.planning.choosing import Option, best_of, option_of, when_idle
from hybrid.planning.tables import Table
from planner.hardware.machine import Machine
from planner.model.facts import Model
from planner.plan.request import Request
from planner.search.choose import Planner
from planner.search.replicas import best_plan


def recommended(machine: Machine, request: Request, runtime: Runtime | None = None) -> Table:
    """With a `runtime`, its devices are timed on the shapes that fit, as they would be after a download."""
    machine, chosen = when_idle(machine), []
    for each in current_models():
        models = each.models()
        option = _one_of([option_of(name, model, machine, request) for name, model in models.items()])
        is_timed = runtime and option.fits and runtime.selection.engine.has_hooks
        chosen.append(
            _timed(option, models[option.name], request, runtime, machine) if runtime and is_timed else option
        )
    ranked = sorted(chosen, key=lambda option: (not option.fits, option.turn_s, option.size_bytes))
    return Table("Model", ranked, request)


def _one_of(options: Sequence[Option]) -> Option:
    return best_of(options) or min(options, key=lambda each: (each.turn_s, each.size_bytes))


def _timed(option: Option, model: Model, request: Request, runtime: Runtime, machine: Machine) -> Option:
    measure = partial(calibration.measure, runtime, model, request.kernels)
    return option.but(plan=best_plan(Planner(machine, model, request, measure=measure)))
