"""The server that `run` and `launch` start when none is running. It ends by itself once nobody uses it."""

import fcntl
import json
import os
import subprocess
import sys
import time
import tomllib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from planner.common.cache import cache_dir
from planner.common.errors import HybridError
from planner.common.files import read_text, write_whole

IDLE = "5m"
POLL_S, STOP_LIMIT_S = 0.1, 60


def _file(port: int, suffix: str) -> Path:
    return cache_dir() / "background" / f"{port}.{suffix}"


def hold(port: int) -> None:
    """Keeps that server up while this process lasts, or the program that it becomes."""
    _file(port, "users").parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor = os.open(_file(port, "users"), os.O_RDONLY | os.O_CREAT)
    os.set_inheritable(descriptor, True)
    fcntl.flock(descriptor, fcntl.LOCK_SH)


def is_held(port: int) -> bool:
    try:
        with _file(port, "users").open() as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def process_at(port: int) -> psutil.Process | None:
    with suppress(OSError, ValueError, psutil.Error):
        process = psutil.Process(int(_file(port, "pid").read_text()))
        if str(_file(port, "toml")) in process.cmdline():  # or the number is another program's by now
            return process
    return None


def add_model(port: int, name: str, model: str, afresh: bool = False) -> None:
    """The server follows its configuration file."""
    tables = {} if afresh else tomllib.loads(read_text(_file(port, "toml")))["models"]
    sources = {each: table["model"] for each, table in tables.items()} | {name: model}
    quoted = ([json.dumps(text, ensure_ascii=False) for text in pair] for pair in sources.items())
    write_whole(
        _file(port, "toml"), "".join(f"[models.{each}]\nmodel = {source}\n" for each, source in quoted)
    )


def start(host: str, port: int, key: str | None, is_ready: Callable[[], bool]) -> None:
    """Shows the server's log until it is ready. If that is interrupted, the server ends too."""
    options = [
        "--config",
        str(_file(port, "toml")),
        "--host",
        host,
        "--port",
        str(port),
        "--exit-when-idle",
        IDLE,
    ]
    with _file(port, "log").open("wb") as log, _file(port, "log").open(errors="replace") as reading:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "hybrid", "serve", *options],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=os.environ | ({"HYBRID_API_KEY": key} if key else {}),
            start_new_session=True,
        )
        write_whole(_file(port, "pid"), str(process.pid))
        try:
            while (status := process.poll()) is None and not is_ready():
                print(reading.read(), end="", file=sys.stderr, flush=True)
                time.sleep(POLL_S)
        except BaseException:
            process.terminate()
            raise
        finally:
            print(reading.read(), end="", file=sys.stderr, flush=True)
    if status is not None:
        raise HybridError("The server has not started.")


def stop(port: int) -> bool:
    if not (process := process_at(port)):
        return False
    deadline = time.monotonic() + STOP_LIMIT_S
    with suppress(psutil.NoSuchProcess):
        process.terminate()
        while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
            time.sleep(POLL_S)
    return True
