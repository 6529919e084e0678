"""The variant of our CPU kernels that calibration chose for this processor, as kept in the cache."""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from backends.engine.select import Selection
from planner.common.cache import cache_dir
from planner.common.errors import HybridError
from planner.common.files import read_text, validated, write_whole
from planner.common.records import Record

KERNELS_VERSION = 5  # raise it when the kernels' speed changes, so that variants and rates are timed again

Variant = Mapping[str, int]
"""A value for each choice that native/kernels/variants.h lists. One that is left out has its default."""


class Stored(Record):
    schema_version: Literal[1] = Field(default=1, alias="schema")
    processor: str
    choices: dict[Annotated[str, Field(pattern=r"^[a-z_]+$")], Annotated[int, Field(ge=0, lt=2**31)]]


def kept_variant(selection: Selection) -> Variant | None:
    with suppress(OSError, HybridError):  # then it is chosen again
        return validated(Stored, read_text(_file(selection)), _file(selection)).choices
    return None


def keep_variant(selection: Selection, variant: Variant) -> None:
    file = _file(selection)
    file.parent.mkdir(parents=True, exist_ok=True)
    stored = Stored(processor=selection.machine.processor.name, choices=dict(variant))
    write_whole(file, stored.model_dump_json(indent=1))


def _file(selection: Selection) -> Path:
    state = repr((KERNELS_VERSION, selection.engine.cpu.key, selection.machine.processor.name))
    return cache_dir() / "variants" / f"{hashlib.sha256(state.encode()).hexdigest()[:16]}.json"
