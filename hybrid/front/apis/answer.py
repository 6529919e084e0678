"""The engine's chat answer as a sequence of items: reasoning, text and tool calls.

The Responses and Messages APIs both open an item, add to it and close it. They differ in how they spell that.
"""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from hybrid.front.apis import logprobs
from hybrid.front.apis.whole_calls import WholeCalls
from hybrid.front.apis.writer import Json, Writer, chunks, event
from hybrid.front.conversation import json_text
from hybrid.front.conversation.record import FREE_FORM_ARGUMENT, Tool
from hybrid.front.conversation.special_tokens import Unescaper

Kind = Literal["reasoning", "text", "call"]


@dataclass(frozen=True)
class Asked:
    """What a writer has to know of the request."""

    model: str
    context: int
    fields: Mapping[str, Any]
    tools: Mapping[str, Tool]
    """By qualified name."""
    alternatives: int | None = None
    """For each token, if their probabilities are wanted."""


@dataclass
class Item:
    kind: Kind
    index: int
    unescape: Unescaper
    tool: Tool = field(default_factory=lambda: Tool(""))
    call_id: str = ""
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    pieces: list[str] = field(default_factory=list)
    sent: int = 0
    """How many of the pieces have gone out."""
    logprobs: list[Json] = field(default_factory=list)
    sent_logprobs: int = 0

    @property
    def text(self) -> str:
        return "".join(self.pieces)


def arguments_object(arguments: str) -> Json:
    """They are whole, or empty in a call that has only been opened."""
    return dict(json_text.parsed(arguments.encode())) if arguments else {}


def free_form_input(arguments: str) -> str:
    return str(arguments_object(arguments).get(FREE_FORM_ARGUMENT, ""))


class ItemWriter(Writer, ABC):
    def __init__(self, asked: Asked) -> None:
        self.asked, self.id = asked, secrets.token_hex(12)
        self.items: list[Item] = []
        self.finish_reason = self.stop_string = ""
        self.prompt_tokens = self.cached_tokens = self.output_tokens = 0
        self.timings: Json = {}
        self._open: Item | None = None
        self._calls = WholeCalls(asked.tools, self.unescaped)
        self._begun = False
        self._unsent: list[bytes] = []

    @abstractmethod
    def on_begin(self) -> None: ...

    @abstractmethod
    def on_open(self, item: Item) -> None: ...

    @abstractmethod
    def on_text(self, item: Item, text: str) -> None: ...

    @abstractmethod
    def on_close(self, item: Item) -> None: ...

    @abstractmethod
    def on_end(self) -> None: ...

    @abstractmethod
    def finished(self) -> Json:
        """The answer as one object."""

    def on_progress(self, progress: Json) -> None:
        """More of the prompt has been read."""

    def emit(self, kind: str, **fields: Any) -> None:
        self._unsent.append(event({"type": kind, **fields}, named=True))

    def emitted(self) -> bytes:
        events, self._unsent = b"".join(self._unsent), []
        return events

    def begin(self) -> None:
        if not self._begun:
            self._begun = True
            self.on_begin()

    def whole(self, body: bytes) -> bytes:
        self._read(json_text.parsed(body))
        self._close()
        return json_text.written(self.finished())

    def events(self, events: bytes) -> bytes:
        for chunk in chunks(events):
            if chunk is None:
                self._close()
                self.on_end()
            else:
                self._read(chunk)
        self._flush()
        return self.emitted()

    def _read(self, chunk: Json) -> None:
        if progress := chunk.get("prompt_progress"):
            self.prompt_tokens, self.cached_tokens = progress["total"], progress["cache"]
            self.on_progress(progress)
            return
        if usage := chunk.get("usage"):
            self.prompt_tokens, self.output_tokens = usage["prompt_tokens"], usage["completion_tokens"]
            self.cached_tokens = usage["prompt_tokens_details"]["cached_tokens"]
        self.timings = chunk.get("timings", self.timings)
        self.stop_string = chunk.get("__verbose", {}).get("stopping_word", self.stop_string)
        self.begin()
        for choice in chunk["choices"]:
            said = choice.get("delta") or choice.get("message") or {}
            self._add("reasoning", said.get("reasoning_content"))
            self._add("text", said.get("content"))
            if self.asked.alternatives is not None and self._open:
                self._open.logprobs += map(
                    logprobs.without_ids, logprobs.tokens_in(choice, self.asked.alternatives)
                )
            self._add_calls(said.get("tool_calls", []))
            self.finish_reason = self._calls.finish_reason(choice["finish_reason"]) or self.finish_reason

    def _add(self, kind: Kind, text: str | None) -> None:
        if text:
            item = self._open if self._open and self._open.kind == kind else self._start(kind)
            item.pieces.append(item.unescape(text))

    def _add_calls(self, parts: list[Json]) -> None:
        if parts:  # the text before a call need not wait for its end
            self._close()
        for call in self._calls.completed_by(parts):
            name, call_id = call["function"]["name"], call["id"] or secrets.token_hex(12)
            item = self._start("call", tool=self.asked.tools.get(name) or Tool(name), call_id=call_id)
            item.pieces.append(call["function"]["arguments"])
            self._close()

    def _start(self, kind: Kind, **call: Any) -> Item:
        self._close()
        self._open = Item(kind, len(self.items), Unescaper(self.escaped), **call)
        self.items.append(self._open)
        self.on_open(self._open)
        return self._open

    def _flush(self) -> None:
        """What came together goes out as one event."""
        if (item := self._open) and (text := "".join(item.pieces[item.sent :])):
            item.sent = len(item.pieces)
            self.on_text(item, text)
            item.sent_logprobs = len(item.logprobs)

    def _close(self) -> None:
        self._flush()
        if item := self._open:
            self._open = None
            self.on_close(item)
