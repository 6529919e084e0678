"""A short list of current open models, with enough of their shapes to plan them without the network.

`python -m tools.current_models` writes current.json.
"""

import math
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from planner.common.records import Record
from planner.model.engine_facts import BYTES_PER_VALUE
from planner.model.facts import Model, model_of
from planner.model.gguf import Header, Tensor

FILE = Path(__file__).with_name("current.json")


class Tensors(Record):
    """Those of one name and shape, in all the layers where they have the same types."""

    name: str
    shape: tuple[int, ...]
    types: tuple[str, ...]
    """One for each quantisation."""
    layers: tuple[int, ...] = ()


class Current(Record):
    repository: str
    quantisations: tuple[str, ...]
    sources: tuple[str, ...]
    metadata: dict[str, Any]
    tensors: tuple[Tensors, ...]

    def models(self) -> dict[str, Model]:
        """By the name that MODEL takes."""
        return {f"{self.repository}:{quant}": self._model(n) for n, quant in enumerate(self.quantisations)}

    def _model(self, number: int) -> Model:
        tensors = [
            Tensor(name, each.shape, kind, round(math.prod(each.shape) * BYTES_PER_VALUE[kind]), 0)
            for each in self.tensors
            for kind in [each.types[number]]
            for name in [f"blk.{layer}.{each.name}" for layer in each.layers] or [each.name]
        ]
        metadata = {
            key: tuple(value) if isinstance(value, list) else value for key, value in self.metadata.items()
        }
        stem = Path(self.repository).name.removesuffix("-GGUF")
        return model_of([Header(Path(f"{stem}-{self.quantisations[number]}.gguf"), metadata, tensors, {}, 0)])


def current_models() -> list[Current]:
    return TypeAdapter(list[Current]).validate_json(FILE.read_bytes())
