"""A machine in a few words, such as `2x rtx-3090 + 128GiB`, as the entries of a machine file."""

import re
from typing import Any

from planner.common.errors import HybridError
from planner.hardware.machine import ASSUMED_DRIVE
from planner.hardware.processors import processor_named
from planner.hardware.specifications import Card, card_named, known_cards

ASSUMED_CORES = 8
# Memory comes in powers of two, however spelled. A 3080 Ti is a card, and no 3,080 tebibytes.
SIZE = r"(?P<size>\d{1,6}(?:\.\d+)?) *(?!ti\b)(?P<unit>[gt])i?b?"
MEMORY = re.compile(rf"{SIZE}(?: +(?:of +)?(?:ram|ddr\d))?")
CORES, BANDWIDTH = re.compile(r"(\d{1,4})[ -]*cores?"), re.compile(r"(\d{1,5}(?:\.\d+)?) *gb/s")
CARD = re.compile(rf"(?:(?P<count>\d{{1,3}}) *[x\N{{MULTIPLICATION SIGN}}] *)?(?P<name>.+?)(?:[ -]+{SIZE})?")
BRANDS = ("", "rtx ", "gtx ", "rx ", "arc ", "arc pro ", "radeon ")
DRIVE_GB_S = {"nvme": ASSUMED_DRIVE.read_gb_s, "drive": ASSUMED_DRIVE.read_gb_s, "sata": 0.5, "ssd": 0.5}
FORM = (
    "Write it like `2x rtx-3090 + ryzen 7950x + 128GiB`. For another CPU, add `+ 16 cores`, `+ avx512` or "
    "`+ 90GB/s`, and `+ nvme 7GB/s` for the drive."
)


def described(text: str) -> dict[str, Any]:
    cpu: dict[str, Any] = {}
    cards: list[dict[str, Any]] = []
    for part in (" ".join(part.split()) for part in re.split("[+,]", text.lower())):
        if stated := _of_drive(part) or _of_cpu(part) or _of_processor(part):
            if stated.keys() & cpu.keys():
                raise HybridError(f"{part!r} says again what another part of the machine has said.", FORM)
            cpu |= stated
        elif part:
            cards.append(_card(part))
    shared = [known_cards()[card["name"]] for card in cards if known_cards()[card["name"]].integrated]
    if shared:
        cpu = {"memory_gib": shared[0].memory_gib, **cpu}
    if "memory_gib" not in cpu:
        raise HybridError(f"{text!r} does not say how much system memory there is.", FORM)
    if known := processor_named(cpu.get("name", "")):
        cpu = {"cores": known.cores, "isa": known.isa, "bandwidth_gb_s": known.bandwidth_gb_s} | cpu
        cpu["memory_gib"] /= cpu["count"] or 1
    cores, drive = cpu.get("cores", ASSUMED_CORES), cpu.pop("drive", None)
    return {
        "devices": [{"kind": "cpu", "name": f"{cores} cores", "cores": cores, **cpu}, *cards],
        "drive": drive,
    }


def _gib(found: re.Match[str]) -> float:
    return float(found["size"]) * (1024 if found["unit"] == "t" else 1)


def _of_drive(part: str) -> dict[str, Any]:
    kinds = [word for word in part.split() if word in DRIVE_GB_S]
    rest = " ".join(word for word in part.split() if word not in DRIVE_GB_S)
    if not kinds or (rest and not BANDWIDTH.fullmatch(rest)):
        return {}
    return {"drive": {"read_gb_s": float(rest.removesuffix("gb/s")) if rest else DRIVE_GB_S[kinds[0]]}}


def _of_cpu(part: str) -> dict[str, Any]:
    if found := MEMORY.fullmatch(part):
        return {"memory_gib": _gib(found)}
    if found := CORES.fullmatch(part):
        return {"cores": int(found[1])}
    if found := BANDWIDTH.fullmatch(part):
        return {"bandwidth_gb_s": float(found[1])}
    return {"isa": isa} if (isa := part.replace("-", "")) in ("avx2", "avx512") else {}


def _of_processor(part: str) -> dict[str, Any]:
    """A bare number that a card has too, such as 7600, is the card's."""
    found = CARD.fullmatch(part)
    if (
        not found
        or found["size"]
        or _only_card(found["name"])
        or not (known := processor_named(found["name"]))
    ):
        return {}
    return {"name": known.name, "count": int(found["count"] or 1)}


def _card(part: str) -> dict[str, Any]:
    found = CARD.fullmatch(part)
    if not found or not (card := _only_card(found["name"])):
        raise HybridError(
            f"{part[:80]!r} is neither a machine file nor a known card or processor.",
            f"{FORM} The known cards are {', '.join(known_cards())}.",
        )
    memory = {"memory_gib": _gib(found)} if found["size"] else {}
    return {"kind": card.kind, "name": card.name, "count": int(found["count"] or 1), **memory}


def _only_card(name: str) -> Card | None:
    """`3090 4090` and `3090 x2` are not taken for one 3090."""
    card = next(filter(None, (card_named(brand + name) for brand in BRANDS)), None)
    numbers = re.findall(r"\d+", name)
    return card if card and numbers in ([], re.findall(r"\d+", card.name)) else None
