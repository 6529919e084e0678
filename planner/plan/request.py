"""What the user asked for. Whatever is left as None, the planner chooses."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from planner.model.adapter import Adapter
from planner.model.facts import Model
from planner.plan.features import Feature
from planner.plan.placement import StrategyName
from planner.plan.record import KvType, RopeScaling, Speculation
from planner.plan.workload import WORKLOADS, Workload


@dataclass(frozen=True)
class Request:
    strategy: StrategyName | None = None
    devices: tuple[str, ...] = ()
    split: tuple[float, ...] = ()
    lead: tuple[str, ...] = ()
    lead_strategy: Literal["pp", "tp"] | None = None
    experts: Literal["spread", "layers"] | None = None
    expert_cache_bytes: int | None = None
    move_experts: bool = True
    context_parallel: int | None = None
    """The devices among which the KV cache is divided by position. 1 leaves it with its layers."""
    workload: Workload = WORKLOADS["agent"]
    packed: bool | None = None
    kernels: bool = True
    from_disk: bool | None = None
    cpu_domains: int | None = None
    pin: bool = False
    memory: Mapping[str, int] = field(default_factory=dict)
    isolate: tuple[str, ...] = ()
    workers: tuple[str, ...] = ()
    without: tuple[str, ...] = ()
    """Devices that are lost, or are another copy's."""
    barred: Mapping[Feature, str] = field(default_factory=dict, repr=False)
    """What this model must not be served with, and why. It is no option, so no tuned plan is kept by it."""
    replicas: int | None = None
    context: int | None = None
    rope_scaling: RopeScaling | None = None
    rope_scale: float | None = None
    slots: int | None = None
    kv_pool: int | None = None
    """0 gives each slot a cache of its own."""
    kv_type: KvType | None = None
    flash_attention: bool | None = None
    batch: int | None = None
    micro_batch: int | None = None
    speculation: Speculation | None = None
    draft_tokens: int | None = None
    draft_floor: float | None = None
    draft_vocabulary: int | None = None
    draft: Model | None = None
    draft_was_found: bool = False
    """It lay beside the model, and is used only if it pays."""
    projector: Path | None = None
    projector_bytes: int = field(default=0, repr=False)
    """Its size, if it has not been downloaded yet."""
    adapters: tuple[Adapter, ...] = ()
    embeddings: bool = False
    grow: bool = True
    """Spare memory goes to more slots, a longer context and the host's caches."""

    @property
    def asks_for_drafts(self) -> bool:
        return bool(self.speculation or (self.draft and not self.draft_was_found))

    def unplaced(self) -> "Request":
        """With the placement left to the planner."""
        open_: dict[str, Any] = dict.fromkeys(("strategy", "lead_strategy", "experts", "expert_cache_bytes"))
        open_["context_parallel"] = 1 if self.context_parallel == 1 else None
        return replace(self, devices=(), split=(), lead=(), **open_)
