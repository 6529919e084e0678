"""From a request on a relayed route to the relay that answers it."""

from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial

from fastapi import Request, Response
from fastapi.responses import JSONResponse

from hybrid.agents import AGENTS, agent_of
from hybrid.front.apis import ollama
from hybrid.front.apis.call import ENGINE_CHAT, Call, Served, scheduler_query
from hybrid.front.apis.errors import ApiError
from hybrid.front.apis.fields import Fields
from hybrid.front.apis.routes import Route
from hybrid.front.apis.stored import StoredResponses
from hybrid.front.conversation import rules
from hybrid.front.conversation.template import Template
from hybrid.front.http import checks
from hybrid.front.http.bodies import Bodies
from hybrid.front.http.relay import Relay
from hybrid.front.journal import Entry
from hybrid.front.scheduling.catalogue import Catalogue, Choice
from hybrid.front.scheduling.service import Edition, Service
from hybrid.front.sessions.ahead import Job
from hybrid.front.sessions.threads import Asker


class Intake:
    def __init__(self, catalogue: Catalogue) -> None:
        self.catalogue, self.bodies = catalogue, Bodies()
        self._responses = defaultdict[str, StoredResponses](StoredResponses)

    def _served(self, choice: Choice, owner: str) -> Served:
        return replace(choice.served, responses=self._responses[owner])

    async def take(self, route: Route, request: Request) -> Response:
        catalogue, entry, journal = (
            self.catalogue,
            Entry(route.path, request.state.owner),
            self.catalogue.journal,
        )
        with ExitStack() as held:
            try:
                catalogue.require_ready()
                if route.takes_slot:
                    catalogue.require_room()
                body = await self.bodies.read(request)
                held.callback(self.bodies.release, body)
                fields = await self.bodies.work_on(body, partial(checks.fields_of, body))
                await catalogue.await_plan(fields["model"])
                choice = catalogue.choose(fields["model"], route.needs)
                service, journal = choice.service, choice.service.journal
                with checks.refusing():
                    choice.resident.keep_alive_s = (
                        ollama.keep_alive_s(fields) if route.api == "Ollama" else None
                    )
                if ollama.only_loads(route.path, fields):
                    return await self._load(route, fields, choice, entry)
                _require_possible(service, route)
                edition = service.edition
                call = await self.bodies.work_on(
                    body, partial(checks.checked, route, body, self._served(choice, entry.owner), fields)
                )
                if route.generates and fields["post_sampling_probs"]:
                    service.require_exact_probabilities()
            except ApiError as error:
                entry.refuse(error)
                journal.record(entry)
                return error.response(route.path, entry.id)
            entry.left_out = call.conversation.hosted_tools if call.conversation else ()
            call = replace(
                call, owner=entry.owner, storable=call.storable and checks.allows_storing(request, fields)
            )
            asker = Asker(call.owner, agent_of(request.headers.get("user-agent", "")), call.storable)
            loaded = partial(self._loaded, route, choice, edition, call, body, asker)
            return Relay(service, route, call, entry, loaded, held.pop_all().close, catalogue.ahead)

    async def fields_of(self, request: Request) -> Fields:
        """For a request that is not relayed."""
        self.bodies.release(body := await self.bodies.read(request))
        return await self.bodies.work_on(body, partial(checks.fields_of, body))

    async def expect(self, request: Request) -> dict[str, bool]:
        """Loads the model, and has it read what that agent's conversations have begun with."""
        self.catalogue.require_ready()
        fields = await self.fields_of(request)
        with checks.refusing():
            owner, agent = request.state.owner, fields.required("agent", str).strip().lower()
        if agent not in AGENTS:
            raise ApiError(400, f"'agent' must be one of {', '.join(AGENTS)}.")
        choice = self.catalogue.choose(fields["model"], "generation")
        service = choice.service
        service.require_able("generation")
        service.require_room()
        async with self.catalogue.residency.holding(choice.resident):
            opening, dispatcher = service.threads.opening(owner, agent, service.store), service.dispatcher
            serving = next((each for each in dispatcher.serving().values() if each.engine.scheduler), None)
            if not (opening and serving and service.template):
                return {"known": False}
            query = scheduler_query(owner, opening.storable)
            job = Job(
                opening.opening, service.template, serving, query, partial(dispatcher.is_serving, serving)
            )
        self.catalogue.ahead.add(f"{owner} {agent}", job)
        self.catalogue.ahead.go_on()
        return {"known": True}

    @asynccontextmanager
    async def _loaded(
        self, route: Route, choice: Choice, edition: Edition, call: Call, body: bytes, asker: Asker
    ) -> AsyncIterator[Call]:
        async with self.catalogue.residency.holding(choice.resident):
            if choice.service.edition is not edition:
                call = await self._read_again(route, choice, call, body)
            if call.conversation and (template := choice.service.template):
                with checks.refusing():
                    call = await self.bodies.work_on(
                        body,
                        partial(_fitted, call, template, choice.service, asker),
                        is_heavy=bool(template.media),
                    )
            yield call

    async def _read_again(self, route: Route, choice: Choice, earlier: Call, body: bytes) -> Call:
        """For the model that has taken the place of the one that the request found."""
        choice.service.require_able(route.needs)
        call = await self.bodies.work_on(
            body, partial(checks.checked, route, body, self._served(choice, earlier.owner))
        )
        if call.overflow:
            raise call.overflow
        writer = earlier.writer if call.stream else call.writer  # it may have begun the stream
        return replace(call, writer=writer, owner=earlier.owner, storable=earlier.storable)

    async def _load(self, route: Route, fields: Fields, choice: Choice, entry: Entry) -> Response:
        answer = ollama.load_answer(route.path, fields, choice.served)
        if answer["done_reason"] == "unload":
            self.catalogue.residency.dismiss(choice.resident)
        else:
            choice.service.require_room()
            async with self.catalogue.residency.holding(choice.resident):
                pass
        entry.status = 200
        choice.service.journal.record(entry)
        return JSONResponse(answer)


def _fitted(call: Call, template: Template, service: Service, asker: Asker) -> Call:
    assert call.conversation
    rules.require_few_items(call.conversation.messages)
    shown, thread = service.threads.shown(
        call.conversation, asker, service.store, is_sent=call.path == ENGINE_CHAT
    )
    return replace(call, conversation=shown, thread=thread).fitted(template)


def _require_possible(service: Service, route: Route) -> None:
    service.require_able(route.needs)
    if route.takes_slot or service.awaiting_load:
        service.require_room()
