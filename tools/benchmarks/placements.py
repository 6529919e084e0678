"""What a split costs or gains on one-core domains.

python -m tools.benchmarks.placements tp|pp|overlay MODEL... [--rounds N]
"""

import argparse
import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

from backends import plugin, worker
from backends.site import open_site
from backends.timing import time_request
from hybrid.planning import plan_here
from planner.model import read_model
from planner.request import Request
from tools.benchmarks.files import model_file
from tools.benchmarks.rounds import Figures, interleave, show

TWO = Request(cpu_domains=2)
# The prompt's length, and the contenders with the baseline first.
COMPARISONS = {
    "tp": (128, {"plain": Request(strategy="single"), "one domain": Request(strategy="single", pin=True), "tp": replace(TWO, strategy="tp")}),
    "pp": (2048, {"one domain": replace(TWO, devices=("cpu:0",)), "pp": replace(TWO, strategy="pp")}),
}
OUTPUT_TOKENS = 16


@contextmanager
def running(name: str, request: Request) -> Iterator[worker.Worker]:
    request = replace(request, context=request.context or 4096, slots=1)
    with (
        open_site(*plan_here(read_model(model_file(name)), request)) as site,
        worker.start(site, worker.Options(name)) as started,
    ):
        started.wait_until_ready()
        yield started


def measure(started: worker.Worker, prompt: int, variants: Iterator[int]) -> Figures:
    variant, site = next(variants), started.site
    figures = {"prefill, tokens/s": time_request(started, prompt, 1, variant).prefill_tps}
    if site.plan.strategy == "tp":
        before = plugin.domain_counters(site.folder, "cpu:0")
    figures["decode, tokens/s"] = time_request(started, 2, OUTPUT_TOKENS, variant).decode_tps
    if site.plan.strategy == "tp":
        after = plugin.domain_counters(site.folder, "cpu:0")
        took_ns = (after.reduction_ns - before.reduction_ns) / (after.reductions - before.reductions)
        figures["all-reduce in decode, us"] = took_ns / 1000
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comparison", choices=COMPARISONS)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--rounds", type=int, default=21)
    args = parser.parse_args()
    prompt, requests = COMPARISONS[args.comparison]
    for name in args.models:
        with ExitStack() as stack:
            workers = {label: stack.enter_context(running(name, request)) for label, request in requests.items()}
            interleave({label: partial(measure, w, 32, itertools.count()) for label, w in workers.items()}, 1)
            runs = {label: partial(measure, w, prompt, itertools.count()) for label, w in workers.items()}
            print(f"{name}, {prompt}-token prompts")
            show(interleave(runs, args.rounds), next(iter(requests)))


if __name__ == "__main__":
    main()
