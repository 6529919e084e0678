"""Reads one GGUF file's header, fast enough for start-up, and says what is wrong with any other file.

The `gguf` package builds an object for every vocabulary entry, which takes many seconds.
"""

import math
import os
import struct
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from planner.common.errors import HybridError
from planner.common.units import GIB, KIB, format_size
from planner.model.engine_facts import TENSOR_TYPES

# Each limit is many times what any published model needs.
MAX_KEYS = 2**16
MAX_TENSORS = 2**18
MAX_STRINGS = 2**23
MAX_STRING_BYTES = 2**26
MAX_HEADER_BYTES = GIB
MAX_KEPT_ARRAY = 2**12
# A header may be read over the network, so it is read ahead by little more than it is likely to have.
LEAST_READ_BYTES, USUAL_STRING_BYTES, USUAL_TENSOR_BYTES = 16 * KIB, 14, 72
ENDING_BYTES = 64

Read = Callable[[int, int], tuple[bytes, int]]
"""Takes a start and a length. Gives those bytes of a file, and the file's size."""
Spans = dict[tuple[str, int], tuple[int, bytes]]
"""The length and the last bytes of arrays of strings, by their key and their number of items."""

SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
STRING, ARRAY = 8, 9
DOWNLOAD_AGAIN = "Download it again, and check that the disk has room."
CONVERT = "Give the folder that holds it, with its config.json, to convert it."
IMPOSTORS = (
    (b"version https://git-lfs", "a Git LFS pointer, not the model itself", "Run `git lfs pull`."),
    (b"<", "a web page, not a model", "Download from the file's /resolve/ link, not its /blob/ page."),
    (b"{", "JSON text, probably a server's error message", "Open it to see why the download failed."),
    (
        b"PK\x03\x04",
        "a zip archive or a PyTorch checkpoint",
        "Unpack it, or give a GGUF or safetensors model.",
    ),
    (b"\x1f\x8b", "a gzip archive", "Unpack it first."),
    ((b"lmgg", b"fmgg", b"tjgg"), "in the GGML format, which GGUF replaced", "Download a GGUF of the model."),
    (b"\0" * 16, "all zeros at its start, so its download never finished", DOWNLOAD_AGAIN),
)


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    type: str
    size_bytes: int
    offset: int
    """From the start of the file's data."""


@dataclass(frozen=True)
class Header:
    path: Path
    metadata: dict[str, Any]
    """Arrays of strings and long arrays are skipped, and stand here as a `range` of their length."""
    tensors: list[Tensor]
    types: dict[str, tuple[int, ...]]
    """Each key's type, followed for an array by that of its items."""
    data_start: int


def read_header(path: Path, whole: Collection[str] = ()) -> Header:
    """The arrays of the keys in `whole` are read, however long."""
    try:
        if not path.is_file():
            state = "is not a regular file" if path.exists() else "does not exist"
            raise HybridError(f"{path} {'is a broken link' if path.is_symlink() else state}.")
        if path.with_name(path.name + ".aria2").exists():
            raise HybridError(f"{path} is still being downloaded by aria2.", "Let the download finish.")
        with path.open("rb") as file:
            # A mapping would end this process with SIGBUS if the file were overwritten meanwhile.
            def read(start: int, length: int) -> tuple[bytes, int]:
                return os.pread(file.fileno(), length, start), os.fstat(file.fileno()).st_size

            return _Reader(path, read, {}).header(whole)
    except OSError as error:
        raise HybridError(f"Cannot read {path}: {error.strerror}.") from error


def read_distant_header(path: Path, read: Read, spans: Spans) -> Header:
    """A vocabulary is most of a header. It is skipped unread if `spans` knows it from another file."""
    return _Reader(path, read, spans).header(())


def _require_gguf(path: Path, start: bytes) -> None:
    if start.startswith(b"GGUF"):
        return
    if not start:
        raise HybridError(f"{path} is empty.", DOWNLOAD_AGAIN)
    if start[8:10] == b'{"' and start[4:8] == b"\0\0\0\0":
        raise HybridError(f"{path} is a safetensors file, not a GGUF.", CONVERT)
    for prefix, what, remedy in IMPOSTORS:
        if start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(prefix):
            raise HybridError(f"{path} is {what}.", remedy)
    raise HybridError(f"{path} is not a GGUF file: it starts with {start[:24]!r}.", DOWNLOAD_AGAIN)


class _Reader:
    def __init__(self, path: Path, read: Read, spans: Spans) -> None:
        self.path, self.fetch, self.spans = path, read, spans
        self.window, self.file_bytes = read(0, LEAST_READ_BYTES)
        self.window_start, self.at, self.strings = 0, len(b"GGUF"), 0
        _require_gguf(path, self.window[:512])

    def header(self, whole: Collection[str]) -> Header:
        (version,) = self.read("I")
        if version not in (2, 3):
            what = "big-endian" if version and version % 2**16 == 0 else f"GGUF version {version}"
            raise HybridError(f"{self.path} is {what}, which the engine cannot read.", "Get a current GGUF.")
        tensor_count, key_count = self.count("tensors", MAX_TENSORS), self.count("keys", MAX_KEYS)
        metadata: dict[str, Any] = {}
        types: dict[str, tuple[int, ...]] = {}
        for key in (self.string() for _ in range(key_count)):
            (kind,) = self.read("I")
            types[key] = (kind, *self.read("I")) if kind == ARRAY else (kind,)
            metadata[key] = self.value(key, types[key], key in whole)
        self.look_ahead(0, tensor_count * USUAL_TENSOR_BYTES)
        tensors = [self.tensor() for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1:
            raise self.damaged(f"its alignment is {alignment!r}")
        start = -(-self.at // alignment) * alignment
        end = max((start + tensor.offset + tensor.size_bytes for tensor in tensors), default=0)
        if end > self.file_bytes:
            raise HybridError(
                f"{self.path} is cut off: it has {self.file_bytes:,} of its {end:,} bytes "
                f"({format_size(end - self.file_bytes)} missing).",
                DOWNLOAD_AGAIN,
            )
        return Header(self.path, metadata, tensors, types, start)

    def damaged(self, why: str) -> HybridError:
        return HybridError(f"{self.path} has a damaged header: {why}.", DOWNLOAD_AGAIN)

    def look_ahead(self, needed: int, likely: int = 0) -> None:
        """Makes the window begin here, and hold what is needed."""
        kept = self.window[self.at - self.window_start :] if self.at >= self.window_start else b""
        wanted = min(max(needed, likely, LEAST_READ_BYTES), self.file_bytes - self.at)
        if wanted > len(kept):
            kept += self.fetch(self.at + len(kept), wanted - len(kept))[0]
        self.window, self.window_start = kept, self.at
        if len(kept) < needed:
            raise HybridError(f"{self.path} is cut off inside its header.", DOWNLOAD_AGAIN)

    def skip(self, size: int) -> None:
        self.at += size
        if self.at > MAX_HEADER_BYTES:
            raise self.damaged(f"it claims to be over {format_size(MAX_HEADER_BYTES)} long")
        if self.at > self.file_bytes:
            raise HybridError(f"{self.path} is cut off inside its header.", DOWNLOAD_AGAIN)

    def take(self, size: int) -> bytes:
        if not 0 <= self.at - self.window_start <= len(self.window) - size:
            self.look_ahead(size)
        start = self.at - self.window_start
        self.skip(size)
        return self.window[start : start + size]

    def read(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", self.take(struct.calcsize(f"<{layout}")))

    def count(self, what: str, limit: int) -> int:
        count: int = self.read("Q")[0]
        if count > limit:
            raise self.damaged(f"it claims {count:,} {what}, and the limit is {limit:,}")
        return count

    def string(self) -> str:
        return self.take(self.count("bytes in a string", MAX_STRING_BYTES)).decode(errors="replace")

    def value(self, key: str, types: tuple[int, ...], whole: bool) -> Any:
        kind = types[-1]
        if types[0] != ARRAY:
            return self.string() if kind == STRING else self.read(self.scalar(kind))[0]
        if kind == STRING:
            count = self.count("strings", MAX_STRINGS - self.strings)
            return tuple(self.string() for _ in range(count)) if whole else self.skip_strings(key, count)
        count = self.count("array items", MAX_HEADER_BYTES)
        if whole or count <= MAX_KEPT_ARRAY:
            return self.read(f"{count}{self.scalar(kind)}")
        self.skip(count * struct.calcsize(self.scalar(kind)))
        return range(count)

    def scalar(self, kind: int) -> str:
        if kind not in SCALARS:
            raise self.damaged(f"a value has the unknown type {kind}")
        return SCALARS[kind]

    def skip_strings(self, key: str, count: int) -> range:
        self.strings += count
        start = self.at
        if known := self.spans.get((key, count)):
            with suppress(HybridError):
                self.skip(known[0] - ENDING_BYTES)
                if self.take(ENDING_BYTES) == known[1]:
                    return range(count)
            self.at = start
        left = count
        while left:
            self.look_ahead(8, left * USUAL_STRING_BYTES)
            left -= self.skip_in_window(left)
        if self.at - start > LEAST_READ_BYTES:
            self.at -= ENDING_BYTES
            self.spans[key, count] = self.at + ENDING_BYTES - start, self.take(ENDING_BYTES)
        return range(count)

    def skip_in_window(self, most: int) -> int:
        """The hot loop: a vocabulary and its merges are half a million strings."""
        at, window, length, done = 0, self.window, struct.Struct("<Q").unpack_from, 0
        with suppress(struct.error, OverflowError):
            for done in range(most):  # noqa: B007
                at += 8 + length(window, at)[0]
            done = most
        self.skip(at)
        return done

    def tensor(self) -> Tensor:
        name = self.string()
        (rank,) = self.read("I")
        if rank > 4:
            raise self.damaged(f"tensor {name[:80]!r} has {rank:,} dimensions")
        *shape, type_id, offset = self.read(f"{rank}QIQ")
        if type_id not in TENSOR_TYPES:
            raise HybridError(
                f"{self.path} stores {name[:80]!r} in quantisation type {type_id}, which the engine lacks.",
                "Files made for a fork such as ik_llama.cpp do that. Get a standard one, such as Q4_K_M.",
            )
        kind, block_values, block_bytes = TENSOR_TYPES[type_id]
        if math.prod(shape) >= 2**48:
            raise self.damaged(f"tensor {name[:80]!r} claims the shape {shape}")
        return Tensor(name, tuple(shape), kind, math.prod(shape) // block_values * block_bytes, offset)
