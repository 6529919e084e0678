"""The variant of our CPU kernels that calibration chose for this processor, as kept in the cache."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from backends.engine.select import Selection
from planner.common import store
from planner.common.records import Record

KERNELS_VERSION = 8  # raise it when the kernels' speed changes, so that variants and rates are timed again

Variant = Mapping[str, int]
"""A value for each choice that native/kernels/variants.h lists. One that is left out has its default."""


class Stored(Record):
    schema_version: Literal[1] = Field(default=1, alias="schema")
    processor: str
    choices: dict[Annotated[str, Field(pattern=r"^[a-z_]+$")], Annotated[int, Field(ge=0, lt=2**31)]]


def kept_variant(selection: Selection) -> Variant | None:
    stored = store.read(Stored, _file(selection))
    return stored.choices if stored else None


def keep_variant(selection: Selection, variant: Variant) -> None:
    store.write(_file(selection), Stored(processor=selection.machine.processor.name, choices=dict(variant)))


def _file(selection: Selection) -> Path:
    processor = selection.machine.processor.name
    return store.file_for("variants", KERNELS_VERSION, selection.engine.cpu.key, processor)
