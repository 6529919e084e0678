"""Hands the engine's timings of each finished request to the code that learns from them."""

import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from backends.measure.served import Batch, Finished, Timings
from backends.supervision.supervisor import Serving

UNLEARNT = 256  # requests that may wait for the learners; further ones teach nothing
SLACK = 0.02  # of a phase's time, which other work may overlap

Learner = Callable[[Finished], None]


@dataclass
class Span:
    """A call's time in an engine."""

    began: float
    ended: float = float("inf")
    timings: Timings | None = None

    @property
    def first_token(self) -> float:
        """Without timings, all of the call counts as reading its prompt."""
        return self.ended - self.timings.predicted_ms / 1000 if self.timings else self.ended


def _overlap_s(began: float, ended: float, other_began: float, other_ended: float) -> float:
    return max(0, min(ended, other_ended) - max(began, other_began))


def prefill_alone(own: Span, others: Sequence[Span]) -> bool:
    crowded_s = sum(_overlap_s(own.began, own.first_token, each.began, each.ended) for each in others)
    return crowded_s <= SLACK * (own.first_token - own.began)


def decode_batch(own: Span, others: Sequence[Span]) -> Batch | None:
    window, decode_s = (own.first_token, own.ended), own.ended - own.first_token
    reading_s = sum(_overlap_s(*window, each.began, each.first_token) for each in others)
    if not decode_s or reading_s > SLACK * decode_s:
        return None
    shares = [
        (_overlap_s(*window, each.first_token, each.ended) / decode_s, each.timings.decode_depth)
        for each in (own, *others)
        if each.timings
    ]
    sequences = sum(share for share, _ in shares)
    return Batch(sequences, sum(share * depth for share, depth in shares) / sequences)


@dataclass(eq=False)
class _Call:
    serving: Serving
    span: Span
    others: list[Span] = field(default_factory=list)
    concurrent: int = 1


class Learners:
    """They run one after another on a thread of their own, which lasts, so they may start children."""

    def __init__(self, report: Callable[[str], None]) -> None:
        self._report = report
        self._learners: list[Learner] = []
        self._running: list[_Call] = []
        self._finished: queue.Queue[Finished | None] = queue.Queue(UNLEARNT)
        threading.Thread(target=self._teach, daemon=True).start()

    def add(self, learner: Learner) -> None:
        self._learners.append(learner)

    def close(self) -> None:
        with suppress(queue.Full):
            self._finished.put_nowait(None)

    @contextmanager
    def watching(self, serving: Serving) -> Iterator[Span]:
        """Surrounds one call to an engine. If that succeeds, the caller gives the span its timings."""
        own = _Call(serving, Span(time.monotonic()))
        beside = [call for call in self._running if call.serving is serving]
        own.others, own.concurrent = [call.span for call in beside], len(beside) + 1
        for call in beside:
            call.others.append(own.span)
            call.concurrent = max(call.concurrent, own.concurrent)
        self._running.append(own)
        try:
            yield own.span
        finally:
            own.span.ended = time.monotonic()
            self._running.remove(own)
        if timings := own.span.timings:
            alone, batch = prefill_alone(own.span, own.others), decode_batch(own.span, own.others)
            with suppress(queue.Full):
                plan = serving.engine.launch.plan
                shared = serving.cores.shared_since(own.span.began)
                self._finished.put_nowait(Finished(timings, plan, own.concurrent, alone, batch, shared))

    def _teach(self) -> None:
        while finished := self._finished.get():
            for learner in list(self._learners):
                try:
                    learner(finished)
                except Exception as error:  # serving does not depend on it
                    self._learners.remove(learner)
                    self._report(f"Learning from requests has stopped in part: {error}")
