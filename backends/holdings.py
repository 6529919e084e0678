"""What each device of a running worker really holds. The engine does not say, under tensor parallelism."""

from contextlib import suppress
from pathlib import Path

from backends import plugin
from backends.worker import Worker
from planner.detect import detect, sysfs
from planner.machine import Machine
from planner.plan import Plan, PlannedDevice


class Holdings:
    def __init__(self, worker: Worker, before: Machine) -> None:
        self.worker, self.before = worker, before
        self.on_cards: dict[str, int] = {}

    def ask_drivers(self) -> None:
        """A card holds what its driver has lost since `before`. Asking takes a while, so it is done once."""
        if all(device.threads or device.worker for device in self.worker.site.plan.devices):
            return
        free = {gpu.pci_address: gpu.free_bytes for gpu in detect().gpus}
        for gpu in self.before.gpus:
            if not gpu.host and gpu.free_bytes is not None and (now := free.get(gpu.pci_address)) is not None:
                self.on_cards[gpu.id] = max(0, gpu.free_bytes - now)

    def plan(self) -> Plan:
        site = self.worker.site
        devices = tuple(
            d if d.worker else d.but(held_bytes=self._held(d), busy_s=self._busy_s(d))
            for d in site.plan.devices
        )
        domains = [device.id for device in devices if device.domain and not device.worker]
        notes = list(site.plan.notes)
        if unbound := [name for name in domains if plugin.domain_counters(site.folder, name).first_touch]:
            notes.append(
                f"Binding memory is forbidden here, so that of {', '.join(unbound)} is placed by first touch."
            )
        routing = site.seating.routing(site.folder) if site.seating else None
        return site.plan.but(devices=devices, notes=tuple(notes), routing=routing)

    def _held(self, device: PlannedDevice) -> int | None:
        if device.domain:
            return plugin.domain_counters(self.worker.site.folder, device.id).held_bytes
        if device.threads:
            return sysfs.table(Path(f"/proc/{self.worker.process.pid}/status")).get("VmRSS")
        return self.on_cards.get(device.id)

    def _busy_s(self, device: PlannedDevice) -> float | None:
        if device.domain:
            return plugin.domain_counters(self.worker.site.folder, device.id).busy_ns / 1e9
        return self.worker.cpu_s() if device.threads else None

    def save_routing(self) -> None:
        site = self.worker.site
        if site.seating:
            with suppress(OSError):  # a read-only cache costs only the next start's head start
                site.seating.save(site.folder)
