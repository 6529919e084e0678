"""A repository's GGUF models as their headers describe them, before any is downloaded."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from hybrid.models import files, transfer
from hybrid.models.address import Address
from hybrid.models.listing import Listing, explaining
from planner.common.errors import HybridError
from planner.model.facts import Model, model_of, name_of, shards
from planner.model.gguf import Header, Spans, read_distant_header
from planner.model.quantisation import quantisation_in

READERS = 16


class Offers:
    def __init__(self, address: Address, listing: Listing) -> None:
        self.address, self.listing = address, listing
        if not (within := address.within(listing.names)):
            raise HybridError(f"{address.repository} has no {address.path or 'files'}.")
        self._within = within if any(name.lower().endswith(".gguf") for name in within) else listing.names
        self._spans: Spans = {}
        self._read: dict[str, Model | HybridError] = {}

    def meant(self, projector: bool = False) -> str | None:
        """By the names alone. None if the model has to be converted."""
        address = self.address
        if address.path.lower().endswith(".gguf"):
            return shards(Path(address.path))[0].as_posix()
        return files.choose(
            address.repository, self._within, address.quant, projector, files.PREFERRED_QUANTS
        )

    @cached_property
    def default(self) -> str | None:
        """None too where one model has several quantisations, of which none is a usual one."""
        try:
            return self.meant()
        except HybridError:
            if self.address.quant or len(set(map(files.without_quant, files.models_among(self._within)))) > 1:
                raise
        return None

    @property
    def names(self) -> list[str]:
        """All that the address can stand for, the default first."""
        default = self.default
        if self.address.quant or self.address.path.lower().endswith(".gguf"):
            return [default] if default else []
        models = sorted(files.models_among(self._within), key=lambda name: name != default)
        return [name for name in models if files.without_quant(name) == files.without_quant(models[0])]

    def address_of(self, name: str) -> Address:
        """The shortest that means this file."""
        quant = quantisation_in(name_of(Path(name)))
        if quant and files.of_quant(files.models_among(self._within), quant) == [name]:
            return replace(self.address, quant=quant)
        return replace(self.address, path=name, quant=None)

    def models(self, names: Sequence[str]) -> list[Model | HybridError]:
        """Each has the paths that it would be downloaded to. The first shows where the vocabulary ends."""
        due = [name for name in names if name not in self._read]
        with explaining(self.address), ThreadPoolExecutor(READERS) as pool:
            for group in (due[:1], due[1:]):
                reading = {name: [pool.submit(self._header, x) for x in shards(Path(name))] for name in group}
                for name, headers in reading.items():
                    try:
                        self._read[name] = model_of([each.result() for each in headers])
                    except HybridError as error:
                        self._read[name] = error
        return [self._read[name] for name in names]

    def _header(self, shard: Path) -> Header:
        if shard.as_posix() not in self.listing.names:
            raise HybridError(f"{self.address.repository} lacks the shard {shard}.")
        read = partial(transfer.read_range, self.listing.url(shard.as_posix()))
        return replace(read_distant_header(shard, read, self._spans), path=self.listing.folder / shard)

    @cached_property
    def projector(self) -> tuple[Path, int] | None:
        """Where the one that comes with the model would lie, and its size."""
        if not (name := files.projector_among(self.listing.names, self.names[0])):
            return None
        with explaining(self.address):
            return self.listing.folder / name, self.listing.source(name).size_bytes


Pick = Callable[[Offers], str]
"""Chooses among several quantisations."""
