"""Files that could be downloaded, side by side."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from hybrid.planning.choosing import Option
from hybrid.planning.report import duration_range, format_range
from planner.common.units import format_size
from planner.hardware.efficiency import fitted
from planner.plan.request import Request
from planner.search.words import placement_words

COLUMNS = ("Size", "Placement", "Context", "Prefill", "Decode", "Turn")
ESTIMATE = "~"


def cells(option: Option) -> list[str]:
    """One for each of COLUMNS, or fewer for a file that cannot run."""
    size = format_size(option.size_bytes) if option.size_bytes else ""
    if not (plan := option.plan):
        return [size, option.problem or ""]
    predicted, mark = plan.predicted, "" if plan.predicted.measured else ESTIMATE
    speeds = (format_range([predicted.prefill_tps]), format_range([predicted.decode_tps]))
    turn = "no room" if option.is_cramped else mark + duration_range([predicted.workload_s])
    return [size, placement_words(plan), f"{plan.context:,}", *(mark + each for each in speeds), turn]


@dataclass(frozen=True)
class Table:
    heading: str
    options: Sequence[Option]
    request: Request
    best: Option | None = None
    default: Option | None = None
    """What a name without a quantisation stands for."""
    common_start: str = ""
    """The rows leave it out of their names."""

    def lines(self) -> Iterator[str]:
        rows = [[f"  {self.heading}", *COLUMNS]]
        rows += [
            [f"{'*' if each is self.best else ' '} {self._label(each)}", *cells(each)]
            for each in self.options
        ]
        yield from aligned(rows, to_the_right=(1, 3, 4, 5, 6))
        yield from self._legend()

    def record(self) -> dict[str, Any]:
        names = {"best": self.best and self.best.name, "default": self.default and self.default.name}
        return {"schema": 1, **names, "options": [each.model_dump(mode="json") for each in self.options]}

    def for_page(self) -> dict[str, Any]:
        rows = [
            {
                "name": x.name,
                "cells": [self._label(x), *cells(x)],
                "runs": bool(x.plan),
                "best": x is self.best,
            }
            for x in self.options
        ]
        return {"columns": [self.heading, *COLUMNS], "rows": rows, "notes": list(self._legend())}

    def _label(self, option: Option) -> str:
        return option.name.removeprefix(self.common_start)

    def _legend(self) -> Iterator[str]:
        load, context = self.request.workload, self.request.context
        load = load.within(context) if context else load
        cached = f" ({load.cached_share:.0%} cached)" if load.cached_share else ""
        users = f", for each of {load.users} users" if load.users > 1 else ""
        turn = f"{load.prompt_tokens:,} tokens in{cached} and {load.output_tokens:,} out{users}"
        yield f"Speeds are predicted, in tokens a second. A turn is {turn}."
        if any(each.plan and not each.plan.predicted.measured for each in self.options):
            yield (
                f"{ESTIMATE} marks an estimate from specifications. Nine in ten are within a factor of "
                f"{fitted().prefill_factor:.1f} in prefill and {fitted().decode_factor:.1f} in decode."
            )


def aligned(rows: Sequence[Sequence[str]], to_the_right: Collection[int]) -> Iterator[str]:
    """The last cell of a short row runs on over the other columns."""
    counted = (row if len(row) == len(rows[0]) else row[:-1] for row in rows)
    widths = [max(map(len, column)) for column in zip_longest(*counted, fillvalue="")]
    for row in rows:
        padded = (
            cell.rjust(widths[n]) if n in to_the_right else cell.ljust(widths[n])
            for n, cell in enumerate(row)
        )
        yield "  ".join(padded).rstrip()
