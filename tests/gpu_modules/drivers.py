"""The environments in which a driver offers the CPU as a device."""

import os
import subprocess
from pathlib import Path

from planner.common.cache import cache_dir


def intel_opencl(folder):
    shim = folder / "shim.so"
    source = Path(__file__).with_name("any_device_is_a_gpu.cpp")
    subprocess.run(["c++", "-shared", "-fPIC", source, "-o", shim], check=True)
    return {
        "ONEAPI_DEVICE_SELECTOR": "opencl:cpu",
        "OCL_ICD_VENDORS": str(Path(os.environ["CMPLR_ROOT"], "etc/OpenCL/vendors")),
        "LD_PRELOAD": str(shim),
        "SYCL_PROGRAM_COMPILE_OPTIONS": "",  # in place of the module's, which only a GPU's driver knows
        "SYCL_CACHE_PERSISTENT": "1",  # since it takes minutes to compile an attention kernel
        "SYCL_CACHE_DIR": str(cache_dir() / "toolchains/sycl-kernels"),
    }


def lavapipe_installed():
    """The engine takes no software device unless it is named."""
    driver = next(Path(os.environ["VULKAN_SDK"]).glob("share/vulkan/icd.d/lvp_icd*.json"))
    return {"VK_DRIVER_FILES": str(driver)}


def lavapipe():
    """With cooperative matrices, Mesa 26.2 gives wrong results in a product's partial tiles."""
    return lavapipe_installed() | {"GGML_VK_VISIBLE_DEVICES": "0"}
