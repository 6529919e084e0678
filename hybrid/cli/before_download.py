"""`hybrid plan` for a model that is still on the hub."""

from hybrid.cli.options import PlacementOptions
from hybrid.models.address import Address
from hybrid.models.listing import explaining, listing_of
from hybrid.models.offers import Offers
from hybrid.planning import choosing
from hybrid.planning.tables import Table
from planner.common.console import say
from planner.common.errors import HybridError
from planner.hardware.machine import Machine
from planner.plan.record import Plan


class Preview:
    def __init__(self, address: Address, options: PlacementOptions, described: Machine | None) -> None:
        request = options.request()
        with explaining(address):
            self.offers = Offers(address, listing_of(address))
        self.here = None
        if not described:
            self.here = choosing.this_machine()
            described = self.here.machine
        self.machine = described
        self.request = choosing.with_projector(
            request, self.offers, options.vision and bool(self.offers.names)
        )

    def table(self) -> Table:
        offers = self.offers
        if not offers.names:
            raise HybridError(f"{offers.address} has no GGUF files to compare.", "Pulling it converts it.")
        options = choosing.options_of(offers, offers.names, choosing.when_idle(self.machine), self.request)
        default = choosing.to_fetch(options, bool(offers.default)) if any(x.plan for x in options) else None
        by_size, best = sorted(options, key=lambda each: each.size_bytes), choosing.best_of(options)
        return Table("Quantisation", by_size, self.request, best, default, f"{offers.address.repository}:")

    def plan(self) -> Plan:
        """Of the file that `serve` would fetch."""
        names = self.offers.names
        name = choosing.pick(self.offers, self.request, self.machine) if len(names) > 1 else names[0]
        if isinstance(model := self.offers.models([name])[0], HybridError):
            raise model
        say(f"{self.offers.address_of(name)} is not downloaded. This plan rests on its headers alone.")
        return choosing.plan_from_headers(self.machine, model, self.request, self.here)
