"""Moves bytes from Hugging Face: through Xet where a file has it, and otherwise in bounded ranges.

`hf_hub_download` discards a partial file when it is interrupted, which is no good for 100 GB. So both ways
append to a file of ours, and either can resume what the other has begun.
"""

import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import BinaryIO, TypeVar

import httpx2
import huggingface_hub as hf
from huggingface_hub import constants, errors, utils

from planner.common.console import progress, say
from planner.common.errors import HybridError
from planner.common.units import GIB, MIB, format_size

QUIET_BELOW_BYTES = 16 * MIB
RANGE_BYTES = GIB  # the hub refuses to send a very large file in one answer
MAX_ATTEMPTS = 6  # in a row that add nothing to the file
FIRST_PAUSE_S, LONGEST_PAUSE_S = 1, 600
TRY_AGAIN = (408, 429, 500, 502, 503, 504)
T = TypeVar("T")


@dataclass(frozen=True)
class Source:
    url: str
    name: str
    size_bytes: int
    """0 if the server does not state it."""
    digest: str = ""
    xet: utils.XetFileData | None = None


Watch = Callable[[Source, int], None]
"""Is told how many bytes of a file are here. It may raise, to end the download."""


def patiently(step: Callable[[], T], reached: Callable[[], int] = int, connected: bool = True) -> T:
    """Repeats a step while the hub is busy. A broken connection is retried once the hub has answered."""
    failures, furthest = 0, reached()
    while True:
        try:
            return step()
        except (httpx2.TransportError, errors.HfHubHTTPError) as error:
            refusal = error.response if isinstance(error, errors.HfHubHTTPError) else None
            failures = 1 if reached() > furthest else failures + 1
            furthest = max(furthest, reached())
            may_pass = connected if refusal is None else refusal.status_code in TRY_AGAIN
            if failures >= MAX_ATTEMPTS or not may_pass:
                raise
            if asked_s := min(_asked_pause_s(refusal), LONGEST_PAUSE_S):
                say(f"The hub limits the rate of requests, and asks for a pause of {asked_s} s.")
            time.sleep(asked_s or FIRST_PAUSE_S * 2 ** (failures - 1))


def _asked_pause_s(refusal: httpx2.Response | None) -> int:
    if refusal is None:
        return 0
    limit, after = utils.parse_ratelimit_headers(refusal.headers), refusal.headers.get("Retry-After", "")
    if limit and refusal.status_code == HTTPStatus.TOO_MANY_REQUESTS:  # every answer has the header
        return limit.reset_in_seconds + 1
    return int(after) if after.isdecimal() else 0


def read_range(url: str, start: int, length: int) -> tuple[bytes, int]:
    """Those bytes, and the size of the whole file."""

    def attempt() -> tuple[bytes, int]:
        with _ranged(url, start, start + length) as answer:
            if answer.status_code == HTTPStatus.PARTIAL_CONTENT:
                return answer.read(), int(answer.headers["Content-Range"].rpartition("/")[2])
            head = bytearray()
            for piece in answer.iter_bytes():
                head += piece
                if len(head) >= start + length:
                    break
            return bytes(head[start : start + length]), int(answer.headers["Content-Length"])

    return patiently(attempt)


def complete(source: Source, begun: Path, watch: Watch | None = None) -> None:
    name, size = source.name, source.size_bytes
    have = begun.stat().st_size if begun.exists() else 0
    if size and have >= size:
        return
    if (free := shutil.disk_usage(begun.parent).free) < size - have:
        raise HybridError(
            f"{name} needs {format_size(size - have)}, and {begun.parent} has {format_size(free)} free.",
            "Make room, or set HYBRID_CACHE to a folder on a larger disk.",
        )
    title = f"{'Resuming' if have else 'Downloading'} {name} ({format_size(size)})"
    shown = progress(title) if size >= QUIET_BELOW_BYTES else nullcontext(lambda done: None)
    with shown as update, begun.open("ab") as file:

        def append(piece: bytes) -> None:
            file.write(piece)
            update(file.tell() / max(file.tell(), size, 1))
            if watch:
                watch(source, file.tell())

        append(b"")
        for piece in _from_xet(source, have):
            append(piece)
        while not size or file.tell() < size:
            before = file.tell()
            patiently(partial(_append_range, source, file, append), file.tell)
            if not size or file.tell() <= before:  # the caller finds it too short
                break


def _from_xet(source: Source, start: int) -> Iterator[bytes]:
    """As much as Xet gives. It has hosts of its own, which a firewall may not let through."""
    if not (source.xet and source.size_bytes) or constants.HF_HUB_DISABLE_XET:
        return
    try:
        import hf_xet

        group = hf_xet.XetSession().new_download_stream_group(
            token_refresh_url=source.xet.refresh_route, token_refresh_headers=utils.build_hf_headers()
        )
        stream = group.download_stream(hf_xet.XetFileInfo(source.xet.file_hash, source.size_bytes), start)
        try:
            yield from stream
        finally:
            stream.cancel()
    except Exception as error:  # its errors have no common base
        say(f"Xet has failed for {source.name}, so plain HTTP takes over: {error}")


def _append_range(source: Source, file: BinaryIO, append: Callable[[bytes], None]) -> None:
    end = min(file.tell() + RANGE_BYTES, source.size_bytes) or None
    with _ranged(source.url, file.tell(), end) as answer:
        if answer.status_code != HTTPStatus.PARTIAL_CONTENT:  # it sends the whole file, whatever was asked
            file.seek(0)
            file.truncate()
        for piece in answer.iter_bytes():
            append(piece)


@contextmanager
def _ranged(url: str, start: int, end: int | None) -> Iterator[httpx2.Response]:
    # The session drops the token when it is redirected to another host, as large files are.
    headers = utils.build_hf_headers()
    headers["Accept-Encoding"] = "identity"  # a range of a compressed answer is no range of the file
    if start or end:
        headers["Range"] = f"bytes={start}-{end - 1 if end else ''}"
    limit_s = constants.HF_HUB_DOWNLOAD_TIMEOUT
    with hf.get_session().stream(
        "GET", url, headers=headers, timeout=limit_s, follow_redirects=True
    ) as answer:
        hf.hf_raise_for_status(answer)
        yield answer
