"""Builds the pure wheel, the platform wheel, and a wheel for each GPU module in the cache."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from backends.vendors.detection import detect
from planner.common.console import say
from planner.common.errors import HybridError
from planner.hardware.machine import Machine
from tools.wheels import archive, binaries, module_wheel, platform_wheel, toolchain, trial


def _platform(machine: Machine, out: Path) -> list[Path]:
    """It reaches `out` only when it has passed."""
    compiler = toolchain.install()
    files = binaries.compile_all(compiler, machine)
    pure = platform_wheel.pure(out)
    with tempfile.TemporaryDirectory() as scratch:
        files = binaries.without_debug_data(compiler, files, Path(scratch))
        wheel = platform_wheel.make(pure, files, binaries.CPUS, compiler.licences, Path(scratch))
        trial.require_old_tag(wheel, archive.audit(wheel))
        passed = trial.run_on_oldest(wheel, compiler, machine.processor)
        say(f"Ran on the oldest libraries: {', '.join(passed)}.")
        return [pure, Path(shutil.move(wheel, out / wheel.name))]


def _show(wheel: Path) -> None:
    print(f"{wheel.stat().st_size / 1e6:6.1f} MB  {wheel}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("dist"))
    parser.add_argument("--only", choices=("platform", "modules"))
    args, machine = parser.parse_args(), detect()
    if machine.processor.isa == "native":
        raise HybridError("Wheels are built on an x86-64 processor with AVX2.")
    for wheel in _platform(machine, args.out) if args.only != "modules" else ():
        _show(wheel)
    for module, file in module_wheel.built() if args.only != "platform" else ():
        _show(module_wheel.make(module, file, args.out))


if __name__ == "__main__":
    try:
        main()
    except HybridError as error:
        sys.exit(f"{error.cause} {error.remedy}")
