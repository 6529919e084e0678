"""A process has one C++ runtime, and a module from a newer compiler, such as conda's, needs a newer one."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from backends.vendors.base import TOOL_LIMIT_S
from planner.common import child

STANDARD_LIBRARY, UNWINDER = "libstdc++.so.6", "libgcc_s.so.1"
SYSTEM = Path("/usr")


def wanted_beside(core: Path, modules: Iterable[tuple[Path, Mapping[str, str]]]) -> dict[str, Path]:
    """The newest runtime's files by name, unless it is the core's. Each module comes with its environment."""
    if not (theirs := [_found_by(file, env) for file, env in modules]):
        return {}
    newest = max(theirs, key=_version)
    return newest if _version(newest) > _version(_found_by(core, {})) else {}


def installed() -> list[str]:
    """The file names of the system's own, which have its version. What is wanted changes with them."""
    places = ("lib*", "lib/*-linux-gnu")
    return sorted({file.name for place in places for file in SYSTEM.glob(f"{place}/{STANDARD_LIBRARY}.*")})


def _found_by(file: Path, env: Mapping[str, str]) -> dict[str, Path]:
    env = {**os.environ, **env, "PATH": os.defpath}
    listing = child.run(["ldd", file], f"Listing the libraries of {file.name}", TOOL_LIMIT_S, env=env)
    found = re.findall(r"^\s*(\S+) => (/.*) \(0x", listing, re.MULTILINE)
    return {name: Path(path).resolve() for name, path in found if name in (STANDARD_LIBRARY, UNWINDER)}


def _version(runtime: Mapping[str, Path]) -> list[int]:
    """From a name such as libstdc++.so.6.0.30."""
    return [int(part) for part in re.findall(r"\d+", runtime.get(STANDARD_LIBRARY, Path()).name)]
