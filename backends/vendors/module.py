"""A GPU backend, as the engine builds and loads it."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

Backend = Literal["cuda", "rocm", "xpu", "vulkan"]
TOOL_LIMIT_S = 30


@dataclass(frozen=True)
class Module:
    backend: Backend
    library: str
    """The engine's name for it, in `libggml-NAME.so` and `GGML_NAME`."""
    toolkit_version: str
    architectures: tuple[str, ...]
    remedy: str
    """What to do if it does not compile or load."""
    options: Mapping[str, str] = field(default_factory=dict)
    env: Mapping[str, str] = field(default_factory=dict)
    """What its toolkit needs in the environment, to compile and to run."""

    @property
    def key(self) -> str:
        return "-".join([f"{self.backend}{self.toolkit_version}", *self.architectures])


def find_tool(name: str, env: Mapping[str, str], variable: str, *usual: str) -> Path | None:
    """Looks under the folder that `variable` names, then on PATH, then where the vendor installs it."""
    folders = [f"{env[variable]}/bin"] if env.get(variable) else []
    found = shutil.which(name, path=":".join([*folders, env.get("PATH", ""), *usual]))
    return Path(found) if found else None
