"""Common processors by their names."""

import re
import tomllib
from functools import cache
from pathlib import Path

from planner.common.records import Record
from planner.hardware.machine import Isa

CHANNEL_BYTES = 8
# What is left of a name without these is the model's number.
FAMILY = re.compile(
    r"\((r|tm)\)|\b(amd|intel|cpu|processor|core|xeon|gold|platinum|epyc|threadripper|pro"
    r"|(ryzen|ultra)([\s-]*[3579]\b)?|[irew][3579])\b|\W"
)
SAME_CORES = re.compile(r"(f|(?<=k)s|p|(?<=x)3d)$")  # no graphics, other clocks, one socket, more cache


class KnownProcessor(Record):
    name: str
    cores: int
    isa: Isa
    channels: int
    mt_s: int

    @property
    def bandwidth_gb_s(self) -> float:
        return self.channels * self.mt_s * CHANNEL_BYTES / 1000


@cache
def known_processors() -> dict[str, KnownProcessor]:
    """By the model's number."""
    table = tomllib.loads(Path(__file__).with_name("processors.toml").read_text())
    return {_number(name): KnownProcessor(name=name, **fields) for name, fields in table.items()}


def _number(name: str) -> str:
    return FAMILY.sub("", name.lower())


def processor_named(name: str) -> KnownProcessor | None:
    number = _number(name)
    return known_processors().get(number) or known_processors().get(SAME_CORES.sub("", number))
