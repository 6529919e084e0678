"""Which items were answered rightly, and what follows from that."""

from math import comb, sqrt
from typing import Literal, Self

from pydantic import Field, model_validator

from hybrid.evaluate.accuracy.item import SuiteName
from planner.common.records import Record

Z = 1.96  # for intervals of 95%
SIGNIFICANT = 0.01  # for each suite, so that three together fail a sound server at most 3 times in 100


class Estimate(Record):
    value: float
    low: float
    high: float


class Score(Record):
    items: int
    accuracy: Estimate
    reference: Estimate | None = None
    difference: Estimate | None = None
    """From the reference, on the same items."""
    loss_p: float | None = None
    """The chance of at least so many losses among the items where they differ, if neither is better."""

    @property
    def is_worse(self) -> bool:
        return self.loss_p is not None and self.loss_p < SIGNIFICANT

    def __str__(self) -> str:
        own = self.accuracy
        text = f"{own.value:.1%} ({own.low:.1%} to {own.high:.1%}) of {self.items} items"
        if self.reference and (change := self.difference):
            text += f"; the reference {self.reference.value:.1%}, so {100 * change.value:+.1f} points "
            text += f"({100 * change.low:+.1f} to {100 * change.high:+.1f})"
        return text + (f": a significant loss, p = {self.loss_p:.2g}" if self.is_worse else "")


class Answers(Record):
    right: tuple[bool, ...] = Field(min_length=1)
    cut_off: int = 0
    """By the limit on their tokens."""
    refused: int = 0
    """With an error, which counts as a wrong answer."""


class Outcome(Record):
    harness: str
    items: tuple[str, ...]
    own: Answers
    reference: Answers | None = None

    @model_validator(mode="after")
    def _answers_every_item(self) -> Self:
        if any(len(each.right) != len(self.items) for each in (self.own, self.reference) if each):
            raise ValueError("it does not have one answer for each item")
        return self

    @property
    def score(self) -> Score:
        score = Score(items=len(self.items), accuracy=_wilson(self.own.right))
        if not self.reference:
            return score
        pairs = list(zip(self.own.right, self.reference.right, strict=True))
        gains, losses = pairs.count((True, False)), pairs.count((False, True))
        differing = gains + losses  # McNemar's exact test, on one side
        return score.but(
            reference=_wilson(self.reference.right),
            difference=_agresti_min(gains, losses, len(pairs)),
            loss_p=sum(comb(differing, n) for n in range(losses, differing + 1)) / 2**differing,
        )


class Accuracy(Record):
    schema_version: Literal[1] = Field(default=1, alias="schema")
    model: str
    seed: int
    thinking_tokens: int
    suites: dict[SuiteName, Outcome] = Field(min_length=1)

    @property
    def scores(self) -> dict[SuiteName, Score]:
        return {name: outcome.score for name, outcome in self.suites.items()}


def _wilson(right: tuple[bool, ...]) -> Estimate:
    count, share = len(right), sum(right) / len(right)
    centre = (sum(right) + Z**2 / 2) / (count + Z**2)
    half = Z * sqrt(count * share * (1 - share) + Z**2 / 4) / (count + Z**2)
    return _rounded(share, max(0, centre - half), min(1, centre + half))


def _agresti_min(gains: int, losses: int, count: int) -> Estimate:
    """Wald's interval for paired shares, with half an item added to each of the four kinds."""
    centre = (gains - losses) / (count + 2)
    half = Z * sqrt(gains + losses + 1 - (gains - losses) * centre) / (count + 2)
    return _rounded((gains - losses) / count, max(-1, centre - half), min(1, centre + half))


def _rounded(value: float, low: float, high: float) -> Estimate:
    return Estimate(value=round(value, 6), low=round(low, 6), high=round(high, 6))
