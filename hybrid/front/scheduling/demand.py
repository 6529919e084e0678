"""How many tokens of KV cache a request takes: at once for its prompts, and at most by its end."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hybrid.front.apis.call import (
    ENGINE_CHAT,
    ENGINE_COMPLETION,
    ENGINE_COUNT,
    ENGINE_INFILL,
    Call,
    prompts_in,
)
from hybrid.front.apis.errors import ApiError
from hybrid.front.conversation import json_text
from hybrid.front.scheduling import upstream
from planner.plan.record import Plan

LIMITS, CHOICES = ("n_predict", "max_completion_tokens", "max_tokens"), ("n_cmpl", "n")


@dataclass(frozen=True)
class Demand:
    prompt_tokens: int = 0
    most_tokens: int = 0


class Needs:
    """One request's. Its prompts are counted only when that is asked for."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._counting: asyncio.Task[list[int] | None] | None = None
        self._last: tuple[Plan, Demand] | None = None

    def count(self, socket: str | None) -> "asyncio.Task[list[int] | None]":
        self._counting = self._counting or asyncio.create_task(_prompt_lengths(socket, self._call))
        return self._counting

    @property
    def lengths(self) -> list[int] | None:
        return self._counting.result() if self._counting and self._counting.done() else None

    def on(self, plan: Plan) -> Demand:
        """Nothing, where every slot is sure of a whole context."""
        if not self._last or self._last[0] is not plan:
            self._last = plan, _demand(self._call, self.lengths, plan) if plan.is_overbooked else Demand()
        return self._last[1]

    def refusal(self, plans: Sequence[Plan]) -> ApiError | None:
        """If it would not fit even an empty pool."""
        if any(self.on(plan).most_tokens <= plan.cache_tokens for plan in plans):
            return None
        return ApiError(
            400,
            f"Its answers together may need {self.on(plans[0]).most_tokens:,} tokens, and the KV pool holds "
            f"{plans[0].cache_tokens:,}. Ask for fewer at once, or lower max_tokens.",
        )


async def _prompt_lengths(socket: str | None, call: Call) -> list[int] | None:
    """By the engine's own count. None if it cannot tell."""
    try:
        if socket and call.path == ENGINE_CHAT:
            status, answer = await upstream.post(socket, ENGINE_COUNT, call.body)
            return [json_text.parsed(answer)["input_tokens"]] if status == 200 else None
        if socket and call.path == ENGINE_COMPLETION:
            return [await _length(socket, each) for each in prompts_in(json_text.parsed(call.body)["prompt"])]
    except (OSError, ApiError):
        pass
    return None


async def _length(socket: str, prompt: Any) -> int:
    if not isinstance(prompt, str | list):  # it has media, or the engine will refuse it
        raise ApiError(400, "It cannot be counted.")
    return len((await upstream.ask(socket, "/tokenize", {"content": prompt, "add_special": True}))["tokens"])


def _demand(call: Call, lengths: list[int] | None, plan: Plan) -> Demand:
    """A prompt of unknown length, or an answer with no limit, may fill the context."""
    if call.path not in (ENGINE_CHAT, ENGINE_COMPLETION, ENGINE_INFILL):
        return Demand(0, min(plan.batch, plan.cache_tokens))  # texts to embed are read a batch at a time
    options = call.conversation.options if call.conversation else json_text.parsed(call.body)
    limits = [options[name] for name in LIMITS if options.get(name) is not None]
    bounded = limits and all(type(each) is int and each >= 0 for each in limits)
    answer = max(limits) + 1 + plan.longest_draft if bounded else plan.context
    choices = max([1, *(int(n) for name in CHOICES if isinstance(n := options.get(name), int | float))])
    if lengths is None:
        several = len(prompts_in(options.get("prompt"))) if call.path == ENGINE_COMPLETION else 1
        return Demand(0, min(plan.slots, several * choices) * plan.context)
    lengths = [length for length in lengths if length < plan.context]  # the engine will refuse the others
    at_once = sorted(lengths * min(choices, plan.slots))[-plan.slots :]
    return Demand(sum(at_once), sum(min(plan.context, length + answer) for length in at_once))
