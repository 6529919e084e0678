"""The kernels against 64-bit floats: as built for this processor, and every other form through SIMDe."""

import os
import platform
import subprocess
from pathlib import Path

import pytest

from backends.engine import cmake, source
from backends.engine.build import NATIVE
from tests.support import native

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the kernels are for x86-64")
TESTS, KERNELS = native.SOURCES / "kernels", NATIVE / "kernels"
SANITIZE = "-fsanitize=address"


@pytest.fixture(scope="module")
def engine(runtime):
    return runtime.selection.engine


@pytest.fixture(scope="module")
def passes(engine, tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernels")
    sources = [TESTS / f"{name}.cpp" for name in ("main", "products", "attention", "recurrent")]
    objects = native.objects(folder, [(file, "-O1") for file in sources])
    subprocess.check_call(
        [*native.compiler(SANITIZE, *objects, "-o", folder / "tests"), *native.libraries(engine)]
    )
    (folder / "config").write_text("kernels\n")
    env = {"HYBRID_PLUGIN_CONFIG": folder / "config", "LD_LIBRARY_PATH": engine.bin, "GGML_NO_BACKTRACE": "1"}
    env |= {"ASAN_OPTIONS": "detect_leaks=0", "OMP_WAIT_POLICY": "passive"}

    def run(plugin):
        done = subprocess.run(
            ["setarch", "-R", folder / "tests", plugin], env=os.environ | env, capture_output=True, text=True
        )
        assert (done.returncode, done.stdout) == (0, "passed\n"), done.stderr[-4000:]

    return run


def test_as_built(passes, engine):
    passes(engine.plugin)


@pytest.mark.skipif(not Path("/usr/include/simde").exists(), reason="libsimde-dev is not installed")
@pytest.mark.parametrize("lanes", [8, 16], ids=["avx2", "avx512"])
def test_emulated(passes, engine, tmp_path, lanes):
    flags = [
        "-fPIC",
        "-mavx2",
        "-mfma",
        "-mf16c",
        "-Wno-psabi",
        "-Wno-ignored-attributes",
        SANITIZE,
        f"-DHYBRID_LANES={lanes}",
    ]
    flags += ["-include", TESTS / "emulated.h"]
    jobs = [(KERNELS / "products.cpp", *flags, "-DHYBRID_VNNI=1")]
    jobs += [
        (KERNELS / f"{name}.cpp", *flags, "-DHYBRID_VNNI=0")
        for name in ("products", "attention", "recurrent", "small_ops")
    ]
    jobs += [
        (file, "-fPIC") for file in (KERNELS / "hook.cpp", NATIVE / "plugin/pages.cpp", TESTS / "entry.cpp")
    ]
    objects = native.objects(tmp_path, jobs)
    for choice in ([], ['-DHYBRID_VNNI_FEATURE="avx2"']):
        command = native.compiler(
            "-shared", "-fPIC", *choice, KERNELS / "weights.cpp", *objects, "-o", tmp_path / "plugin.so"
        )
        subprocess.check_call([*command, *native.libraries(engine)])
        passes(tmp_path / "plugin.so")


def test_avx512_compiles_to_its_own_instructions(engine, tmp_path):
    options = {"ENGINE_SOURCE": str(source.obtain()), "ENGINE_BIN": str(engine.bin), "KERNELS": "avx512"}
    cmake.build(
        cmake.Project("the kernels", NATIVE, options, ("basic", "vnni")),
        tmp_path,
        len(os.sched_getaffinity(0)),
    )
    assert "warning" not in (tmp_path / "build.log").read_text()
    for target, instruction in (("basic", "vpmaddubsw"), ("vnni", "vpdpbusd")):
        (made,) = tmp_path.glob(f"**/{target}.dir/**/products.cpp.o")
        code = subprocess.check_output(["objdump", "-d", "--no-show-raw-insn", made], text=True)
        assert any(instruction in line and "zmm" in line for line in code.splitlines())
        assert ("vpdpbusd" in code) == (target == "vnni")
