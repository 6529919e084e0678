"""Compiles what the platform wheel holds: the core once, and only the CPU code and the plugin again."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from backends.engine import hooks, recipes
from backends.engine.build import compile_part
from backends.engine.cmake import Project
from backends.engine.cpu import portable, variants
from backends.engine.recipes import CPU_LIBRARY, NATIVE, PLUGIN, RECIPE
from planner.common.errors import HybridError
from planner.common.files import digest_of
from planner.hardware.machine import Machine
from tools.wheels import archive
from tools.wheels.platform_wheel import stored_names
from tools.wheels.toolchain import Toolchain

CPUS = (portable("avx2"), *variants("avx2"), portable("avx512"), *variants("avx512"))
# libstdc++'s state for exceptions, streams, locales, error codes and call_once. A process must have one.
SHARED_STATE = (
    "__cxa_get_globals", "_ZNSt8ios_base4InitC1Ev", "_ZNSt6locale7classicEv", "_ZNSt7__cxx118numpunctIcE2idE",
    "_ZNSt3_V216generic_categoryEv", "__once_proxy",
)  # fmt: skip


def compile_all(toolchain: Toolchain, machine: Machine) -> dict[str, Path]:
    """By their names in the wheel."""
    home = hooks.home() / "wheels" / toolchain.key

    def part(name: str, project: Project) -> Path:
        return compile_part(home / name, toolchain.compiling(project), machine)

    base, *others = CPUS
    core = part(f"core-{base.key}-{digest_of(RECIPE)}", recipes.core(base))
    files = stored_names(core) | {"libgomp.so.1": toolchain.compiler / "lib/libgomp.so.1"}
    for cpu in others:
        files[f"{CPU_LIBRARY}+{cpu.key}"] = part(f"cpu-{cpu.key}", recipes.cpu_library(cpu)) / CPU_LIBRARY
    files |= stored_names(part(f"plugin-avx2-{digest_of(NATIVE)}", recipes.plugin(portable("avx2"), core)))
    wide = replace(recipes.plugin(portable("avx512"), core), targets=("hybrid",))
    files[f"{PLUGIN}+avx512"] = part(f"plugin-avx512-{digest_of(NATIVE)}", wide) / PLUGIN
    for file in files.values():
        require_one_runtime(toolchain.tool("nm"), file)
    return files


def require_one_runtime(nm: Path | str, file: Path) -> None:
    """The linker takes whole objects from libstdc++.a, and could take one with state."""
    defined = archive.run(f"Reading {file.name}", nm, "--defined-only", file).split()
    if twice := [symbol for symbol in SHARED_STATE if symbol in defined]:
        raise HybridError(f"{file} has its own {twice[0]}, which must be the system's.")


def without_debug_data(toolchain: Toolchain, files: Mapping[str, Path], folder: Path) -> dict[str, Path]:
    for name, file in files.items():
        archive.run(f"Stripping {name}", toolchain.tool("strip"), "--strip-debug", "-o", folder / name, file)
    return {name: folder / name for name in files}
