import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from backends.engine import build, cxx_runtime, probe
from backends.launch import engine_process
from backends.vendors.base import Module
from planner.common.errors import HybridError
from tests.support.placing import placed
from tests.support.toolkits import compilers_file

MODULE = Module("cuda", "cuda", "0", (), "")


@pytest.fixture
def engine_with(runtime, tmp_path, monkeypatch):
    """An engine with an empty module that is linked with these options."""

    def make(*options):
        file, plain = tmp_path / "libggml-cuda.so", runtime.selection.engine
        subprocess.run(
            ["c++", "-shared", "-xc++", "/dev/null", "-xnone", "-Wl,--no-as-needed", *options, "-o", file],
            check=True,
        )
        engine = replace(plain, modules=(MODULE,))
        folders = {plain.key: plain.bin, engine.key: tmp_path / "bin"}
        monkeypatch.setattr(build.Engine, "bin", property(lambda self: folders[self.key]))
        monkeypatch.setattr(build, "build_module", lambda *_: file)
        return build.build(engine, runtime.machine)

    return make


def runtime_in(folder, version):
    system = compilers_file("libstdc++.so.6")
    folder.mkdir()
    (folder / "libstdc++.so.6").symlink_to(shutil.copy(system, folder / f"libstdc++.so.{version}"))
    return f"-Wl,-rpath,{folder}"


@pytest.mark.parametrize(("version", "taken"), [("6.0.100", True), ("6.0.9", False)])
def test_the_server_runs_on_the_newest_runtime(runtime, shaped, engine_with, tmp_path, version, taken):
    with placed(runtime, shaped("tiny")) as launch:
        engine = engine_with(runtime_in(tmp_path / "a toolkit", version))
        with engine_process.start(replace(launch, engine=engine), engine_process.Options("model")) as server:
            server.wait_until_ready()
            maps = Path(f"/proc/{server.process.pid}/maps").read_text()
    assert (str(engine.bin / "libstdc++.so.6") in maps) == taken


@pytest.mark.parametrize("place", ["lib64", "lib/x86_64-linux-gnu"])
def test_the_runtime_is_chosen_again_when_the_systems_is_upgraded(runtime, tmp_path, monkeypatch, place):
    def folders():
        cpu = runtime.selection.engine.cpu
        return build.Engine(cpu).bin, build.Engine(cpu, (MODULE,)).bin

    monkeypatch.setattr(cxx_runtime, "SYSTEM", tmp_path)
    (tmp_path / place).mkdir(parents=True)
    (library := tmp_path / place / "libstdc++.so.6.0.30").touch()
    plain, with_module = folders()
    library.rename(library.with_suffix(".35"))
    assert folders()[0] == plain and folders()[1] != with_module


def test_the_self_test_says_why_a_module_does_not_load(engine_with, tmp_path):
    subprocess.run(["c++", "-shared", "-xc", "/dev/null", "-o", tmp_path / "libabsent.so"], check=True)
    engine = engine_with(f"-L{tmp_path}", "-labsent")
    with pytest.raises(HybridError, match=r"libggml-cuda\.so does not load: libabsent\.so"):
        probe.devices(engine, {})
