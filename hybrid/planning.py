"""From a model and a request to a confirmed plan on this machine."""

from functools import partial

from backends.console import say
from backends.runtime import Runtime, prepare
from backends.site import dry_run
from hybrid import report
from planner.choose import choose
from planner.detect import detect
from planner.devices import usable_devices
from planner.model import Model
from planner.plan import Plan
from planner.request import Request
from planner.settings import first_settings


def plan_here(model: Model, request: Request) -> tuple[Plan, Runtime]:
    machine = detect()
    # A mistake in the request should not have to wait for the engine to compile.
    first_settings(model, request)
    usable_devices(machine, request)
    runtime = prepare(machine)
    for line in (*report.problems(runtime.machine), *runtime.selection.notes):
        say(line)
    return runtime.isolating(choose(runtime.machine, model, request, partial(dry_run, runtime))), runtime
