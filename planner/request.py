"""What the user asked for. Whatever is left as None, the planner chooses."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from planner.model import Model
from planner.placement import Strategy
from planner.plan import KvType, Speculation


@dataclass(frozen=True)
class Request:
    strategy: Strategy | None = None
    devices: tuple[str, ...] = ()
    split: tuple[float, ...] = ()
    cpu_domains: int | None = None
    pin: bool = False
    memory: Mapping[str, int] = field(default_factory=dict)
    isolate: tuple[str, ...] = ()
    context: int | None = None
    slots: int | None = None
    kv_type: KvType | None = None
    flash_attention: bool | None = None
    batch: int | None = None
    micro_batch: int | None = None
    speculation: Speculation | None = None
    draft_tokens: int | None = None
    draft: Model | None = None
    projector: Path | None = None
    embeddings: bool = False
