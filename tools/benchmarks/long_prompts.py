"""What a very long prompt costs the users beside it, the front and the planner.

python -m tools.benchmarks.long_prompts gaps [MODEL] [--tokens N] [SERVE OPTIONS]
python -m tools.benchmarks.long_prompts growth [--tokens N]

`growth` uses a scripted model of one layer, whose answer shows whether it saw the prompt's first word.
"""

import argparse
import tempfile
import time
import tracemalloc
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from statistics import median

import psutil

from hybrid.evaluate.client import CHAT, Client, lines
from hybrid.evaluate.prompts import Prompts, passage
from planner.hardware.machine_file import read_machine
from planner.model.facts import read_model
from planner.plan.request import Request
from planner.search.choose import Planner
from tools.benchmarks.files import model_file
from tools.shaped import scripted
from tools.shaped.shapes import SHAPES
from tools.shaped.writer import write
from tools.soak.machine import started

MACHINE = Path(__file__).parents[2] / "machines/quad-blackwell.toml"
CUE, FOUND, SPARE_TOKENS = "NEEDLE", "It was there.", 4096


@contextmanager
def server(file: Path, context: int, *options: str) -> Iterator[tuple[psutil.Process, Client]]:
    arguments = ["serve", str(file), "--port", "0", "--ctx", str(context), "--disk-cache", "0", *options]
    with started(arguments, "Serving") as (front, url, _):
        yield front, Client(url)


def asking(text: str, tokens: int) -> dict[str, object]:
    return {"messages": [{"role": "user", "content": text}], "max_tokens": tokens, "temperature": 0}


def gaps(model: str, tokens: int, options: Sequence[str]) -> None:
    with (
        server(model_file(model), tokens + SPARE_TOKENS, *options) as (_, client),
        ThreadPoolExecutor() as pool,
    ):
        prompts = Prompts(client)
        endless = {"prompt": passage(200, "stream"), "ignore_eos": True, "stream": True, "max_tokens": 3000}
        stream, arrivals, long = client.open("/v1/completions", endless), [], None
        for _ in filter(bytes.strip, lines(stream)):
            long = long or pool.submit(client.call, CHAT, asking(prompts.about(tokens, "beside"), 1))
            arrivals.append(time.monotonic())
            if long.done():
                break
        stream.close()
        assert long
        beside, alone = long.result(), client.call(CHAT, asking(prompts.about(tokens, "alone"), 1))
    waits = [later - earlier for earlier, later in pairwise(arrivals)]
    print(f"The stream's {len(waits)} gaps: median {median(waits):.2f} s, longest {max(waits):.2f} s")
    for name, timings in (("beside it", beside.last("timings")), ("alone", alone.last("timings"))):
        print(f"{timings['prompt_n']:,} tokens {name}: {timings['prompt_per_second']:.0f} tokens/s")


def planning(file: Path, context: int) -> tuple[float, float]:
    """Seconds, and then the peak in MB, since tracing slows it."""
    planner = Planner(read_machine(MACHINE), read_model(file), Request(context=context))
    began = time.process_time()
    planner.best()
    seconds = time.process_time() - began
    tracemalloc.start()
    Planner(read_machine(MACHINE), read_model(file), Request(context=context)).best()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak / 1e6


def serving(file: Path, tokens: int) -> str:
    context = tokens + SPARE_TOKENS
    with server(file, context, "--parallel", "4", "--kv-pool", str(context)) as (front, client):
        client.call(CHAT, asking("Hello.", 4))
        began, cpu_s, held = time.monotonic(), sum(front.cpu_times()[:2]), front.memory_info().rss
        with ThreadPoolExecutor() as pool:  # a byte is a token
            job, peak = pool.submit(client.call, CHAT, asking(CUE + passage(tokens, "long"), 32)), held
            while not job.done():
                peak = max(peak, front.memory_info().rss)
                time.sleep(0.05)
        seconds, cpu_s = time.monotonic() - began, sum(front.cpu_times()[:2]) - cpu_s
        reply, restarts = job.result(), client.call("/status").json["restarts"]
        if reply.status != 200 or FOUND not in reply.text or restarts:
            raise SystemExit(f"After {restarts} restarts, the answer was {reply.body[:300]!r}")
        again_s = sum(front.cpu_times()[:2])
        client.call(CHAT, asking(CUE + passage(tokens, "long"), 32))
        again_s = sum(front.cpu_times()[:2]) - again_s
    read = reply.last("usage")["prompt_tokens"]
    return f"{read:,} | {seconds:.0f} s | {cpu_s:.2f} s | {again_s:.2f} s | {(peak - held) / 1e6:.1f} MB"


def growth(most: int) -> None:
    print(
        "| Prompt | Whole request | Front's CPU | When cached | Front's growth | Planner's CPU | Its peak |"
    )
    with tempfile.TemporaryDirectory() as name:
        scripts = {"": "Nothing.", CUE: FOUND}
        small = scripted.write(
            Path(name, "small.gguf"), "HuggingFaceTB-SmolLM3-3B", scripts, context=2 * most
        )
        large = write(Path(name, "large.gguf"), SHAPES["glm-5.2"], "Q2_K", sparse=True)
        for tokens in (most // 8, most // 4, most):
            seconds, peak = planning(large, tokens)
            print(f"| {serving(small, tokens)} | {seconds:.2f} s | {peak:.1f} MB |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("gaps", "growth"))
    parser.add_argument("model", nargs="?", default="granite")
    parser.add_argument("--tokens", type=int)
    args, options = parser.parse_known_args()
    if args.what == "growth":
        return growth(args.tokens or 480_000)
    return gaps(args.model, args.tokens or 15_000, options)


if __name__ == "__main__":
    main()
