"""Any card, through Vulkan: the fallback where the vendor's toolkit is missing or has dropped it."""

from collections.abc import Mapping, Sequence

from backends.vendors import locate
from backends.vendors.base import Backend, Container, Module, Workaround
from planner.common.errors import HybridError
from planner.hardware.machine import Gpu

INSTALL = "For Vulkan, install glslc, libvulkan-dev 1.4 or later, spirv-headers and the card's Vulkan driver."


class Toolkit:
    def __init__(self, env: Mapping[str, str]) -> None:
        found = locate.tools("glslc", env, ("VULKAN_SDK",))
        if not found:
            raise HybridError("Vulkan's shader compiler was not found", INSTALL)
        self.glslc = found[0]

    def require_supports(self, card: Gpu) -> None:
        """Only the built module can tell which cards have a Vulkan driver."""

    def module(self, cards: Sequence[Gpu], named: Sequence[str] = ()) -> Module:
        return Module("vulkan", "vulkan", "", (), INSTALL, {"Vulkan_GLSLC_EXECUTABLE": str(self.glslc)})


def visibility(cards: Sequence[Gpu]) -> dict[str, str]:
    """Vulkan takes nothing from a card that it only lists, so GGML_VK_VISIBLE_DEVICES is left as it is."""
    return {}


VULKAN = Backend(
    name="vulkan",
    registry="Vulkan",
    toolkit=Toolkit,
    visibility=visibility,
    out_of_memory=r"OutOf(Device|Host)Memory|allocation of size \d+ failed",
    container=Container(None, device_nodes=("/dev/dri",)),
    workaround=Workaround(
        "cooperative matrices", {"GGML_VK_DISABLE_COOPMAT": "1", "GGML_VK_DISABLE_COOPMAT2": "1"}
    ),
)
