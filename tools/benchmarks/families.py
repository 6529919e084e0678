"""This year's families at several depths, beside the engine's own kernels, a peer and our predictions.

python -m tools.benchmarks.families [FAMILY...] [--depths N...] [--peer 'PATH/llama-server OPTIONS']

At each depth the contenders take turns to read 512 more tokens and to write some. Stock gets its cache from
us, since it would take hours to reach the last depth. The peer reads the prompt, as far as --peer-depth.
"""

import argparse
import shlex
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from hybrid.evaluate.prompts import passage
from hybrid.planning.steps import plan_here
from planner.model.facts import Model, read_model
from planner.plan.request import Request
from planner.plan.workload import Workload
from tools.benchmarks.files import FAMILIES, model_file
from tools.benchmarks.kernels import work_per_token
from tools.benchmarks.machine import Testbed, testbed
from tools.benchmarks.predictions import first_use
from tools.benchmarks.rounds import Figures, Samples, interleave, show
from tools.benchmarks.servers import OUTPUT, STEP, Server, serving


def turn(server: Server, tokens: Sequence[int]) -> Figures:
    prefill = STEP / server.read(tokens, len(tokens), STEP)["seconds"]
    return {"prefill, tokens/s": prefill, **server.write(*tokens[10:12])}


def reading_alone(bed: Testbed, model: Model) -> Figures:
    return {"decode, tokens/s": bed.peaks().read_bytes_s / work_per_token(model)["decode"]}


def predicted(model: Model, depth: int, context: int) -> str:
    load = Workload(name="turn", prompt_tokens=depth, output_tokens=OUTPUT, cached_share=1 - STEP / depth)
    request = Request("single", workload=load, context=context, slots=1, speculation="off", packed=True)
    speed = plan_here(model, request)[0].predicted
    return f"predicted: {speed.prefill_tps:.4g} in prefill, {speed.decode_tps:.4g} in decode"


def compare(bed: Testbed, name: str, args: argparse.Namespace, states: Path) -> Iterator[Samples]:
    """For each depth."""
    model = read_model(file := model_file(name))
    context = max(args.depths) + (args.rounds + 2) * 2 * STEP
    engine = [str(bed.engine.bin / "llama-server"), "--slot-save-path", str(states)]
    with ExitStack() as stack:

        def start(command: Sequence[str], env: dict[str, str] | None) -> Server:
            return stack.enter_context(serving(command, env, file, bed.threads, context))

        ours = start(engine, bed.our_env())
        servers = {"ours": ours, "stock": start(engine, dict(bed.stock_env))}
        # Without an indexer the cache's values change no speed, and a census passes over a prompt uncomputed.
        leader = ours if model.has_indexer else start(engine, bed.our_env(f"census {states / 'census'}"))
        servers |= {"peer": start(shlex.split(args.peer), None)} if args.peer else {}
        tokens = ours.post("/tokenize", {"content": passage(8 * context, seed=0)})["tokens"]
        for server in servers.values():
            server.write(*tokens[10:12])
            server.forget()
        for depth in sorted(args.depths):
            rounds = args.rounds if depth <= args.peer_depth else min(2, args.rounds)
            if depth > args.peer_depth:
                servers.pop("peer", None)
            for reader in {leader, servers.get("peer", leader)}:
                reader.read(tokens, depth, depth)
            leader.hand_over(servers[label] for label in ("ours", "stock") if servers[label] is not leader)
            middle = depth + (rounds + 1) * (STEP + OUTPUT) // 2
            print(f"{name} from {depth:,}; {predicted(model, middle, context)}")
            turns = {label: partial(turn, each, tokens) for label, each in servers.items()}
            yield interleave(
                {**turns, "only reading the weights": partial(reading_alone, bed, model)}, rounds
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("families", nargs="*", default=list(FAMILIES))
    parser.add_argument("--depths", type=int, nargs="+", default=[512, 4096, 15_000, 65_536])
    parser.add_argument("--rounds", type=int, default=3, help="beyond --peer-depth, at most 2")
    parser.add_argument("--peer")
    parser.add_argument("--peer-depth", type=int, default=15_000)
    args = parser.parse_args()
    with first_use(), testbed() as bed, tempfile.TemporaryDirectory() as states:
        for name in args.families:
            for samples in compare(bed, name, args, Path(states)):
                show(samples)


if __name__ == "__main__":
    main()
