"""Writes the kit's archive: hybrid, its tools, their Python packages, and the engine's source."""

import argparse
import os
import shutil
import sys
import tarfile
import tempfile
import tomllib
from pathlib import Path

from backends.engine import hooks, source
from hybrid import provenance
from planner.common import child
from planner.common.cache import cache_dir
from planner.common.errors import HybridError
from planner.common.units import MIB, format_size

NAME = "hybrid-kit"
LARGEST_BYTES = 55 * MIB
PIP_LIMIT_S = 1800
# CMake is the machine's own, and nothing is downloaded there.
LEFT_OUT = ("cmake", "pip")
PLATFORMS = (
    "manylinux_2_31_x86_64",  # llguidance's
    "manylinux_2_28_x86_64",
    "manylinux_2_27_x86_64",
    "manylinux_2_26_x86_64",
    "manylinux2014_x86_64",
)
SCRIPT = """#!/bin/sh
cd "$(dirname "$0")" || exit
export HYBRID_CACHE="$PWD/cache" PATH="$PATH:$PWD/site/bin" PYTHONNOUSERSITE=1
export PYTHONPATH="$PWD/site${{PYTHONPATH:+:$PYTHONPATH}}"
for python in python{python} python3; do
  $python -c 'import sys; sys.exit("%d.%d" % sys.version_info[:2] != "{python}")' 2>/dev/null &&
    exec $python -m tools.kit.run "$@"
done
echo 'This kit is for Python {python}. `make kit ARGS="--python VERSION"` writes one for another.' >&2
exit 1
"""


def _install(site: Path, python: str) -> None:
    project = tomllib.loads((provenance.PACKAGES / "pyproject.toml").read_text())["project"]
    needed = [each for each in project["dependencies"] if not each.startswith(LEFT_OUT)]
    pip: list[str | Path] = [sys.executable, "-m", "pip", "install", "--no-compile", "--target", site]
    foreign = ["--only-binary=:all:", f"--python-version={python}", *(f"--platform={p}" for p in PLATFORMS)]
    child.run([*pip, *foreign, *needed, "gguf"], "Fetching the Python packages", PIP_LIMIT_S)
    child.run([*pip, "--no-deps", provenance.PACKAGES], "Installing hybrid", PIP_LIMIT_S)
    shutil.copytree(
        provenance.PACKAGES / "tools", site / "tools", ignore=shutil.ignore_patterns("__pycache__")
    )
    # They name this machine's paths.
    scripts = [file for file in (site / "bin").iterdir() if file.read_bytes().startswith(b"#!")]
    for file in (*scripts, *site.glob("hybrid-*/direct_url.json")):
        file.unlink()


def _add_engine(cache: Path) -> None:
    """It comes patched too, since the machine may lack `patch`. The archive holds like files once."""
    plain, patched = source.obtain_pinned(), hooks.patched_source()
    own = shutil.copytree(plain, cache / plain.relative_to(cache_dir()))

    def link_or_copy(file: str, target: str) -> None:
        twin = own / Path(file).relative_to(patched)
        is_same = twin.exists() and twin.read_bytes() == Path(file).read_bytes()
        os.link(twin, target) if is_same else shutil.copy(file, target)

    shutil.copytree(patched, cache / patched.relative_to(cache_dir()), copy_function=link_or_copy)


def _anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


def write(folder: Path, python: str) -> Path:
    with tempfile.TemporaryDirectory() as scratch:
        kit, archive = Path(scratch, NAME), Path(scratch, f"{NAME}.tar.xz")
        _install(kit / "site", python)
        _add_engine(kit / "cache")
        (kit / "revision").write_text(provenance.revision() or "unknown")
        shutil.copy(provenance.PACKAGES / "docs/kit.md", kit / "README.md")
        (kit / "run").write_text(SCRIPT.format(python=python))
        (kit / "run").chmod(0o755)
        with tarfile.open(archive, "w:xz") as tar:
            tar.add(kit, NAME, filter=_anonymous)
        if (size := archive.stat().st_size) > LARGEST_BYTES:
            raise HybridError(f"The kit has {format_size(size)}, and may have {format_size(LARGEST_BYTES)}.")
        folder.mkdir(parents=True, exist_ok=True)
        return Path(shutil.move(archive, folder / archive.name))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("dist"))
    parser.add_argument("--python", default="3.12", help="the version on the machine that will run it")
    args = parser.parse_args()
    archive = write(args.out, args.python)
    print(f"{format_size(archive.stat().st_size)}  {archive}")


if __name__ == "__main__":
    try:
        main()
    except HybridError as error:
        sys.exit(f"{error.cause} {error.remedy}")
