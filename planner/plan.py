"""The plan: everything needed to start a worker. `hybrid plan --json` and `GET /plan` return it."""

from pathlib import Path
from typing import Literal

from pydantic import Field, computed_field

from planner.placement import Placement, Strategy
from planner.records import Record

KvType = Literal["f16", "bf16", "f32", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0"]
Speculation = Literal["off", "mtp", "draft", "ngram"]
HOST = "host"
"""Stands for the engine's own CPU backend wherever memory is listed by device."""


class Settings(Record):
    context: int
    """Tokens for one request. Every slot has this many."""
    slots: int = 1
    kv_type: KvType = "f16"
    flash_attention: bool = True
    batch: int = 2048
    micro_batch: int = 512
    speculation: Speculation = "off"
    draft_tokens: int = 3
    embeddings: bool = False


class Usage(Record):
    weights_bytes: int = 0
    context_bytes: int = 0
    compute_bytes: int = 0

    @property
    def total(self) -> int:
        return self.weights_bytes + self.context_bytes + self.compute_bytes

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            weights_bytes=self.weights_bytes + other.weights_bytes,
            context_bytes=self.context_bytes + other.context_bytes,
            compute_bytes=self.compute_bytes + other.compute_bytes,
        )


class PlannedDevice(Record):
    id: str
    name: str
    bytes: int
    capacity_bytes: int
    usage: Usage
    held_bytes: int | None = None
    """What it really holds, in a running server."""
    threads: int | None = None
    cpus: tuple[int, ...] = ()
    numa_node: int | None = None
    domain: bool = False
    """A CPU that the plugin runs as a pinned device. Otherwise a CPU is the engine's own backend."""
    isolated: bool = False
    """It runs in a worker process of its own, reached through RPC on loopback."""


class Host(Record):
    """What the worker keeps in system memory besides the devices' buffers."""

    usage: Usage
    prompt_cache_bytes: int
    checkpoints: int
    """For each slot."""


class ModelFiles(Record):
    name: str
    architecture: str
    size_bytes: int
    files: tuple[Path, ...]
    has_pooling: bool
    """The file says how to reduce a text's token embeddings to one."""
    projector: Path | None = None
    draft: Path | None = None


class Prediction(Record):
    prefill_tps: float | None = None
    decode_tps: float | None = None


class Candidate(Record):
    strategy: Strategy
    devices: tuple[str, ...]
    verdict: str


class Plan(Settings):
    schema_version: Literal[1] = Field(default=1, alias="schema")
    model: ModelFiles
    placement: Placement
    devices: tuple[PlannedDevice, ...]
    host: Host
    predicted: Prediction = Prediction()
    candidates: tuple[Candidate, ...] = ()
    notes: tuple[str, ...] = ()

    @computed_field  # type: ignore[prop-decorator]
    @property
    def strategy(self) -> Strategy:
        return self.placement.strategy

    @property
    def host_device(self) -> PlannedDevice | None:
        """The CPU that runs as the engine's own backend, if the plan gives it weights."""
        return next((device for device in self.devices if device.threads and not device.domain), None)
