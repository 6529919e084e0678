"""Measures the tables of docs/performance.md, and writes them there.

python -m tools.benchmarks.tables --ik FOLDER --processor WORDS [depth|short|families]...

FOLDER has ik_llama.cpp's llama-server and llama-bench.
"""

import argparse
import datetime
import re
import shlex
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import median

from tools.benchmarks import depth, families
from tools.benchmarks.files import FAMILIES, model_file
from tools.benchmarks.kernels import Bench, ratio
from tools.benchmarks.machine import Testbed, testbed
from tools.benchmarks.predictions import first_use
from tools.benchmarks.rounds import interleave

PAGE = Path(__file__).parents[2] / "docs/performance.md"
TITLES = {
    "granite": "Granite 3.1 1B-A400M, Q4_K_M",
    "smollm3": "SmolLM3-3B, Q4_K_M",
    "27b-slice": "Qwen3.8-27B, 4 layers, IQ4_XS",
    "35b-slice": "Qwen3.6-35B-A3B, 8 layers, Q4_K_M",
    "35b-whole": "Qwen3.6-35B-A3B, all 40 layers, IQ3_S",
    "flash-next": "Qwen3.8-Flash-Next, 4 layers",
    "glm": "GLM-5.2, 1 layer",
    "deepseek": "DeepSeek-V4-Flash, 2 layers",
    "kimi": "Kimi Linear, 4 layers",
    "nemotron": "Nemotron 3 Nano, 7 layers",
}
RUN_BY_IK = ("glm", "deepseek")
ROUNDS = 3
RATIOS = ("Times llama.cpp", "Times ik")
Rows = Iterator[Sequence[str]]


def figure(values: Sequence[float]) -> str:
    return f"{float(f'{median(values):.3g}'):,.10g}"


def beside_peers(by_name: Mapping[str, Sequence[float]]) -> list[str]:
    ratios = (f"{ratio(by_name, 'ours', x):.2f}" if x in by_name else "" for x in ("stock", "peer"))
    return [figure(by_name["ours"]), *ratios]


def at_depth(bed: Testbed, ik: Path) -> Rows:
    yield "Model", "Engine", "First token, s", "Prefill of 512 more", "Decode"
    engines = {
        "ours": "hybrid",
        "ours, q8_0 cache": "hybrid, `--kv-type q8_0`",
        "peer 1": "ik",
        "stock": "llama.cpp",
    }
    peer = f"{shlex.quote(str(ik / 'llama-server'))} -rtr -ctk q8_0 -ctv q8_0"
    _, *columns = depth.compare(bed, model_file("granite"), True, [peer], 7).values()
    for number, (name, title) in enumerate(engines.items()):
        yield "" if number else TITLES["granite"], title, *(figure(column[name]) for column in columns)


def short(bed: Testbed, ik: Path) -> Rows:
    yield "Model", "Prefill", *RATIOS, "Decode", *RATIOS
    command = [str(bed.engine.bin / "llama-bench"), "-t", bed.threads]
    benches = {
        "ours": Bench(command, bed.our_env()),
        "stock": Bench(command, bed.stock_env),
        "peer": Bench([str(ik / "llama-bench"), "-t", bed.threads, "-rtr", "1"]),
    }
    for name in ("granite", "smollm3", "27b-slice", "35b-slice", "35b-whole"):
        samples = interleave(
            {label: partial(each, model_file(name)) for label, each in benches.items()}, ROUNDS
        )
        yield TITLES[name], *beside_peers(samples["prefill"]), *beside_peers(samples["decode"])


def of_families(bed: Testbed, ik: Path) -> Rows:
    yield "Family", "Prefill", *RATIOS, "Decode", *RATIOS
    for name in FAMILIES:
        peer = f"{shlex.quote(str(ik / 'llama-server'))} -dsa -rtr" if name in RUN_BY_IK else None
        options = argparse.Namespace(depths=[depth.DEPTH], rounds=ROUNDS, peer=peer, peer_depth=depth.DEPTH)
        with first_use(), tempfile.TemporaryDirectory() as states:
            (samples,) = families.compare(bed, name, options, Path(states))
        yield (
            TITLES[name],
            *beside_peers(samples["prefill, tokens/s"]),
            *beside_peers(samples["decode, tokens/s"]),
        )


TABLES = {"depth": at_depth, "short": short, "families": of_families}


def write(name: str, rows: Rows, caption: str) -> None:
    lines = []
    for row in rows:
        print(line := f"| {' | '.join(row)} |", flush=True)
        lines.append(line)
    lines.insert(1, "|---" * (lines[0].count("|") - 1) + "|")
    text = "\n".join([*lines, "", caption, ""])
    place = re.compile(rf"(<!-- table {name} -->\n).*?(<!-- end -->)", re.DOTALL)
    PAGE.write_text(place.sub(lambda found: f"{found[1]}{text}{found[2]}", PAGE.read_text()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tables", nargs="*", default=list(TABLES))
    parser.add_argument("--ik", type=Path, required=True)
    parser.add_argument("--processor", required=True, help="as the captions are to name it")
    args = parser.parse_args()
    with testbed() as bed:
        for name in args.tables:
            caption = f"Measured on {bed.threads} cores of {args.processor}, on {datetime.date.today()}."
            write(name, TABLES[name](bed, args.ik), caption)


if __name__ == "__main__":
    main()
