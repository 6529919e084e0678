"""`hybrid engine build` and `hybrid engine info`"""

import os
import sys
from dataclasses import replace
from json import dumps
from pathlib import Path
from typing import Annotated, Literal

import typer

from backends.engine import source as engine_source
from backends.engine.build import build as build_engine
from backends.engine.build import build_tools
from backends.engine.build import export as export_engine
from backends.engine.cpu import portable, variants
from backends.engine.runtime import prepare
from backends.engine.select import Selection, select
from backends.engine.wheels import WheelModule
from backends.vendors.architectures import Architectures, parse_architectures
from backends.vendors.base import BackendName
from backends.vendors.detection import detect
from backends.vendors.registry import BACKENDS
from hybrid.cli.options import Json
from hybrid.planning import engine_choice, report
from planner.common.console import say
from planner.common.errors import HybridError
from planner.hardware.machine import Isa, Machine
from planner.model.engine_facts import chosen

app = typer.Typer(help="Build or describe the engine.", no_args_is_help=True, rich_markup_mode=None)
IsaOption = Annotated[
    Literal["avx512", "avx2"] | None,
    typer.Option(help="CPU code. Default: the best here.", case_sensitive=False),
]
BackendsOption = Annotated[
    str | None,
    typer.Option(metavar=",".join(BACKENDS), help="GPU backends, or cpu for none. Default: by card."),
]
ArchOption = Annotated[
    str, typer.Option(metavar="86,120,gfx906,bmg-g21", help="GPU architectures. Default: those of the cards.")
]


@app.command()
def build(
    isa: IsaOption = None,
    backends: BackendsOption = None,
    arch: ArchOption = "",
    source: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR|FILE|pinned", help="From now on use this llama.cpp, or release of llama-cpp-python."
        ),
    ] = None,
    export: Annotated[
        Path | None, typer.Option(help="Build for every processor of --isa, into this new folder.")
    ] = None,
    tools: Annotated[
        bool, typer.Option(help="With llama-bench and the others, which serving does not need.")
    ] = True,
) -> None:
    """Compile the engine into the cache. `serve` does this on first use."""
    machine = detect()
    selection = _select(machine, isa, backends, arch)
    if source:
        engine_choice.choose(source)
        # This process has read the facts of the engine before.
        given = {"--isa": isa, "--backends": backends, "--arch": arch or None, "--export": export}
        options = (f"{flag}={value}" for flag, value in given.items() if value is not None)
        os.execv(sys.executable, [sys.executable, "-P", "-m", "hybrid", "engine", "build", *options])
    if export and not engine_source.is_pinned():
        raise HybridError("Only the pinned engine can be exported.", "Add --source pinned.")
    if export:
        if not isa:
            raise HybridError("--export needs --isa.")
        return export_engine(replace(selection.engine, cpu=portable(isa)), machine, export, variants(isa))
    if isa is None and backends is None and not arch:
        selection = prepare(machine).selection
    (build_tools if tools else build_engine)(selection.engine, machine)
    return _describe(selection)


@app.command()
def info(
    isa: IsaOption = None, backends: BackendsOption = None, arch: ArchOption = "", json: Json = False
) -> None:
    """Say which engine this machine uses, and where it is."""
    selection = _select(detect(), isa, backends, arch)
    if selection.engine.built:
        build_engine(selection.engine, selection.machine)  # a wheel's files have yet to be put together
    if not json:
        return _describe(selection)
    engine = selection.engine
    facts: dict[str, object] = {
        "schema": 1,
        "version": chosen().version,
        "without_hooks": chosen().without_hooks,
    }
    facts |= {"source_sha256": engine_source.SHA256 if engine_source.is_pinned() else chosen().sha256}
    facts |= {"isa": engine.cpu.isa, "features": engine.cpu.features}
    facts |= {"wheel": engine.wheel is not None}
    facts |= {"backends": ["cpu", *(module.backend for module in engine.modules)]}
    return print(dumps(facts | {"key": engine.key, "built": engine.built, "bin": str(engine.bin)}, indent=2))


def parse_backends(listing: str | None) -> list[BackendName] | None:
    if listing is None:
        return None
    names = {name.strip().lower() for name in listing.split(",")} - {"", "cpu"}
    if unknown := names - set(BACKENDS):
        raise HybridError(
            f"There is no backend {min(unknown)!r}.", f"Choose from cpu, {', '.join(BACKENDS)}."
        )
    return [backend for backend in BACKENDS if backend in names]


def parse_targets(backends: str | None, arch: str) -> tuple[list[BackendName] | None, Architectures]:
    """Architectures alone choose their backends too."""
    wanted = parse_backends(backends)
    named = parse_architectures(arch, wanted)
    return (list(named) or None) if wanted is None else wanted, named


def _select(machine: Machine, isa: Isa | None, backends: str | None, arch: str) -> Selection:
    wanted, named = parse_targets(backends, arch)
    return select(machine, isa, wanted, named=named)


def _describe(selection: Selection) -> None:
    for line in (*report.problems(selection.machine), *selection.notes):
        say(line)
    engine = selection.engine
    origin = "" if chosen().version.startswith("tree") else "from llama-cpp-python "
    print(f"Engine  llama.cpp {origin}{chosen().version}, {engine.key}")
    if not engine.has_hooks:
        print(f"Plain   {engine_choice.PLAIN_COST}")
    brought = [module.backend for module in engine.modules if isinstance(module, WheelModule)]
    if names := [*(["cpu"] if engine.wheel else []), *brought]:
        print(f"Wheels  {', '.join(names)}")
    print(f"Built   {engine.bin}" if engine.built else "Not built yet: run `hybrid engine build`.")
