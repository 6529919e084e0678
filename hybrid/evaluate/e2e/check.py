"""What a check is, and what it has to work with."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from hybrid.evaluate.client import CHAT, Client, Reply
from hybrid.evaluate.prompts import Prompts

Group = Literal["protocol", "answers", "agents", "ability", "placement", "accuracy"]


class Failed(Exception):
    pass


class NotApplicable(Exception):
    pass


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise Failed(complaint)


class Session:
    def __init__(self, client: Client, context: int | None) -> None:
        self.client, self.stated_context = client, context or client.context
        # Another opening each run, or a second run would find its "cold" prompts cached.
        self.salt = random.randrange(10**6)

    def call(self, path: str, body: Any = None) -> Reply:
        reply = self.client.call(path, body)
        require(reply.status == 200, f"{path} gave status {reply.status}: {reply.body[:200]!r}")
        return reply

    def chat(self, messages: str | list[dict[str, Any]], **options: Any) -> Reply:
        return self.call(CHAT, chat_body(messages, **options))

    def optional(self, path: str, body: Any = None) -> Reply:
        """For a route that an OpenAI-compatible server need not have."""
        reply = self.client.call(path, body)
        if reply.status == 404 and not self.is_hybrid:
            raise NotApplicable(f"the server has no {path}")
        require(reply.status == 200, f"{path} gave status {reply.status}: {reply.body[:200]!r}")
        return reply

    @property
    def is_hybrid(self) -> bool:
        return self.client.listed.get("owned_by") == "hybrid"

    @property
    def context(self) -> int:
        if not self.stated_context:
            raise NotApplicable("the server does not state its context; pass --ctx")
        return self.stated_context

    @cached_property
    def prompts(self) -> Prompts:
        return Prompts(self.client)


def chat_body(messages: str | list[dict[str, Any]], **options: Any) -> dict[str, Any]:
    """Greedy, and without thinking where the template has a switch, so that few tokens settle a check."""
    listed = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    defaults = {"temperature": 0, "max_tokens": 256, "chat_template_kwargs": {"enable_thinking": False}}
    return {"messages": listed, **defaults, **options}


@dataclass(frozen=True)
class Check:
    name: str
    group: Group
    run: Callable[[Session], None]


class Checks(list[Check]):
    """A module's checks. Each is named after its function."""

    def add(self, group: Group) -> Callable[[Callable[[Session], None]], None]:
        return lambda run: self.append(Check(run.__name__, group, run))
