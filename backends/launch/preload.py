"""Loads a library of ours into one of the engine's programs, ahead of the program's own."""

from collections.abc import Mapping
from pathlib import Path

from planner.common.errors import HybridError


def preloading(library: Path, purpose: str, folder: Path, env: Mapping[str, str]) -> dict[str, str]:
    """For a program that runs in `folder`, or in the library's own.

    The loader would only warn of a missing library, and splits a path at its spaces.
    """
    if not library.exists():
        raise HybridError(f"{library} is missing, and {purpose}.", "Build or export the engine again.")
    if not (folder / library.name).exists():
        (folder / library.name).symlink_to(library)
    return {"LD_PRELOAD": f"{env.get('LD_PRELOAD', '')} ./{library.name}".strip()}
