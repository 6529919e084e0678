"""Plans as the command does, but in this process and on a machine that the test chooses."""

import functools
from contextlib import contextmanager

from backends import agreement
from backends.site import dry_run, open_site
from planner.choose import Planner
from planner.model import read_model
from planner.request import Request


def plan_for(runtime, file, **wishes):
    defaults = {"context": 512, "slots": 1, "flash_attention": True, "packed": True, "micro_batch": 256}
    request = Request(**defaults | wishes)
    return runtime.isolating(
        Planner(runtime.machine, read_model(file), request, functools.partial(dry_run, runtime)).best()
    )


@contextmanager
def placed(runtime, file, **wishes):
    with open_site(plan_for(runtime, file, **wishes), runtime) as site:
        yield site


def assert_agrees(site, reference):
    for token_by_token in (False, True):
        found = agreement.measure(site, reference, token_by_token)
        assert reference.accepts(found), f"{found} is beyond {reference.limit}; {token_by_token=}"
