"""Makes a wheel of a folder, and has auditwheel give it the oldest platform that it runs on."""

import os
import re
import shutil
import sys
import sysconfig
import tempfile
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from backends.engine import source
from planner.common import child
from planner.common.errors import HybridError

LIMIT_S = 1800
UNAUDITED = "Wheel-Version: 1.0\nGenerator: hybrid\nRoot-Is-Purelib: false\nTag: py3-none-linux_x86_64\n"


def run(what: str, *command: str | Path, cwd: Path | None = None) -> str:
    """Finds the tools of this Python environment, whether or not it is active."""
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])
    program = shutil.which(command[0], path=path) or command[0]
    return child.run([program, *command[1:]], what, LIMIT_S, env={**os.environ, "PATH": path}, cwd=cwd)


def add_binary(file: Path, target: Path) -> None:
    """The copy looks for libraries beside itself, and in no folder of the machine that built it."""
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(file, target)
    run(f"Setting the search path of {file.name}", "patchelf", "--set-rpath", "$ORIGIN", target)


def needed(file: Path) -> list[str]:
    return run(f"Reading {file.name}", "patchelf", "--print-needed", file).split()


def audit(wheel: Path) -> str:
    """Which versions of the system's libraries it needs."""
    return run("auditwheel", sys.executable, "-m", "auditwheel", "show", wheel)


def engine_licences() -> dict[str, Path]:
    tree = source.obtain()
    files = [tree / "LICENSE", *tree.glob("licenses/*"), *tree.glob("vendor/**/LICENSE*")]
    return {f"llama.cpp/{file.relative_to(tree)}": file for file in files}


def pack(folder: Path, out: Path, licences: Iterable[tuple[str, Path]], outside: Sequence[str] = ()) -> Path:
    """`outside` has the libraries that the wheel may need and not hold, beyond those of every system."""
    (info,) = folder.glob("*.dist-info")
    (info / "WHEEL").write_text(UNAUDITED)
    for name, file in licences:
        (info / "licenses" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, info / "licenses" / name)
    with tempfile.TemporaryDirectory() as scratch:
        run("Packing the wheel", sys.executable, "-m", "wheel", "pack", folder, "--dest-dir", scratch)
        (packed,) = Path(scratch).iterdir()
        audit = [sys.executable, "-m", "auditwheel", "repair", f"--wheel-dir={scratch}/audited"]
        run("auditwheel", *audit, *(f"--exclude={name}" for name in outside), packed)
        (audited,) = Path(scratch, "audited").iterdir()
        # An engine runs from a folder in the cache, where it would not find what auditwheel has copied in.
        with zipfile.ZipFile(audited) as contents:
            if added := [name for name in contents.namelist() if re.match(r"[^/]+\.libs/.", name)]:
                raise HybridError(f"{audited.name} needs a library that it was not given: {added[0]}.")
        out.mkdir(parents=True, exist_ok=True)
        return Path(shutil.move(audited, out / audited.name))
