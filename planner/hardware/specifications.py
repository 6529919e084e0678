"""The speeds that the engine should reach on a device, from its stated figures."""

import math
import re
import tomllib
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from planner.common.records import Record
from planner.hardware.efficiency import Efficiency, fitted
from planner.hardware.machine import Cpu, Gpu, VendorName

SUFFIXES = "ti|super|laptop|mobile|xtx?|gre"  # each makes it another card
REFERENCE_TOPS = 200
# Our CPU kernels against the engine's, on the 27B and 35B slices of docs/performance.md.
DENSE_GAIN, EXPERT_GAIN = 2.1, 3.85
# The rest is assumed, from the orders of magnitude in published results.
GPU_LATENCY_S, CPU_LATENCY_S, NETWORK_LATENCY_S = 30e-6, 3e-6, 250e-6
NETWORK_GB_S, SOCKET_LINK_GB_S, LINK_SHARE = 1.25, 25, 0.8
CORE_TOPS = {"avx512": 0.5, "avx2": 0.3, "native": 0.1}
# Without a stated bandwidth, a CPU has a desktop's, or a server's share for each core if that is more.
CORE_GB_S, DESKTOP_GB_S, SERVER_CORE_GB_S, SOCKET_GB_S = 15.0, 70.0, 5.0, 400.0


class Card(Record):
    name: str = ""
    kind: VendorName
    architecture: str | None = None
    memory_gib: float
    bandwidth_gb_s: float
    int8_tops: float
    link_gb_s: float
    integrated: bool = False
    sold_as: str = ""


UNKNOWN_CARD = Card(kind="cuda", memory_gib=0, bandwidth_gb_s=400, int8_tops=100, link_gb_s=15.8)
UNKNOWN_INTEGRATED = UNKNOWN_CARD.but(bandwidth_gb_s=80, int8_tops=15)


@cache
def known_cards() -> dict[str, Card]:
    table = tomllib.loads(Path(__file__).with_name("cards.toml").read_text())
    return {name: Card(name=name, **fields) for name, fields in table.items()}


@cache
def card_named(name: str) -> Card | None:
    """Finds "RTX 3090" in "NVIDIA GeForce RTX3090", but not in "RTX 3090 Ti"."""
    plain = re.sub(r"\((r|tm)\)", " ", name.lower())
    for card in known_cards().values():
        for known in filter(None, (card.name, card.sold_as)):
            words = r"[\s_-]*".join(re.sub(r"^(radeon (ai )?pro|tesla) ", "", known.lower()).split())
            if re.search(rf"(?<![a-z0-9]){words}(?![a-z0-9]|[\s_-]*({SUFFIXES})\b)", plain):
                return card
    return None


@dataclass(frozen=True)
class Peaks:
    """What the engine is expected to reach."""

    read_bytes_s: float
    operations_s: float
    link_bytes_s: float
    latency_s: float
    op_s: float
    efficiency: Efficiency
    """For the kinds of work that are slower than reading weights and than large products."""

    def times(self, share: float) -> "Peaks":
        return replace(self, read_bytes_s=self.read_bytes_s * share, operations_s=self.operations_s * share)


def peaks(device: Cpu | Gpu, kernels: bool = True, efficiency: Efficiency | None = None) -> Peaks:
    """From figures that were measured on it, or else stated for it, or else known for its name.

    Without `kernels`, a CPU runs the engine's own code.
    """
    if isinstance(device, Cpu):
        efficiency = efficiency or fitted().efficiency("cpu")
        cores = len(device.cpus)
        usual = min(max(DESKTOP_GB_S, SERVER_CORE_GB_S * cores), SOCKET_GB_S)
        bandwidth, tops = min(usual, CORE_GB_S * cores), CORE_TOPS[device.isa] * cores
        link, latency, op = float(SOCKET_LINK_GB_S), CPU_LATENCY_S, efficiency.op_s * math.sqrt(cores)
        efficiency = _with_our_kernels(efficiency) if kernels else efficiency
    else:
        card = card_named(device.name) or (UNKNOWN_INTEGRATED if device.integrated else UNKNOWN_CARD)
        efficiency = efficiency or fitted().efficiency(device.kind, card.name)
        bandwidth, tops, latency, op = card.bandwidth_gb_s, card.int8_tops, GPU_LATENCY_S, efficiency.op_s
        link = device.link.gb_s if device.link else card.link_gb_s
    if device.host:
        link, latency = NETWORK_GB_S, NETWORK_LATENCY_S
    bandwidth, tops = device.bandwidth_gb_s or bandwidth, device.int8_tops or tops
    read = 1 / (1 / (bandwidth * efficiency.reading) + efficiency.unpacking / (1000 * tops))
    compute = efficiency.computing * REFERENCE_TOPS * (tops / REFERENCE_TOPS) ** efficiency.scaling
    if device.measured:
        read, compute = device.measured.decode_gb_s, device.measured.prefill_tops
    link = min((device.link_gb_s or link) * LINK_SHARE, efficiency.copy_gb_s)
    return Peaks(read * 1e9, compute * 1e12, link * 1e9, latency, op, efficiency)


def _with_our_kernels(stock: Efficiency) -> Efficiency:
    """They shorten the arithmetic. Decode gains little where many cores fill the memory bus."""
    return stock.but(
        unpacking=stock.unpacking / DENSE_GAIN,
        computing=stock.computing * DENSE_GAIN,
        experts=min(1, stock.experts * EXPERT_GAIN / DENSE_GAIN),
    )
