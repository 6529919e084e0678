"""One planning problem: a model, its settings and the devices that may hold it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from planner.devices import Device
from planner.model import Model
from planner.plan import Settings


class Unfit(Exception):
    """Why a placement cannot run. The message completes "It cannot run because ..."."""


@dataclass(frozen=True)
class Correction:
    """What a dry run of the engine has shown the header-based estimate to miss."""

    cache_scale: float = 1
    extra_bytes: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Job:
    model: Model
    settings: Settings
    devices: Mapping[str, Device]
    host_bytes: int
    draft: Model | None = None
    projector_bytes: int = 0
    split: tuple[float, ...] = ()
    correction: Correction = Correction()
