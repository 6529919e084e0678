"""Keeps how fast each way of running a model has served, in the cache. None of it is text."""

import hashlib
from contextlib import suppress
from pathlib import Path

from backends.engine.select import Selection
from backends.measure import kept_rates
from backends.measure.served import learning_is_on
from planner.common.cache import cache_dir
from planner.common.errors import HybridError
from planner.common.files import read_text, validated, write_whole
from planner.plan.placement import Placement, lead_of
from planner.pricing.job import Job
from planner.search.history import History
from planner.strategies.registry import strategy_of

CHOICE_OF_CODE = {"kv_type", "flash_attention", "packed", "kernels", "amx", "stream_weights"}


def recall(selection: Selection, job: Job, placement: Placement) -> History | None:
    file = _file(selection, job, placement)
    with suppress(OSError, HybridError):  # then it is learnt again
        history = validated(History, read_text(file), file)
        own = history.placement
        suits = own.devices == placement.devices and not any(strategy_of(own).mismatches(own, job.model))
        return history if suits and learning_is_on() else None
    return None


def keep(selection: Selection, job: Job, history: History) -> None:
    file = _file(selection, job, history.placement)
    file.parent.mkdir(parents=True, exist_ok=True)
    write_whole(file, history.model_dump_json())


def _file(selection: Selection, job: Job, placement: Placement) -> Path:
    """Placements that differ only in their shares run the same code, and have one history."""
    devices = [job.devices[name] for name in placement.devices]
    hardware = [
        (each.id, each.isolated, each.whole_cpu, kept_rates.identity(selection, each, job.settings.kernels))
        for each in devices
    ]
    code = job.settings.model_dump(include=CHOICE_OF_CODE)
    state = repr((job.model.identity, placement.strategy, lead_of(placement).strategy, hardware, code))
    return cache_dir() / "served" / f"{hashlib.sha256(state.encode()).hexdigest()[:16]}.json"
