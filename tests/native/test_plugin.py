import os
import subprocess

import pytest

from backends.engine.build import NATIVE
from tests.support import native

CONFIG = """\
folder {folder}
domain cpu:0 0 99000000 {first}
domain cpu:1 -1 99000000 {last}
domain cpu:2 0,0 99000000 {both}
lead cpu:0
context cpu:0 cpu:1 cpu:2
child cpu:0 500000
child cpu:1 500000
child cpu:2 500000
experts 0 0 0 0 1 1 1 1 2
experts 1 1 0 1 0 1 0 1 0
"""


@pytest.mark.parametrize("sanitizer", [pytest.param("thread", marks=pytest.mark.slow), "address,undefined"])
def test_under_a_sanitizer(runtime, tmp_path, sanitizer):
    engine, flags = runtime.selection.engine, ("-g1", f"-fsanitize={sanitizer}")
    sources = [
        file
        for part in ("plugin", "threads", "domain", "overlay", "context")
        for file in (NATIVE / part).glob("*.cpp")
    ]
    sources += [
        native.SOURCES / name
        for name in ("main.cpp", "threads.cpp", "domains.cpp", "overlay.cpp", "context.cpp")
    ]
    objects = native.objects(tmp_path, [(file, *flags) for file in sources])
    program = tmp_path / "tests"
    subprocess.run([*native.compiler(*flags, *objects, "-o", program), *native.libraries(engine)], check=True)
    cpus = runtime.machine.cpus[0].cpus[:2]
    config = CONFIG.format(folder=tmp_path, first=cpus[0], last=cpus[-1], both=" ".join(map(str, cpus)))
    (tmp_path / "config").write_text(config)
    env = {
        **native.SANITIZER_OPTIONS,
        "HYBRID_PLUGIN_CONFIG": tmp_path / "config",
        "LD_LIBRARY_PATH": engine.bin,
        "GGML_NO_BACKTRACE": "1",
    }
    # Older sanitizers cannot live with the address randomisation of newer kernels.
    done = subprocess.run(
        ["setarch", "-R", program], env=os.environ | env, capture_output=True, text=True, timeout=600
    )
    assert (done.returncode, done.stdout) == (0, "passed\n"), done.stderr[-4000:]


def test_it_compiles_without_warnings(runtime):
    logs = runtime.selection.engine.native.glob("build.log")
    assert ["warning" in log.read_text() for log in logs] == [False]
