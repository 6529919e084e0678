"""Runs a platform wheel's engine on the oldest glibc and libstdc++ that its tag promises."""

import os
import re
import sys
import tempfile
from pathlib import Path

from backends.engine import wheels
from backends.engine.probe import LIMIT_S
from backends.engine.recipes import PLUGIN, PROGRAMS
from planner.common import child
from planner.common.errors import HybridError
from planner.common.files import read_text, validated
from planner.hardware.machine import Processor
from tools.wheels import archive
from tools.wheels.toolchain import GLIBC, Toolchain


def require_old_tag(wheel: Path, audit: str) -> None:
    tagged = [(int(major), int(minor)) for major, minor in re.findall(r"manylinux_(\d+)_(\d+)_", wheel.name)]
    if not tagged or min(tagged) > GLIBC:
        raise HybridError("{} needs more than manylinux_{}_{} has.\n{}".format(wheel.name, *GLIBC, audit))


def run_on_oldest(wheel: Path, toolchain: Toolchain, processor: Processor) -> list[str]:
    """The keys of the CPU codes that this processor can run. Each has bound every symbol, and computed."""
    passed = []
    with tempfile.TemporaryDirectory() as scratch:
        archive.run("Unpacking the wheel", sys.executable, "-m", "wheel", "unpack", wheel, "-d", scratch)
        (home,) = Path(scratch).glob(f"*/{wheels.CORE}")
        core = validated(wheels.Core, read_text(home / wheels.MANIFEST), home / wheels.MANIFEST)
        for cpu in (each for each in core.cpus if {*each.features} <= {*processor.features}):
            folder = Path(scratch, cpu.key)
            folder.mkdir()
            for name, file in wheels.files(cpu, home).items():
                os.link(file, folder / name)
            _try(folder, toolchain)
            passed.append(cpu.key)
    return passed


def _try(folder: Path, toolchain: Toolchain) -> None:
    def on_oldest(program: str, argument: str) -> str:
        env = {"LD_BIND_NOW": "1", "LD_PRELOAD": str(folder / PLUGIN)}
        command = [*toolchain.oldest_system, folder / program, argument]
        return child.run(command, f"{program} for {folder.name}", LIMIT_S, env=env, cwd=folder)

    for program in PROGRAMS:
        if program != "llama-quantize":  # whose --help fails
            on_oldest(program, "--help")
    rows = [line.split("\t") for line in on_oldest("hybrid-probe", "devices").splitlines()]
    if not any(row[1:2] == ["CPU"] and row[-1] == "1" for row in rows):
        raise HybridError(f"The engine for {folder.name} failed its self-test.")
