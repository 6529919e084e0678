"""Which source this is."""

import hashlib
import importlib.metadata
import json
import subprocess
from contextlib import suppress
from pathlib import Path

PACKAGES = Path(__file__).parents[1]


def source_digest() -> str:
    """Of a listing of the installed files, as sha256sum would print it."""
    files = [
        file
        for name in ("planner", "backends", "hybrid")
        for file in sorted((PACKAGES / name).rglob("*.*"))
        if file.suffix != ".pyc"
    ]
    listing = "".join(
        f"{hashlib.sha256(file.read_bytes()).hexdigest()}  {file.relative_to(PACKAGES)}\n" for file in files
    )
    return hashlib.sha256(listing.encode()).hexdigest()


def revision() -> str | None:
    if not (PACKAGES / ".git").exists():  # pip notes the commit that it installed from
        origin = json.loads(importlib.metadata.distribution("hybrid").read_text("direct_url.json") or "{}")
        commit: str | None = origin.get("vcs_info", {}).get("commit_id")
        return commit
    with suppress(OSError, subprocess.CalledProcessError):
        command = [
            "git",
            "-C",
            str(PACKAGES),
            "describe",
            "--always",
            "--abbrev=40",
            "--exclude=*",
            "--dirty=+changes",
        ]
        return subprocess.check_output(command, text=True).strip()
    return None
