"""Builds an engine in the user's cache, compiling only the parts that it does not have yet.

An engine is a folder of hard links to three kinds of part, each compiled in a folder of its own: the
core, which depends on the CPU code; a module for each GPU backend; and our plugin and probe.
A part that an installed wheel has is taken from there.
"""

import hashlib
import itertools
import os
import shutil
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from backends.engine import cmake, cxx_runtime, hooks, prebuilt, recipes, source, wheels
from backends.engine.cpu import CpuCode
from backends.engine.recipes import CPU_LIBRARY, NATIVE, PLUGIN, RECIPE
from backends.vendors.base import Module
from backends.vendors.detection import detect
from planner.common.cache import exclusive
from planner.common.console import say
from planner.common.errors import HybridError
from planner.common.files import digest_of, write_whole
from planner.common.units import GIB
from planner.hardware.machine import Machine

BYTES_PER_JOB = 2 * GIB
ARCHITECTURES = "architectures"  # a file in the folder of a finished module


@dataclass(frozen=True)
class Sources:
    """Digests of what an engine is made from."""

    home: Path
    recipe: str
    native: str
    everything: str
    wheel: wheels.Core | None
    cxx_runtime: str

    @classmethod
    def now(cls) -> "Sources":
        system = hashlib.sha256(" ".join(cxx_runtime.installed()).encode()).hexdigest()[:10]
        everything = digest_of(hooks.SERIES, RECIPE, NATIVE)
        return cls(hooks.home(), digest_of(RECIPE), digest_of(NATIVE), everything, wheels.core(), system)


@dataclass(frozen=True)
class Engine:
    cpu: CpuCode
    modules: tuple[Module, ...] = ()
    sources: Sources = field(default_factory=Sources.now, compare=False, repr=False)
    """Taken once, so that a server keeps the files it started with when the package is upgraded."""

    @property
    def key(self) -> str:
        return "+".join([self.cpu.key, *(module.key for module in self.modules)])

    @property
    def bin(self) -> Path:
        """Its name changes with our own C++ source, and an earlier one's files stay as they are."""
        if home := prebuilt.folder():
            return prebuilt.bin_folder(prebuilt.variant_folder(home, self.cpu), self.modules)
        digests = [self.wheel.digest if self.wheel else self.sources.everything]
        digests += [module.digest for module in self.modules if isinstance(module, wheels.WheelModule)]
        # A toolkit's runtime must not outlast an upgrade of the system's, which the drivers may then need.
        digests += [self.sources.cxx_runtime] if self.modules else []
        return source.engine_home() / self.key / "-".join(digests) / "bin"

    @property
    def has_hooks(self) -> bool:
        return hooks.are_on()

    @property
    def plugin(self) -> Path:
        return self.bin / PLUGIN

    @property
    def wheel(self) -> wheels.Core | None:
        """The installed wheel, if it has this CPU code."""
        found = None if prebuilt.folder() else self.sources.wheel
        return found if found and self.cpu in found.cpus else None

    @property
    def built(self) -> bool:
        """Nothing is left to compile."""
        brought = all(isinstance(module, wheels.WheelModule) for module in self.modules)
        return self.bin.exists() or (brought and self.wheel is not None)

    @property
    def core(self) -> Path:
        return self.sources.home / "parts" / f"core-{self.cpu.key}-{self.sources.recipe}"

    @property
    def native(self) -> Path:
        return self.core.with_name(f"plugin-{self.cpu.key}-{self.sources.native}")


def build(engine: Engine, machine: Machine) -> Engine:
    target, plain = engine.bin, replace(engine, modules=()).bin
    if not target.exists():
        if plain.exists():  # what it was made from may have been replaced since
            files = {file.name: file for file in plain.iterdir()}
        else:
            files = wheels.files(engine.cpu) if engine.wheel else _compile(engine, machine)
        modules = [(build_module(module, machine), module.env) for module in engine.modules]
        files |= cxx_runtime.wanted_beside(files[CPU_LIBRARY], modules)
        _link(files | {file.name: file for file, _ in modules}, target)
    return engine


def build_tools(engine: Engine, machine: Machine) -> Engine:
    """Adds the programs that serving does not need."""
    for folder in (build(replace(engine, modules=()), machine).bin, build(engine, machine).bin):
        if engine.has_hooks and not all((folder / name).exists() for name in recipes.TOOLS):
            project = replace(recipes.core(engine.cpu), title="the engine's tools")
            made = compile_part(engine.core, project, machine, "finished-tools")
            with exclusive(folder, "installing the engine"):
                for file in sorted(
                    made.iterdir(), key=lambda each: each.name in recipes.TOOLS
                ):  # libraries first
                    if not os.path.lexists(folder / file.name):
                        _place(file, folder / file.name)
    return engine


def tool(engine: Engine, name: str) -> Path:
    """One of those programs, which is compiled when it is first wanted."""
    return (engine if (engine.bin / name).exists() else build_tools(engine, detect())).bin / name


def _compile(engine: Engine, machine: Machine) -> dict[str, Path]:
    core_part, plugin_part = engine.core, engine.native
    core = compile_part(core_part, recipes.core(engine.cpu, tools=()), machine)
    native = compile_part(plugin_part, recipes.plugin(engine.cpu, core), machine)
    return {file.name: file for file in (*core.iterdir(), *native.iterdir())}


def export(engine: Engine, machine: Machine, home: Path, variants: Sequence[CpuCode] = ()) -> None:
    """Copies it to a new folder, for HYBRID_ENGINE, with the CPU code of later processors of its family."""
    if home.exists() and any(home.iterdir()):
        raise HybridError(f"{home} is not empty.", "Export to a new folder.")
    libraries = {cpu: _cpu_library(cpu, machine) for cpu in variants}
    whole = prebuilt.bin_folder(home, engine.modules)
    shutil.copytree(build_tools(engine, machine).bin, whole, symlinks=True)
    files = {file.name: file for file in whole.iterdir()}
    _link_subsets(files, engine.modules, home)
    for cpu, library in libraries.items():
        (home / cpu.key).mkdir()
        own = Path(shutil.copy(library, home / cpu.key / CPU_LIBRARY))
        _link_subsets(files | {CPU_LIBRARY: own}, engine.modules, home / cpu.key)
    modules = tuple(map(prebuilt.elsewhere, engine.modules))
    manifest = prebuilt.Manifest(cpu=engine.cpu, modules=modules, variants=tuple(variants))
    (home / prebuilt.MANIFEST).write_text(manifest.model_dump_json(indent=2))


def _cpu_library(cpu: CpuCode, machine: Machine) -> Path:
    if Engine(cpu).wheel:
        return wheels.files(cpu)[CPU_LIBRARY]
    folder = hooks.home() / "parts" / f"cpu-{cpu.key}"
    return compile_part(folder, recipes.cpu_library(cpu), machine) / CPU_LIBRARY


def _link_subsets(files: Mapping[str, Path], modules: Sequence[Module], home: Path) -> None:
    for size in range(len(modules) + 1):
        for subset in itertools.combinations(modules, size):
            others = {module_file(module).name for module in modules if module not in subset}
            kept = {name: file for name, file in files.items() if name not in others}
            _link(kept, prebuilt.bin_folder(home, subset))


def module_file(module: Module) -> Path:
    return source.engine_home() / "parts" / module.key / "bin" / f"libggml-{module.library}.so"


def covering(module: Module) -> Module:
    """One that is compiled already for its architectures and more, as by `--arch`; or else itself."""
    parts = module_file(module).parents[2]
    compiled = [
        replace(module, architectures=tuple(listing.read_text().split()))
        for listing in sorted(parts.glob(f"{replace(module, architectures=()).key}-*/{ARCHITECTURES}"))
    ]
    fitting = [
        each for each in compiled if module.architectures and {*module.architectures} <= {*each.architectures}
    ]
    return min(fitting, key=lambda each: len(each.architectures), default=module)


def build_module(module: Module, machine: Machine) -> Path:
    """Each module has a build of its own, because each vendor's needs that vendor's compiler."""
    if isinstance(module, wheels.WheelModule):
        return module.file
    file = module_file(module)
    compile_part(file.parent.parent, recipes.gpu_module(module), machine)
    if not (listing := file.parent.parent / ARCHITECTURES).exists():
        write_whole(listing, " ".join(module.architectures))
    return file


def compile_part(folder: Path, project: cmake.Project, machine: Machine, mark: str = "finished") -> Path:
    """Compiles `project` unless it is finished, and returns the folder of what it made."""
    finished = folder / mark
    with exclusive(folder, f"compiling {project.title}"):
        if not finished.exists():
            started = time.monotonic()
            cmake.build(project, folder, _jobs(machine))
            finished.touch()
            say(f"Compiled {project.title} in {time.monotonic() - started:.0f} s.")
    return folder / "bin"


def _jobs(machine: Machine) -> int:
    cpus = machine.processor.cpu_quota or len(os.sched_getaffinity(0))
    return max(1, min(int(cpus), sum(cpu.free_bytes for cpu in machine.cpus) // BYTES_PER_JOB))


def _link(files: Mapping[str, Path], folder: Path) -> None:
    """The folder appears whole or not at all. Engine programs load the modules that lie beside them."""
    with exclusive(folder, "installing the engine"):
        if not folder.exists():
            scratch = Path(tempfile.mkdtemp(dir=folder.parent))
            for name, file in files.items():
                _place(file, scratch / name)
            scratch.chmod(0o755)
            scratch.rename(folder)


def _place(file: Path, target: Path) -> None:
    """A wheel's file cannot be linked from another file system, or if another user has installed it."""
    try:
        os.link(file, target, follow_symlinks=False)
    except OSError:
        shutil.copy(file, target, follow_symlinks=False)
