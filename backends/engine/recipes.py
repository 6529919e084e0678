"""The CMake project of each part of an engine."""

from collections.abc import Sequence
from pathlib import Path

from backends.engine import hooks, source
from backends.engine.cmake import Project
from backends.engine.cpu import CpuCode
from backends.vendors.base import Module

RECIPE = Path(__file__).parent / "cmake"
NATIVE = Path(__file__).parent.parent / "native"
CPU_LIBRARY, PLUGIN = "libggml-cpu.so", "libhybrid.so"
SAMPLE_WRITER = "test-llama-archs"
SERVERS = ("llama-server", "ggml-rpc-server")
TOOLS = ("llama-bench", "llama-perplexity", "llama-fit-params", "llama-quantize")
PROGRAMS = (*SERVERS, *TOOLS)
SHARED_OPTIONS = {
    "BUILD_SHARED_LIBS": "ON",
    "GGML_BACKEND_DL": "ON",
    "GGML_CCACHE": "OFF",
    "LLAMA_ALL_WARNINGS": "OFF",
}
CORE_OPTIONS = {
    "GGML_RPC": "ON",
    "LLAMA_BUILD_COMMON": "ON",
    "LLAMA_BUILD_TOOLS": "ON",
    "LLAMA_BUILD_SERVER": "ON",
    # Left on, the first downloads a web app, and the others let the server reach out and run commands.
    "LLAMA_USE_PREBUILT_UI": "OFF",
    "LLAMA_BUILD_UI": "OFF",
    "LLAMA_OPENSSL": "OFF",
    "LLAMA_SUBPROCESS": "OFF",
}
BACKEND_OPTIONS = SHARED_OPTIONS | {"LLAMA_BUILD_COMMON": "OFF", "LLAMA_BUILD_APP": "OFF"}


def core(cpu: CpuCode, tools: Sequence[str] = TOOLS) -> Project:
    options = SHARED_OPTIONS | CORE_OPTIONS | cpu.options | {"ENGINE_SOURCE": str(hooks.patched_source())}
    options["PINNED"] = "ON" if source.is_pinned() else "OFF"
    programs = (*SERVERS, *tools, "ggml-rpc") if hooks.are_on() else SERVERS[:1]
    return Project(f"the engine ({cpu.key})", RECIPE, options, (*programs, "ggml-cpu"))


def cpu_library(cpu: CpuCode) -> Project:
    """The one file of the core that depends on the CPU code."""
    options = BACKEND_OPTIONS | cpu.options
    return Project(f"the engine's CPU code ({cpu.key})", hooks.patched_source(), options, ("ggml-cpu",))


def plugin(cpu: CpuCode, core_bin: Path) -> Project:
    """The scheduler and the probe come with it."""
    options = {"ENGINE_SOURCE": str(hooks.patched_source()), "ENGINE_BIN": str(core_bin)}
    if not hooks.are_on():
        return Project("the probe", NATIVE, options | {"PLAIN": "ON"}, ("all",))
    options["KERNELS"] = "" if cpu.isa == "native" else cpu.isa
    options["NEEDS_VNNI"] = (
        "ON" if ("avx512_vnni" if cpu.isa == "avx512" else "avx_vnni") in cpu.features else "OFF"
    )
    return Project("the plugin", NATIVE, options, ("all",))


def sample_writer(engine_bin: Path) -> Project:
    options = {"ENGINE_SOURCE": str(hooks.patched_source()), "ENGINE_BIN": str(engine_bin)}
    return Project(
        "the writer of sample models", NATIVE, options | {"SAMPLE_WRITER": SAMPLE_WRITER}, ("all",)
    )


def gpu_module(module: Module) -> Project:
    options = BACKEND_OPTIONS | {"GGML_NATIVE": "OFF", "GGML_CPU": "OFF"}
    options |= {f"GGML_{module.library.upper()}": "ON", **module.options}
    title, targets = f"the {module.backend} backend", (f"ggml-{module.library}",)
    return Project(title, source.obtain(), options, targets, module.env, module.remedy)
