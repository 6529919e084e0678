"""From detection to correct output on a machine with an NVIDIA and an AMD card, both stand-ins."""

import os
import shutil

import pytest

from backends.cache import cache_dir
from backends.engine import build
from backends.engine.select import select
from backends.runtime import prepare
from backends.site import open_site
from planner.units import MIB
from tests.support import machines, native, toolkits
from tests.support.placing import assert_agrees, placed


@pytest.fixture(scope="module")
def box(runtime, tmp_path_factory):
    """The machine, and an environment in which its toolkits are installed and its modules are built."""
    folder, home = tmp_path_factory.mktemp("box"), cache_dir()
    tree = machines.Tree(folder / "root").processor("Ryzen", machines.AVX2, 6, 32)
    tree.nvidia(0x03, "RTX 3090", (8, 6), 24, [(4, 16), (4, 16)]).amd(
        0x09, "MI50", 90006, 32, [(4, 16), (4, 16)]
    )
    machine = runtime.machine.but(devices=(*runtime.machine.cpus, *tree.detect().gpus))
    env = toolkits.install(folder, cuda="12.0", rocm="6.3") | {"HYBRID_CACHE": str(folder / "cache")}
    engine = runtime.selection.engine
    for part in (engine.core, engine.native):
        shutil.copytree(part / "bin", folder / "cache" / part.relative_to(home) / "bin", symlinks=True)
        (folder / "cache" / part.relative_to(home) / "finished").touch()
    (folder / "cache" / engine.core.parents[1].relative_to(home) / "source").mkdir()
    facts = {"cuda": ("CUDA", "03", "CUDA_VISIBLE_DEVICES"), "rocm": ("ROCm", "09", "ROCR_VISIBLE_DEVICES")}
    for module in select(machine, env=env).engine.modules:
        registry, bus, mask = facts[module.backend]
        file = folder / "cache" / build.module_file(module).relative_to(home)
        defines = f'-DREGISTRY="{registry}"', f'-DADDRESS="0000:{bus}:00.0"', f'-DMASK="{mask}"'
        native.module(engine, "stand_in.cpp", file, *defines)
        (file.parents[1] / "finished").touch()
    return machine, env


@pytest.fixture
def start(box, model_named, reference, monkeypatch):
    def prepared(name, **faults):
        file = model_named(name)
        expected = reference(file)
        for variable, value in {**box[1], **faults}.items():
            monkeypatch.setitem(os.environ, variable, value)
        return prepare(box[0]), file, expected

    return prepared


def test_a_process_sees_only_the_cards_of_its_plan(start):
    runtime, file, expected = start("tiny", CUDA_VISIBLE_DEVICES="7", HIP_VISIBLE_DEVICES="3")
    with placed(runtime, file, devices=("rocm:0",)) as site:
        assert (site.names, site.env["ROCR_VISIBLE_DEVICES"]) == ({"rocm:0": "ROCm0"}, "GPU-0000000000000009")
        assert not (site.engine.bin / "libggml-cuda.so").exists()
        assert_agrees(site, expected)


@pytest.mark.parametrize("clash", [False, True])
@pytest.mark.parametrize("strategy", ["pp", "tp", "overlay"])
def test_two_vendors_and_the_cpu(start, strategy, clash):
    runtime, file, expected = start("tiny-moe", **({"STAND_IN_CLASH": "1"} if clash else {}))
    wishes = {"strategy": strategy, "devices": ("cpu:0", "cuda:0", "rocm:0"), "split": (1, 1, 2)}
    with placed(runtime, file, **wishes, lead=("cuda:0",) if strategy == "overlay" else ()) as site:
        assert site.names["rocm:0"] == ("RPC0" if clash else "ROCm0")
        assert any("cannot share a process" in note for note in site.plan.notes) == clash
        assert all(device.usage.weights_bytes > MIB for device in site.plan.devices)
        assert_agrees(site, expected)


@pytest.mark.parametrize("cache_bytes", [0, 8 * MIB])
def test_experts_on_the_host_beside_a_card(start, cache_bytes):
    runtime, file, expected = start("tiny-moe")
    wishes = {
        "devices": ("cuda:0", "cpu:0"),
        "split": (1, 3),
        "experts": "layers",
        "expert_cache_bytes": cache_bytes,
    }
    with placed(runtime, file, strategy="overlay", speculation="off", **wishes) as site:
        assert not site.seating and not any(device.domain for device in site.plan.devices)
        assert_agrees(site, expected)
    with open_site(site.plan.but(stream_weights=True), runtime) as streaming:
        assert_agrees(streaming, expected)


def test_a_backend_that_computes_wrongly_is_reported_and_left_out(start):
    runtime, _, _ = start("tiny", STAND_IN_BROKEN="CUDA")
    nvidia, amd = runtime.machine.gpus
    assert "cuda backend finds no working card" in nvidia.unusable.cause and not amd.unusable
