"""From a model and a request to a confirmed plan on this machine."""

import itertools
from functools import partial
from pathlib import Path

from backends import calibration
from backends.console import say
from backends.runtime import Runtime, prepare
from backends.site import dry_run
from hybrid import report, saved_plan, tuning
from planner.choose import Planner
from planner.detect import detect
from planner.devices import usable_devices
from planner.errors import HybridError
from planner.machine import Machine
from planner.model import Model
from planner.plan import Plan
from planner.request import Request
from planner.settings import first_settings


def plan_here(model: Model, request: Request, tune: bool = False) -> tuple[Plan, Runtime]:
    machine = detect()
    # A mistake in the request should not have to wait for the engine to compile.
    first_settings(model, request)
    usable_devices(machine, request)
    runtime = _prepared(machine)
    winner = tuning.remembered(model, request, runtime)
    if winner.exists() and not tune:
        try:
            return saved_plan.confirm(winner, saved_plan.load(winner, model), runtime), runtime
        except HybridError as error:
            say(f"The tuned plan is set aside. {error.cause}")
    measure = partial(calibration.measure, runtime, model, request.kernels)
    planner = Planner(runtime.machine, model, request, partial(dry_run, runtime), measure)
    plan = runtime.isolating(planner.best())
    if tune:
        others = map(runtime.isolating, itertools.islice(planner.runners_up(), tuning.CONTENDERS - 1))
        plan = tuning.tune([plan, *others], runtime, winner)
    return plan, runtime


def plan_from(file: Path, model: Model) -> tuple[Plan, Runtime]:
    plan = saved_plan.load(file, model)
    runtime = _prepared(detect())
    return saved_plan.confirm(file, plan, runtime), runtime


def _prepared(machine: Machine) -> Runtime:
    runtime = prepare(machine)
    for line in (*report.problems(runtime.machine), *runtime.selection.notes):
        say(line)
    return runtime
