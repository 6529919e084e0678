"""Speed where coding agents work, 15,000 tokens into a conversation, beside the engine's own and any peers'.

python -m tools.benchmarks.depth MODEL... [--rounds N] [--no-stock] [--peer 'PATH/llama-server OPTIONS']...

Each contender is a server that keeps its cache. All read one prompt, 512 tokens at a time and in turn, so the
machine's drift falls on them alike. Times are the servers' own.
"""

import argparse
import shlex
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from backends.launch.rotation import rotation_env
from hybrid.evaluate.prompts import passage
from tools.benchmarks.files import model_file
from tools.benchmarks.machine import Testbed, testbed
from tools.benchmarks.rounds import Samples, interleave, show
from tools.benchmarks.servers import STEP, Server, serving

MIDDLE, DEPTH, CONTEXT = 8192, 15_000, 20_480


def measure(servers: Mapping[str, Server], rounds: int) -> Samples:
    tokens = next(iter(servers.values())).post("/tokenize", {"content": passage(8 * CONTEXT, seed=0)})[
        "tokens"
    ]

    def read_to(depth: int, steps: int) -> dict[str, list[float]]:
        return interleave({name: partial(s.read, tokens, depth, STEP) for name, s in servers.items()}, steps)[
            "seconds"
        ]

    for server in servers.values():  # warms it up, and shows before the long part that it keeps its cache
        server.write(*tokens[10:12])
        server.write(*tokens[10:12])
        server.forget()
    first, second = read_to(MIDDLE, MIDDLE // STEP), read_to(DEPTH, -(-(DEPTH - MIDDLE) // STEP))
    decode = interleave({name: partial(s.write, *tokens[10:12]) for name, s in servers.items()}, rounds)
    more = read_to(CONTEXT, min(rounds, 3))
    return {
        f"prefill of {MIDDLE:,}, tokens/s": {name: [MIDDLE / sum(first[name])] for name in servers},
        f"first token at {DEPTH:,}, s": {name: [sum(first[name] + second[name])] for name in servers},
        f"{STEP} more, tokens/s": {name: [STEP / seconds for seconds in more[name]] for name in servers},
        **decode,
    }


def compare(bed: Testbed, file: Path, stock: bool, peers: Sequence[str], rounds: int) -> Samples:
    engine = [str(bed.engine.bin / "llama-server")]
    quantised = ["-ctk", "q8_0", "-ctv", "q8_0"]
    rotation = rotation_env(bed.engine, bed.our_env(), str(file), ["-m", str(file), "-np", "1", *quantised])
    contenders: dict[str, tuple[list[str], Mapping[str, str] | None]] = {
        "ours": (engine, bed.our_env()),
        "ours, q8_0 cache": ([*engine, *quantised], {**bed.our_env(), **rotation}),
    }
    if stock:
        contenders["stock"] = engine, bed.stock_env
    contenders |= {f"peer {n}": (shlex.split(peer), None) for n, peer in enumerate(peers, 1)}
    with ExitStack() as stack:
        servers = {
            name: stack.enter_context(serving(*how, file, bed.threads, CONTEXT))
            for name, how in contenders.items()
        }
        return measure(servers, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["granite", "smollm", "35b-slice"])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--no-stock", dest="stock", action="store_false")
    parser.add_argument("--peer", action="append", default=[])
    args = parser.parse_args()
    with testbed() as bed:
        for name in args.models:
            print(name)
            show(compare(bed, model_file(name), args.stock, args.peer, args.rounds))


if __name__ == "__main__":
    main()
