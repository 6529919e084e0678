"""What /status, /plan and /metrics show. If the server began with one model, they have its shape."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from backends.launch import plugin
from backends.launch.disk_cache import EVENTS, DiskCache
from backends.supervision.supervisor import Down, Serving
from hybrid.front.scheduling.catalogue import Catalogue
from hybrid.front.scheduling.service import Service
from planner.plan.joint import JointPlan
from planner.plan.record import Plan
from planner.search.words import device_words, settings_words


class Views(Collector):
    def __init__(self, catalogue: Catalogue) -> None:
        self.catalogue = catalogue

    async def status(self, model: str | None, owner: str) -> dict[str, Any]:
        catalogue, services, lone = self.catalogue, self.catalogue.services, self.catalogue.lone
        if self._has_one() and lone:
            status = await _status(lone, owner)
            return status | {"health": catalogue.overall([status["health"]])}
        if model:
            return await _status(
                catalogue.choose(model).service if lone else catalogue.named(model).service, owner
            )
        each = await asyncio.gather(*(_status(service, owner) for service in services))
        return {
            **(each[services.index(lone)] if lone else {}),
            "health": catalogue.overall([status["health"] for status in each]),
            **{name: sum(status[name] for status in each) for name in ("running", "waiting", "restarts")},
            "models": [status | {"state": x.state} for status, x in zip(each, services, strict=True)],
            "not_served": [
                {"model": x.name, "reason": x.problem} for x in catalogue.joint.models if not x.plan
            ],
        }

    def plan(self, model: str | None = None) -> Plan | JointPlan:
        if self.catalogue.lone:
            return self.catalogue.choose(model or self.catalogue.lone.name).service.plan()
        if model:
            return self.catalogue.named(model).service.plan()
        joint = self.catalogue.joint
        held = {x.name: {"plan": x.plan(), "claim_bytes": x.edition.claim} for x in self.catalogue.services}
        return joint.but(models=tuple(part.but(**held.get(part.name, {})) for part in joint.models))

    def _has_one(self) -> bool:
        return bool(self.catalogue.lone) and len(self.catalogue.joint.models) == 1

    def collect(self) -> Iterator[Metric]:
        return _metrics(self.catalogue.services[0]) if self._has_one() else self._labelled()

    def _labelled(self) -> Iterator[Metric]:
        """Each sample has the label `model`."""
        services, families = self.catalogue.services, dict[str, Metric]()
        of_none = () if self.catalogue.lone else self.catalogue.journal.registry.collect()
        unnamed = [x for x in of_none if x.name == "hybrid_requests"]
        for name, metrics in [*((each.name, _metrics(each)) for each in services), ("", iter(unnamed))]:
            for own in metrics:
                family = families.setdefault(own.name, Metric(own.name, own.documentation, own.type))
                family.samples += (x._replace(labels={**x.labels, "model": name}) for x in own.samples)
        loaded = GaugeMetricFamily("hybrid_model_loaded", "1 for a model that is in memory", labels=["model"])
        for service in services:
            loaded.add_metric([service.name], service.state == "loaded")
        yield from (*families.values(), loaded)


async def _status(service: Service, owner: str) -> dict[str, Any]:
    """Of the requests and the caches, it shows only the owner's."""
    dispatcher, journal, disk = service.dispatcher, service.journal, service.edition.disk
    prefills = (each for serving in dispatcher.serving().values() for each in serving.engine.load.prefills)
    return {
        "model": service.name,
        "health": await service.health(),
        "copies": [
            {
                "state": type(each.state).__name__.lower() if service.state == "loaded" else service.state,
                "reason": each.state.reason if isinstance(each.state, Down) else service.problem,
                "cores_shared": isinstance(each.state, Serving) and each.state.cores.shared,
                "settings": ", ".join(settings_words(each.plan)),
                "holds": {x.id: ", ".join(device_words(each.plan, x)) for x in each.plan.devices},
            }
            for each in dispatcher.supervisors
        ],
        "running": dispatcher.running,
        "waiting": service.waiting,
        "prefills": [
            {"read_tokens": read, "prompt_tokens": whole} for by, read, whole in prefills if by == owner
        ],
        "restarts": service.restarts,
        "live": journal.live_rates(),
        "predictions": service.edition.predictions(),
        "cache": journal.reuse(owner),
        "disk_cache": await asyncio.to_thread(disk.status, owner) if disk else None,
        "disk_tier": _disk_tier(service),
        "events": [{"time": at, "text": text} for at, text in list(journal.events)],
    }


def _disk_tier(service: Service) -> dict[str, Any] | None:
    """Since the present engine started."""
    for serving in service.dispatcher.serving().values():
        if tier := serving.engine.launch.plan.disk:
            with suppress(OSError):  # the engine has just ended
                counted = plugin.disk_counters(serving.engine.launch.folder)
                shown = {
                    name: getattr(counted, name)
                    for name in ("hits", "misses", "read_bytes", "resident_bytes")
                }
                decoded = counted.token_hits + counted.token_misses
                rates = {"decode_hit_rate": counted.token_hits / decoded if decoded else None}
                return shown | rates | {"expected_hit_rate": tier.expected_hits}
    return None


def _metrics(service: Service) -> Iterator[Metric]:
    dispatcher = service.dispatcher
    yield from service.journal.registry.collect()
    yield GaugeMetricFamily("hybrid_requests_running", "Requests that a worker has", dispatcher.running)
    yield GaugeMetricFamily("hybrid_requests_waiting", "Requests in the queue", service.waiting)
    yield GaugeMetricFamily(
        "hybrid_copies_serving", "Copies of the model that are up", len(dispatcher.serving())
    )
    yield CounterMetricFamily("hybrid_restarts", "Workers that have been replaced", service.restarts)
    memory = GaugeMetricFamily(
        "hybrid_device_bytes", "Memory: planned, held and capacity", labels=["device", "kind"]
    )
    for device in (device for copy in service.plan().copies for device in copy.devices):
        sizes = {"planned": device.bytes, "held": device.held_bytes, "capacity": device.capacity_bytes}
        for kind, size in sizes.items():
            if size is not None:
                memory.add_metric([device.id, kind], size)
    yield memory
    if tier := _disk_tier(service):
        found = CounterMetricFamily("hybrid_disk_tier_lookups", "Of one expert's matrix", labels=["outcome"])
        found.add_metric(["hit"], tier["hits"])
        found.add_metric(["miss"], tier["misses"])
        yield found
        yield CounterMetricFamily(
            "hybrid_disk_tier_read_bytes", "Weights read from the disk", tier["read_bytes"]
        )
    yield from _disk_metrics(service.edition.disk) if service.edition.disk else ()


def _disk_metrics(disk: DiskCache) -> Iterator[Metric]:
    sizes = GaugeMetricFamily("hybrid_disk_cache_bytes", "Disk space: held and limit", labels=["kind"])
    sizes.add_metric(["held"], disk.held_bytes)
    sizes.add_metric(["limit"], disk.limit_bytes)
    counts = sum(list(disk.counts.values()), Counter[str]())
    events = CounterMetricFamily("hybrid_disk_cache_prompts", "Prompts, by event", labels=["event"])
    for name in EVENTS:
        events.add_metric([name], counts[name])
    yield from (
        sizes,
        events,
        CounterMetricFamily("hybrid_disk_cache_written_bytes", "Saved", counts["written_bytes"]),
    )
