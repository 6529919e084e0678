"""One model in the server: loading and unloading it, and what it can do."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from http.client import HTTPException
from pathlib import Path
from typing import Any, Literal

from backends.launch.disk_cache import DiskCache
from backends.launch.disk_store import Store
from backends.launch.held_files import FilesChanged, HeldFiles
from backends.supervision.supervisor import Serving, Supervisor, stop_all
from hybrid.front.apis.call import Ability, Served
from hybrid.front.apis.errors import ApiError
from hybrid.front.conversation.defaults import Defaults
from hybrid.front.conversation.template import Template, probe
from hybrid.front.engine import client
from hybrid.front.journal import Journal
from hybrid.front.scheduling.dispatcher import Dispatcher
from hybrid.front.scheduling.poison import PoisonRequests
from hybrid.front.sessions.threads import Threads
from planner.common.errors import HybridError
from planner.model.facts import Model
from planner.model.vocabulary import special_spellings
from planner.plan.joint import Claim
from planner.plan.record import Plan

HEALTH_LIMIT_S, PROBE_LIMIT_S, PROBE_AGAIN_S = 2, 10, 1
SUSPICIOUS_SHARE = 0.5  # of the time without progress at which an engine is replaced


@dataclass(frozen=True)
class Edition:
    """A model as its files were when they were opened, and all that follows from them."""

    model: Model
    files: HeldFiles
    defaults: Defaults
    claim: Claim
    disk: DiskCache | None
    new_dispatcher: Callable[[], Dispatcher]
    predictions: Callable[[], dict[str, Any] | None]
    """What has been learnt of them from requests."""


class Service:
    def __init__(self, name: str, edition: Edition, reread: Callable[[], Edition], journal: Journal) -> None:
        self.name, self.edition, self.journal, self._reread = name, edition, journal, reread
        self.dispatcher = edition.new_dispatcher()
        self.state: Literal["unloaded", "loading", "loaded", "unloading"] = "unloaded"
        self.problem: str | None = None
        """Why it failed to load, the last time that this was tried."""
        self.awaiting_load = 0
        """Requests."""
        self.on_fatal: Callable[[BaseException], None] = lambda error: None
        self.on_outdated: Callable[[], None] = lambda: None
        self.template: Template | None = None
        self._earlier_restarts = 0
        self.poison, self.threads = PoisonRequests(), Threads(name)

    @property
    def model(self) -> Model:
        return self.edition.model

    @property
    def file(self) -> Path:
        return self.edition.files.named_plan(self.dispatcher.supervisors[0].plan).model.files[0]

    @property
    def store(self) -> Store | None:
        return self.edition.disk.store if self.edition.disk else None

    @property
    def outdated(self) -> str | None:
        """Why it has to be read again before it answers, if it has."""
        return self.edition.files.change()

    async def reread(self) -> None:
        """Reads and plans an outdated model that is not loaded. Nothing is kept of the earlier one."""
        self.problem = f"{self.outdated}."
        await asyncio.to_thread(stop_all, self.dispatcher.supervisors)  # they may have been started early
        try:
            self.edition = await asyncio.to_thread(self._reread)
        except Exception as error:
            self.problem = _cause(error)
            raise
        self.dispatcher, self.template, self.poison = self.edition.new_dispatcher(), None, PoisonRequests()

    async def load(self) -> None:
        """Returns when every copy has started. After an error, the model is unloaded again."""
        self.state = "loading"
        try:
            self.template = await self._started()
        except Exception as error:
            self.problem = _cause(error)
            await self.unload()
            raise
        self.state, self.problem = "loaded", None

    async def _started(self) -> Template:
        dispatcher, loop, changed = self.dispatcher, asyncio.get_running_loop(), asyncio.Event()

        def on_change() -> None:
            changed.set()
            if self.state == "loaded" and (fatal := _fatal(dispatcher)):
                self.on_outdated() if isinstance(fatal, FilesChanged) else self.on_fatal(fatal)
            dispatcher.dispatch()

        def wake() -> None:
            loop.call_soon_threadsafe(on_change)

        for supervisor in dispatcher.supervisors:
            supervisor.on_change = wake
            supervisor.start()
        spellings = None if self.template else await asyncio.to_thread(special_spellings, self.model.files[0])
        while True:
            changed.clear()
            if fatal := _fatal(dispatcher):
                raise fatal
            if not (
                all(each.starts for each in dispatcher.supervisors) and (serving := dispatcher.serving())
            ):
                await changed.wait()
            elif self.template:
                return self.template
            elif spellings:
                call = partial(next(iter(serving.values())).engine.call, limit_s=PROBE_LIMIT_S)
                with suppress(OSError, HTTPException):  # the engine has just ended, or is stopped
                    return await asyncio.to_thread(probe, call, spellings)
                await asyncio.sleep(PROBE_AGAIN_S)

    async def unload(self) -> None:
        """Its long prompts go to the disk cache first."""
        self.state = "unloading"
        await self.dispatcher.close()
        self._earlier_restarts, self.dispatcher, self.state = (
            self.restarts,
            self.edition.new_dispatcher(),
            "unloaded",
        )

    @property
    def served(self) -> Served:
        plan = self.dispatcher.supervisors[0].plan
        longest_text = min(plan.micro_batch, self.context - (not self.model.embeds))
        return Served(self.name, self.context, longest_text, self.model.scoring)

    @property
    def abilities(self) -> frozenset[Ability]:
        if self.model.scoring:
            return frozenset(["reranking"])
        embeds: list[Ability] = ["embeddings"] if self.dispatcher.supervisors[0].plan.embeddings else []
        return frozenset(embeds if self.model.embeds else [*embeds, "generation"])

    def require_able(self, ability: Ability | None) -> None:
        if ability is None or ability in self.abilities:
            return
        if ability == "embeddings" and not self.model.scoring:
            raise ApiError(400, f"{self.name} gives no embeddings. Start it with --embeddings.")
        kind = (
            "a reranker"
            if self.model.scoring
            else "an embedding model"
            if self.model.embeds
            else "a language model"
        )
        task = {"generation": "generate text", "embeddings": "give embeddings", "reranking": "rerank"}[
            ability
        ]
        raise ApiError(400, f"{self.name} is {kind} and cannot {task}.")

    def require_room(self) -> None:
        if self.awaiting_load >= self.dispatcher.max_queue + sum(
            each.plan.slots for each in self.dispatcher.supervisors
        ):
            raise ApiError(429, f"{self.awaiting_load} requests are waiting for {self.name}.", "queue_full")
        if self.state == "loaded":
            self.dispatcher.require_room()

    @property
    def context(self) -> int:
        return min(supervisor.plan.context for supervisor in self.dispatcher.supervisors)

    def require_exact_probabilities(self) -> None:
        """Without our scheduler every request has drafts, whose tokens get a probability of 1."""
        engines = (serving.engine for serving in self.dispatcher.serving().values())
        if any(each.launch.plan.longest_draft and not each.scheduler for each in engines):
            raise ApiError(400, "With this engine, 'post_sampling_probs' needs --speculate off.")

    @property
    def restarts(self) -> int:
        return self._earlier_restarts + sum(max(0, each.starts - 1) for each in self.dispatcher.supervisors)

    def plan(self) -> Plan:
        first, *others = map(_held, self.dispatcher.supervisors)
        return self.edition.files.named_plan(first.but(replicas=tuple(others)))

    async def health(self) -> str:
        """ok, degraded, loading or unavailable. A model that only waits for a request is well."""
        if self.problem or (self.state != "unloaded" and self.outdated):
            return "unavailable"
        if self.state == "loading" and not self.template:
            return "loading"
        if self.state != "loaded":
            return "degraded" if any(each.degraded for each in self.dispatcher.supervisors) else "ok"
        working = sum(await asyncio.gather(*map(_works, self.dispatcher.serving().values())))
        as_planned = sum(not supervisor.degraded for supervisor in self.dispatcher.supervisors)
        return (
            "ok"
            if working == as_planned == len(self.dispatcher.supervisors)
            else "degraded"
            if working
            else "unavailable"
        )

    def working(self) -> bool:
        """A request is under way, or a copy is not up. Any thread may ask."""
        lacking = self.state != "unloaded" and len(self.dispatcher.serving()) < len(
            self.dispatcher.supervisors
        )
        return bool(self.dispatcher.running or self.waiting) or lacking

    @property
    def waiting(self) -> int:
        return self.dispatcher.waiting + self.awaiting_load


def _cause(error: Exception) -> str:
    return error.cause if isinstance(error, HybridError) else repr(error)


def _fatal(dispatcher: Dispatcher) -> BaseException | None:
    return next((supervisor.fatal for supervisor in dispatcher.supervisors if supervisor.fatal), None)


def _held(supervisor: Supervisor) -> Plan:
    with suppress(OSError):  # the engine has just ended
        if isinstance(state := supervisor.state, Serving):
            return state.usage.plan()
    return supervisor.plan


async def _works(serving: Serving) -> bool:
    with suppress(OSError):
        async with (
            asyncio.timeout(HEALTH_LIMIT_S),
            client.request(serving.engine.socket, "GET", "/health") as answer,
        ):
            return answer.status == 200 and serving.watchdog.overdue < SUSPICIOUS_SHARE
    return False
