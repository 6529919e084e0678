"""With no card, a module is loaded beside the plugin, reports no device and leaves the CPU serving."""

import os
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from backends.engine import probe
from backends.engine.build import build, module_file
from backends.engine.runtime import prepare
from backends.launch import engine_process
from backends.vendors.registry import BACKENDS
from planner.common.units import GIB
from planner.hardware.machine import Gpu
from tests.gpu_modules import drivers
from tests.support.placing import placed

PROMPT = {"prompt": "One, two, three,", "n_predict": 12, "temperature": 0}


def answer(launch):
    """And the names of the files that the engine had loaded."""
    with engine_process.start(launch, engine_process.Options("model")) as engine:
        engine.wait_until_ready()
        text = engine.call("/completion", PROMPT)[1]["content"]
        return text, {Path(each.path).name for each in psutil.Process(engine.process.pid).memory_maps()}


def with_modules(launch, modules, machine, folder):
    env = dict(launch.env)
    for module in modules:
        env |= {**module.env, **BACKENDS[module.backend].visibility([])}
    backends = {module.backend for module in modules}
    if "vulkan" in backends:  # with no driver at all, the engine unloads it
        env |= drivers.lavapipe_installed()
    if "xpu" in backends:  # or it asks a missing device about this, and ends the process
        env["GGML_SYCL_USE_ASYNC_MEM_OP"] = "0"
    if "cuda" in backends:
        # The module does not load without NVIDIA's driver. This is the toolkit's own stub of it.
        (folder / "libcuda.so.1").symlink_to(
            next(Path(os.environ["CUDA_PATH"]).glob("targets/*/lib/stubs/libcuda.so"))
        )
        env["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, [str(folder), env.get("LD_LIBRARY_PATH")]))
    engine = build(replace(launch.engine, modules=modules), machine)
    return replace(launch, engine=engine, env=env | {"GGML_BACKEND_PATH": str(engine.plugin)})


@pytest.mark.parametrize("backends", [*BACKENDS, "+".join(BACKENDS)])
def test_the_cpu_serves_beside(runtime, module_of, request, tmp_path, backends):
    modules = tuple(map(module_of, backends.split("+")))
    with placed(runtime, request.getfixturevalue("smollm"), strategy="pp", cpu_domains=2) as plain:
        launch = with_modules(plain, modules, runtime.machine, tmp_path)
        devices = {each.name: each.computes_correctly for each in probe.devices(launch.engine, launch.env)}
        assert devices == {"CPU": True, "cpu:0": True, "cpu:1": True}
        text, loaded = answer(launch)
        assert {"libhybrid.so", *(module_file(module).name for module in modules)} <= loaded
        assert "four" in text and text == answer(plain)[0]


def test_an_intel_card_that_sycl_cannot_find_is_left_out(runtime, module_of, smollm, monkeypatch):
    """The module ends its process then, so this is what keeps the CPU serving."""
    module_of("xpu")
    monkeypatch.delenv("VULKAN_SDK", raising=False)
    card = Gpu(
        kind="xpu", id="xpu:0", name="Arc", pci_address="0000:03:00.0", runtime_index=0, memory_bytes=4 * GIB
    )
    prepared = prepare(runtime.machine.but(devices=(*runtime.machine.cpus, card)))
    (left_out,) = prepared.machine.gpus
    assert "No device of requested type" in left_out.unusable.cause
    with placed(prepared, smollm) as launch:
        assert "four" in answer(launch)[0]
