"""What the server has done: a log line for each request, recent events, and Prometheus counters."""

import queue
import re
import secrets
import threading
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from statistics import median
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram

from backends.measure.served import Timings
from hybrid.front.apis.errors import ApiError
from hybrid.front.engine.events import Counts
from hybrid.front.learners import Learners
from planner.common.console import say

KEPT_EVENTS, KEPT_RATES, KEPT_PROMPTS, UNWRITTEN_LINES = 50, 20, 20, 10_000
# A request that reuses less of the nearest earlier prompt has missed. A prompt's last tokens open the answer.
HIT_SHARE, OPENING_TOKENS = 0.95, 8
TELLING_PROMPT = 64  # with fewer new tokens, a request's rate is that of its overhead
SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
RATES = (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000, 10_000)
REASONS = {400: "invalid_request", 408: "body_paused", 413: "too_large", 503: "unavailable"}


@dataclass
class Entry:
    """One request. It holds none of the prompt."""

    path: str
    owner: str
    id: str = field(default_factory=lambda: secrets.token_hex(6))
    began: float = field(default_factory=time.monotonic)
    status: int = 0
    retries: int = 0
    resumed: list[str] = field(default_factory=list)
    """How its stream went on each time that an engine failed: continued, regenerated or failed."""
    first_s: float | None = None
    """When the first event of a stream was sent."""
    left_out: Sequence[str] = ()
    """The types of the hosted tools that it declared."""
    earlier_tokens: int = 0
    """Of the earlier prompt that shares most with this one."""
    first_difference: str | None = None
    """From that prompt."""
    counts: Counts = field(default_factory=Counts)
    reason: str = ""
    """Why it was not answered."""
    known_tokens: dict[str, int] = field(default_factory=dict)
    """Of one that was not answered to its end, and so has no counts."""
    dropped_messages: int = 0

    def refuse(self, error: ApiError) -> None:
        """The log has none of the request's text, which a message may quote."""
        self.status, self.reason = (
            error.status,
            error.code or error.cause or REASONS.get(error.status, "failed"),
        )
        if error.tokens_and_limit:
            self.known_tokens["prompt"] = error.tokens_and_limit[0]

    def note(self, events: bytes, streamed: bool) -> None:
        if streamed and self.first_s is None:
            self.first_s = time.monotonic() - self.began
        self.counts = self.counts.with_events(events)

    def figures(self) -> dict[str, float]:
        """Gives those that are known of: prompt, cached and output tokens, first_s, prefill and decode."""
        counts, timings, first_s = self.counts, self.counts.timings or Timings(), self.first_s
        if first_s is None and timings.predicted_per_second:
            first_s = max(0, time.monotonic() - self.began - timings.predicted_ms / 1000)
        found = {
            "prompt": counts.prompt,
            "cached": counts.cached,
            "output": counts.output,
            "first_s": first_s,
            "prefill": timings.prompt_per_second,
            "decode": timings.predicted_per_second if counts.output > 1 else 0.0,
        }
        return {name: value for name, value in found.items() if value}


@dataclass
class Reuse:
    """What the prompt cache has done for one owner."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    recent: deque[dict[str, Any]] = field(default_factory=lambda: deque(maxlen=KEPT_PROMPTS))


class Journal:
    def __init__(self, model: str | None = None) -> None:
        """In a server with several models, each has one, whose lines begin with its name."""
        self._prefix = f"[{model}] " if model else ""
        self.registry = own = CollectorRegistry()
        self.events: deque[tuple[float, str]] = deque(maxlen=KEPT_EVENTS)
        self.learners = Learners(self.event)
        self._requests = Counter(
            "hybrid_requests", "Requests, by route and status", ["route", "status"], registry=own
        )
        self._retries = Counter("hybrid_retries", "Requests sent to a worker again", registry=own)
        self._resumed = Counter(
            "hybrid_resumed", "Streams that another worker took up, by outcome", ["outcome"], registry=own
        )
        self._tokens = Counter(
            "hybrid_tokens", "Tokens: prompt, the cached among those, and output", ["kind"], registry=own
        )
        self._first = Histogram(
            "hybrid_first_token_seconds",
            "Time to the first token, queueing included",
            buckets=SECONDS,
            registry=own,
        )
        self._rates = Histogram(
            "hybrid_tokens_per_second", "Each request's own rate", ["phase"], buckets=RATES, registry=own
        )
        self._recent = {phase: deque[float](maxlen=KEPT_RATES) for phase in ("prefill", "decode")}
        self._reuse = defaultdict[str, Reuse](Reuse)
        # A log that nobody reads must not stop the server.
        self._lines: queue.Queue[str | None] = queue.Queue(UNWRITTEN_LINES)
        threading.Thread(target=self._write, daemon=True).start()

    def _write(self) -> None:
        while (line := self._lines.get()) is not None:
            say(line)

    def close(self) -> None:
        self.learners.close()
        with suppress(queue.Full):
            self._lines.put_nowait(None)

    def _log(self, line: str) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait(f"{time.strftime('%F %T')} {self._prefix}{line}")

    def event(self, text: str) -> None:
        self.events.append((time.time(), text))
        self._log(text)

    def live_rates(self) -> dict[str, float | None]:
        return {f"{phase}_tps": median(rates) if rates else None for phase, rates in self._recent.items()}

    def reuse(self, owner: str) -> dict[str, Any]:
        return vars(own := self._reuse[owner]) | {"recent": list(own.recent)}

    def _reuse_words(self, entry: Entry, prompt: int, cached: int) -> list[str]:
        missed = cached < HIT_SHARE * min(entry.earlier_tokens, prompt) - OPENING_TOKENS
        difference = entry.first_difference if missed else None
        counts = {"prompt_tokens": prompt, "cached_tokens": cached}
        own = self._reuse[entry.owner]
        own.prompt_tokens += prompt
        own.cached_tokens += cached
        own.recent.append({"id": entry.id, "route": entry.path, **counts, "first_difference": difference})
        reused = f"reused={cached / prompt:.0%}"
        return [reused, f"first_difference={difference}"] if difference else [reused]

    def record(self, entry: Entry) -> None:
        figures = entry.figures()
        self._requests.labels(entry.path, entry.status).inc()
        self._retries.inc(entry.retries)
        for outcome in entry.resumed:
            self._resumed.labels(outcome).inc()
        words = [entry.id, entry.path, str(entry.status), f"{time.monotonic() - entry.began:.2f} s"]
        for kind in ("prompt", "cached", "output"):
            self._tokens.labels(kind).inc(figures.get(kind, 0))
            words += [f"{kind}={figures[kind]:.0f}"] if kind in figures else []
        if "output" in figures and "prompt" in figures:
            words += self._reuse_words(entry, int(figures["prompt"]), int(figures.get("cached", 0)))
        if "first_s" in figures:
            self._first.observe(figures["first_s"])
            words.append(f"first_token_s={figures['first_s']:.2f}")
        for phase in (phase for phase in self._recent if phase in figures):
            self._rates.labels(phase).observe(figures[phase])
            if phase == "decode" or figures.get("prompt", 0) - figures.get("cached", 0) >= TELLING_PROMPT:
                self._recent[phase].append(figures[phase])
            words.append(f"{phase}_tps={figures[phase]:.1f}")
        words += [
            f"{kind}={count}" for kind, count in entry.known_tokens.items() if count and kind not in figures
        ]
        words += [f"reason={entry.reason}"] if entry.reason else []
        words += [f"dropped_messages={entry.dropped_messages}"] if entry.dropped_messages else []
        if entry.left_out:
            kinds = sorted({re.sub(r"\W", "_", kind[:40], flags=re.ASCII) for kind in entry.left_out})
            words.append(f"hosted_tools_left_out={','.join(kinds[:8])}")
        if entry.retries:
            words.append(f"retries={entry.retries}")
        if entry.resumed:
            words.append(f"resumed={','.join(entry.resumed)}")
        self._log(" ".join(words))
