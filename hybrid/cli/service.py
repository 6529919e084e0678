"""`hybrid service`"""

import os
import re
import shutil
import sys
from pathlib import Path
from typing import Annotated

import platformdirs
import typer

from hybrid.cli.config import read_config
from planner.common import child
from planner.common.errors import HybridError
from planner.common.files import read_text, write_whole

app = typer.Typer(
    help="Run a server as a systemd service of this user.", no_args_is_help=True, rich_markup_mode=None
)
Name = Annotated[str, typer.Option(help="The unit's name, without .service.")]

MARK = "# Written by `hybrid service install`, which replaces it."
LIMIT_S = 120
# A service starts without the shell's variables. These find the cache, the hub, the keys and the cards.
VARIABLES = re.compile(
    r"(HYBRID|HF|CUDA|ROCM|ROCR|HIP|HSA|ONEAPI|ZE|GGML)_\w+|PATH|LD_LIBRARY_PATH|XDG_CACHE_HOME|SSL_CERT_(FILE|DIR)"
    r"|(?i:(https?|no)_proxy)"
)
NO_SYSTEMD = "It needs a systemd user session. Under WSL2, set systemd=true under [boot] in /etc/wsl.conf."


@app.command()
def install(
    config: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Its models and options. Default: all downloaded models."),
    ] = None,
    name: Name = "hybrid",
    show: Annotated[bool, typer.Option("--print", help="Show the unit, and change nothing.")] = False,
) -> None:
    """Write a unit that runs `hybrid serve`, and start it now and at each login."""
    unit, variables = _files(name)
    arguments = [sys.executable, "-P", "-m", "hybrid", "serve"]
    if config:
        read_config(config)
        arguments += ["--config", str(config.expanduser().absolute())]
    text = _unit(arguments, variables)
    if show:
        return print(text, end="")
    _systemctl("daemon-reload")  # nothing is written where there is no systemd
    unit.parent.mkdir(parents=True, exist_ok=True)
    variables.unlink(missing_ok=True)
    variables.touch(mode=0o600)
    variables.write_text(_environment(), errors="surrogateescape")
    write_whole(unit, text)
    for words in (["daemon-reload"], ["enable", unit.name], ["restart", unit.name]):
        _systemctl(*words)
    print(f"Started {unit}. Its log: journalctl --user -u {name} -f")
    return print("To have it start with the machine, and outlast your login: loginctl enable-linger")


@app.command()
def uninstall(name: Name = "hybrid") -> None:
    """Stop the service and delete its unit. Models and the configuration stay."""
    unit, variables = _files(name)
    if not unit.exists():
        raise HybridError(f"There is no {unit}.")
    _systemctl("disable", "--now", unit.name)
    unit.unlink()
    variables.unlink(missing_ok=True)
    _systemctl("daemon-reload")
    print(f"Deleted {unit}.")


def _files(name: str) -> tuple[Path, Path]:
    if not re.fullmatch(r"\w[\w.-]{0,99}", name := name.removesuffix(".service"), re.ASCII):
        raise HybridError(f"{name!r} cannot name a unit.", "Use letters, digits, dots and dashes.")
    unit = platformdirs.user_config_path() / "systemd/user" / f"{name}.service"
    if unit.exists() and not read_text(unit).startswith(MARK):
        raise HybridError(f"{unit} is not hybrid's, and is left as it is.", "Choose another --name.")
    return unit, unit.with_suffix(".env")


def _unit(arguments: list[str], variables: Path) -> str:
    def quoted(word: str) -> str:
        escaped = re.sub(r"[\\\"\n\r]", lambda found: f"\\x{ord(found[0]):02x}", word)
        return '"' + escaped.replace("%", "%%").replace("$", "$$") + '"'

    return f"""{MARK}
[Unit]
Description=hybrid model server

[Service]
EnvironmentFile={str(variables).replace("%", "%%")}
ExecStart={" ".join(map(quoted, arguments))}
# The front stops its workers in order, and outlives one that the kernel ends for lack of memory.
KillMode=mixed
OOMPolicy=continue
SuccessExitStatus=143
Restart=on-failure
RestartSec=5

[Install]
WantedBy=default.target
"""


def _environment() -> str:
    kept = {
        name: re.sub(r'[\\"`$]', r"\\\g<0>", value)
        for name, value in os.environ.items()
        if VARIABLES.fullmatch(name)
    }
    return "".join(f'{name}="{value}"\n' for name, value in sorted(kept.items()))


def _systemctl(*words: str) -> None:
    if not (program := shutil.which("systemctl")):
        raise HybridError("This machine has no systemctl.", NO_SYSTEMD)
    child.run([program, "--user", *words], f"systemctl --user {words[0]}", LIMIT_S, NO_SYSTEMD)
