"""The plan: everything needed to start the engine. `hybrid plan --json` and `GET /plan` return it."""

from enum import Flag, auto
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from planner.common.records import Record
from planner.hardware.device_id import DeviceId
from planner.hardware.machine import Drive
from planner.plan.placement import Overlay, Placement, StrategyName
from planner.plan.workload import Workload

KvType = Literal["f16", "bf16", "f32", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0"]
Speculation = Literal["off", "mtp", "draft", "ngram", "dspark", "dflash", "eagle3"]
RopeScaling = Literal["yarn", "none"]
HOST = "host"
"""Stands for the engine's own CPU backend wherever memory is listed by device."""
DEFAULT_LOOKUP_TOKENS = 15
CONTEXT_PADDING = 256


def padded(tokens: int) -> int:
    """The size of the cache that the engine makes for so many."""
    return -(-tokens // CONTEXT_PADDING) * CONTEXT_PADDING


class Yarn(Record):
    scale: float = Field(gt=1)
    original_context: int = Field(gt=0)
    """What the scale multiplies: the length that the model was trained for, before any YaRN of its own."""

    @property
    def longest_context(self) -> int:
        return int(self.scale * self.original_context)


class Effect(Flag):
    """What a setting bears on besides the launch. Each setting must say, so that none is forgotten."""

    NONE = 0
    STATE = auto()
    """It changes what the KV cache holds, so the disk cache's entries are bound to it."""
    CODE = auto()
    """It changes which code runs, so what has been learnt of speeds is kept by it."""
    KEPT = auto()
    """A plan that stands in for a saved one has the same value."""


class LookupCosts(Record):
    """What a draft adds to a step, in the time that the step takes for each of its answers."""

    alone: tuple[float, ...] = Field(min_length=1)
    """At drafts of 1, 3, 7, 15... tokens, with one answer running."""
    crowded: tuple[float, ...] = Field(min_length=1)
    """The same, with an answer in every slot."""
    rival: float = 1
    """How much faster the drafter makes a step in which lookup has no draft."""


class Settings(Record):
    context: Annotated[int, Effect.NONE]
    """Tokens for one request. Without a pool, every slot has this many."""
    yarn: Annotated[Yarn | None, Effect.STATE] = None
    slots: Annotated[int, Effect.NONE] = 1
    kv_pool: Annotated[int | None, Effect.NONE] = Field(default=None, gt=0)
    """The tokens of a KV cache that all the slots share."""
    context_devices: Annotated[tuple[DeviceId, ...], Effect.NONE] = ()
    """With context parallelism: the devices among which the KV cache is divided by position."""
    kv_type: Annotated[KvType, Effect.STATE | Effect.CODE | Effect.KEPT] = "f16"
    flash_attention: Annotated[bool, Effect.STATE | Effect.CODE] = True
    batch: Annotated[int, Effect.NONE] = 2048
    micro_batch: Annotated[int, Effect.NONE] = 512
    speculation: Annotated[Speculation, Effect.NONE] = "off"
    draft_tokens: Annotated[int, Effect.NONE] = 3
    """At most, from MTP or the draft model."""
    draft_floor: Annotated[float, Effect.NONE] = 0
    """Their draft ends before a token that they give a lower probability."""
    draft_vocabulary: Annotated[int, Effect.KEPT] = 0
    """On a CPU they choose among only so many tokens, the first of the vocabulary. 0 is for all."""
    lookup_tokens: Annotated[int, Effect.NONE] = 0
    """Drafted from the context, ahead of MTP or the draft model, after a repeat of `lookup_match` tokens."""
    lookup_match: Annotated[int, Effect.NONE] = 6
    """With `lookup_tokens`, the fixed rule that lookup is priced by, and that a plain engine follows."""
    lookup_most: Annotated[int, Effect.NONE] = 0
    """Our scheduler chooses each draft's length by `lookup_costs`, up to this or `lookup_tokens`."""
    lookup_costs: Annotated[LookupCosts | None, Effect.NONE] = None
    embeddings: Annotated[bool, Effect.KEPT] = False
    packed: Annotated[bool, Effect.CODE] = True
    """Weights on a CPU are interleaved at load, for the packed kernels."""
    kernels: Annotated[bool, Effect.CODE | Effect.KEPT] = True
    """A CPU uses hybrid's own kernels wherever they apply. Otherwise it runs only the engine's code."""
    amx: Annotated[bool, Effect.CODE] = False
    """Weights that the engine can pack for AMX are left to it, since that was timed to be faster."""
    stream_weights: Annotated[bool, Effect.CODE] = False
    """For long prompts, weights on the host CPU are sent to a card and computed there."""
    from_disk: Annotated[bool, Effect.CODE] = False
    """The host CPU holds only the hot part of its experts, or of a dense model's matrices."""

    @property
    def packs(self) -> bool:
        """Only plain weights can be sent to a card."""
        return self.packed and not self.stream_weights

    @property
    def cache_tokens(self) -> int:
        return padded(self.kv_pool) if self.kv_pool else self.slots * padded(self.context)

    @property
    def is_overbooked(self) -> bool:
        """Whether its slots could together ask for more KV cache than there is."""
        return self.cache_tokens < self.slots * self.context

    @property
    def draft_length(self) -> int:
        return self.draft_tokens if self.speculation not in ("off", "ngram") else 0

    @property
    def has_draft_file(self) -> bool:
        return self.speculation not in ("off", "ngram", "mtp")

    @property
    def lookup_length(self) -> int:
        if self.speculation == "off":
            return 0
        return self.lookup_tokens or (DEFAULT_LOOKUP_TOKENS if self.speculation == "ngram" else 0)

    @property
    def rope_scale(self) -> float | None:
        return self.yarn.scale if self.yarn else None

    @property
    def longest_lookup(self) -> int:
        return self.lookup_length and max(self.lookup_length, self.lookup_most)

    @property
    def longest_draft(self) -> int:
        return max(self.draft_length, self.longest_lookup)


def settings_with(effect: Effect, settings: Settings) -> dict[str, Any]:
    names = set()
    for name, field in Settings.model_fields.items():
        declared = [each for each in field.metadata if isinstance(each, Effect)]
        assert declared, f"Settings.{name} declares no Effect"
        names |= {name} if effect in declared[0] else set()
    return settings.model_dump(include=names)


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
    id: DeviceId
    name: str
    bytes: int
    capacity_bytes: int
    usage: Usage
    held_bytes: int | None = None
    """What it really holds, in a running server."""
    busy_s: float | None = None
    """How long a CPU has computed, in a running server."""
    graphs: int | None = None
    """How many compute graphs with matrix products a card has been given, in a running server."""
    pci_address: str | None = None
    threads: int | None = None
    cpus: tuple[int, ...] = ()
    numa_node: int | None = None
    domain: bool = False
    """A CPU that the plugin runs as a pinned device. Otherwise a CPU is the engine's own backend."""
    isolated: bool = False
    """It runs in an RPC server of its own, here or on another host."""


class Host(Record):
    """What the engine process keeps in system memory besides the devices' buffers."""

    usage: Usage
    prompt_cache_bytes: int
    checkpoints: int
    """For each slot."""


class DiskTier(Record):
    """The weights that stay in the model's files, and are read when they are needed."""

    layers: tuple[int, ...]
    tensors: tuple[str, ...]
    """Their names within a layer."""
    size_bytes: int
    resident_bytes: int = Field(gt=0)
    """The host CPU's memory for the hot ones, which is a part of its `usage`."""
    least_bytes: int
    """With less, one tensor would not fit."""
    drive: Drive
    expected_hits: float
    """Of the weights that a token of an answer needs, the share that is in memory."""


class ModelFiles(Record):
    name: str
    identity: str
    """A digest of its shapes and types."""
    architecture: str
    size_bytes: int
    files: tuple[Path, ...]
    has_pooling: bool
    """The file says how to reduce a text's token embeddings to one."""
    projector: Path | None = None
    draft: Path | None = None
    adapters: tuple[Path, ...] = ()
    adapter_bytes: int = 0
    reranks: bool = False
    lazy_bytes: int = 0
    """Look-up tables that stay in the file."""
    quantisation: str = ""


class Prediction(Record):
    """For the plan's workload."""

    prefill_tps: float
    decode_tps: float
    """For each user, with what speculation is expected to gain."""
    plain_decode_tps: float | None = None
    """For each user, if nothing is drafted."""
    total_decode_tps: float
    first_token_s: float
    workload_s: float
    bottleneck: str
    measured: bool
    """It rests on rates timed on these devices. Otherwise it is an estimate from specifications."""
    prefill_range_tps: tuple[float, float] | None = None
    decode_range_tps: tuple[float, float] | None = None
    """Of an estimate: where nine in ten published results have been, relative to their estimates."""


class Ceiling(Record):
    """Rates for one user that the devices cannot reach. A benchmark that sees one has measured a fault."""

    prefill_tps: float = 1e6
    decode_tps: float = 1e4
    """Passes through the model. Accepted drafts come on top."""


class Candidate(Record):
    strategy: StrategyName
    devices: tuple[str, ...]
    verdict: str
    predicted: Prediction | None = None


class Routing(Record):
    """Where a running overlay has sent tokens."""

    shares: dict[str, float]
    """By child."""
    counts: tuple[tuple[int, ...], ...]
    """By layer, then by expert."""
    moves: int = 0
    """How many times an expert has gone to another child."""
    moving_s: float = 0
    """The time that choosing, reading and writing them has taken."""


class Plan(Settings):
    schema_version: Literal[1] = Field(default=1, alias="schema")
    strategy: StrategyName
    model: ModelFiles
    placement: Placement
    devices: tuple[PlannedDevice, ...]
    host: Host
    disk: DiskTier | None = None
    workload: Workload
    predicted: Prediction
    predicted_full: Prediction | None = None
    """For one user whose prompt fills the context, with nothing cached. Only if that is much longer."""
    ceiling: Ceiling = Ceiling()
    streamed_tokens: int = 0
    """The fewest tokens of a prompt for which it pays to send weights to a card, or to read the disk."""
    candidates: tuple[Candidate, ...] = ()
    notes: tuple[str, ...] = ()
    routing: Routing | None = None
    replicas: tuple["Plan", ...] = ()
    """Further copies of the model, each with its own devices and its share of the workload."""

    @property
    def copies(self) -> tuple["Plan", ...]:
        return (self, *self.replicas)

    @property
    def largest_micro_batch(self) -> int:
        return max(
            self.micro_batch, self.placement.long_micro_batch if isinstance(self.placement, Overlay) else 0
        )

    @property
    def largest_batch(self) -> int:
        return max(self.batch, self.largest_micro_batch)

    @property
    def uses_kernels(self) -> bool:
        return self.kernels and any(device.id.is_cpu for device in self.devices)

    @property
    def host_device(self) -> PlannedDevice | None:
        """The CPU that runs as the engine's own backend, if the plan gives it weights."""
        return next((device for device in self.devices if device.id.is_cpu and not device.domain), None)
