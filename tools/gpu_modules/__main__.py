"""python -m tools.gpu_modules [BACKEND...] [--arch 86,gfx906] [--mmdebstrap=OPTION]... [--pytest=OPTION]...

Installs the toolchains, compiles each module with `hybrid engine build`, and runs tests/gpu_modules on them.
"""

import argparse
import os
import site
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from backends.vendors.architectures import parse_architectures
from backends.vendors.base import BackendName
from backends.vendors.registry import BACKENDS
from hybrid.cli.engine import parse_backends
from planner.common.cache import cache_dir
from planner.common.errors import HybridError
from tools.gpu_modules import toolchains

PROJECT = Path(__file__).parents[2]
ARCHITECTURES = "86,gfx906"
# Or OpenCL's CPU driver compiles all the hundreds of kernels of a file to run one, for minutes.
ONLY_TO_COMPILE = {"xpu": {"LDFLAGS": "-fsycl-device-code-split=per_kernel"}}


def environment(backend: BackendName, mmdebstrap: Sequence[str]) -> dict[str, str]:
    """What a user of that toolchain would have set."""
    if backend == "rocm":
        return {}
    folder = toolchains.conda(backend)
    if backend == "cuda":
        return {"CUDA_PATH": str(folder), "NVCC_CCBIN": str(next(folder.glob("bin/*-linux-gnu-g++")))}
    if backend == "xpu":
        level_zero = toolchains.level_zero(toolchains.debian(mmdebstrap))
        return {
            "CMPLR_ROOT": str(folder),
            "MKLROOT": str(toolchains.mkl()),
            "CMAKE_PREFIX_PATH": str(level_zero),
        }
    return {"VULKAN_SDK": str(folder)}


def python_in(root: Path) -> list[str | Path]:
    """A Python with this one's packages and this user's cache, to which `root` is the whole system."""
    own = toolchains.conda("sandbox")
    command: list[str | Path] = [own / "bin/bwrap", "--die-with-parent", "--bind", root, "/", "--dev", "/dev"]
    command += ["--bind", "/proc", "/proc", "--ro-bind", "/sys", "/sys", "--tmpfs", "/tmp"]
    for folder in (cache_dir(), PROJECT, sys.prefix):
        command += ["--bind", folder, folder]
    packages = os.pathsep.join([str(PROJECT), *site.getsitepackages()])
    command += ["--setenv", "PYTHONPATH", packages, "--setenv", "PATH", "/usr/bin"]
    return [*command, "--setenv", "HYBRID_CACHE", cache_dir(), own / "bin/python"]


def run(python: Sequence[str | Path], env: Mapping[str, str], *arguments: str) -> None:
    subprocess.run([*python, "-m", *arguments], env={**os.environ, **env}, cwd=PROJECT, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("backends", nargs="*", default=list(BACKENDS))
    parser.add_argument("--arch", default=ARCHITECTURES)
    parser.add_argument("--mmdebstrap", action="append", default=[])
    parser.add_argument("--pytest", action="append", default=[])
    args = parser.parse_args()
    backends = parse_backends(",".join(args.backends)) or []
    named = parse_architectures(args.arch, None)

    here = [sys.executable]
    run(here, {}, "hybrid", "engine", "build", "--backends", "cpu")
    with_rocm = python_in(toolchains.debian(args.mmdebstrap)) if "rocm" in backends else here
    whole = {"HYBRID_TEST_BACKENDS": ",".join(backends), "HYBRID_TEST_ARCH": args.arch}
    for backend in backends:
        env = environment(backend, args.mmdebstrap)
        options = ["--backends", backend, "--arch", ",".join(named.get(backend, ()))]
        compiling = env | ONLY_TO_COMPILE.get(backend, {})
        run(with_rocm if backend == "rocm" else here, compiling, "hybrid", "engine", "build", *options)
        whole |= env
    run(with_rocm, whole, "pytest", "-s", "tests/gpu_modules", *args.pytest)


if __name__ == "__main__":
    try:
        main()
    except (HybridError, subprocess.CalledProcessError) as error:
        sys.exit(str(error))
